"""Reads a Minari dataset, and finds the env that it names."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from canter.core.errors import EnvOutputError, UsageError, import_extra, suggest
from canter.core.masks import MASK, option_counts
from canter.core.options import options_of
from canter.sources.base import evaluated_in
from canter.sources.envs.datasets import Logged
from canter.sources.envs.masking import has_mask_inside, is_plain_mask, require_fitting_mask
from canter.sources.envs.naming import env_source
from canter.sources.envs.source import EnvSource
from canter.sources.reader import Reader, reader_in
from canter.sources.trust import Recorded
from canter.sources.user_code import import_callable, users_code
from canter.training.experience.dataset import Episode
from canter.training.settings.base import RunSettings
from canter.training.spaces.interface import Interface

ORIGIN_FORMAT = 1  # Of the metadata entry "canter", which names an env as a command does.
_MOST_IDS_SHOWN = 8


def open_minari(dataset_id: str, settings: Mapping[str, Any]) -> Logged:
    """It is evaluated in any `--eval-env`, or else in the env that it names, if that can be made."""
    name, dataset, reader = f"minari:{dataset_id}", _open(dataset_id), reader_in(settings)
    with users_code(f"Reading {name}"):
        interface = _interface_of(dataset, settings.get("action_mask", True), reader)
    interface.features, interface.actions  # noqa: B018  They refuse spaces that do not fit.
    if settings.get("eval_env") and settings["env_args"]:
        raise UsageError(
            f"--env-args are for the env that {name} names. Give --eval-env its --eval-env-args."
        )
    named, arguments = evaluated_in(name, settings) or (name, settings.get("env_args", {}))
    wrappers, env, obstacle, preset_name = settings.get("wrappers", ()), None, "", name
    try:
        preset_name, make = (
            _env_of(dataset) if named == name else (str(named), functools.partial(env_source, named))
        )
        env = _fitting(make, arguments, wrappers, interface)
    except UsageError as error:
        if named != name:
            raise
        if arguments or wrappers:
            raise UsageError(f"--env-args and --wrappers are for the env of {name}. {error}") from error
        obstacle = str(error)
    if env:
        reader.read(env.interface)  # It refuses to resume with spaces that have changed.
    contents = f"{dataset.total_steps:,} steps in {dataset.total_episodes:,} episodes"
    episodes = functools.partial(_episodes, dataset, name)
    return Logged(
        name,
        contents,
        dataset.total_steps,
        interface,
        episodes,
        env,
        obstacle,
        preset_name.removeprefix("gym:"),
    )


def _env_of(dataset: Any) -> tuple[str, Callable[..., EnvSource]]:
    """Its name, and what makes it from the arguments that `env_source` takes after that."""
    metadata = dataset.storage.metadata
    origin, described = metadata.get("canter", {}), metadata.get("eval_env_spec")
    spec, file = dataset.env_spec, Path(dataset.storage.data_path, "metadata.json")
    if described:
        with users_code("Reading the dataset's evaluation env"):
            spec = gymnasium.envs.registration.EnvSpec.from_json(described)
    if origin.get("format") == ORIGIN_FORMAT and not described:
        name, recorded = (
            Recorded.of(origin["env"], "env", file),
            options_of(RunSettings)["env_args"].read(origin["env_args"]),
        )
        inner = [Recorded.of(each, "wrapper", file) for each in origin.get("wrappers", ())]

        def make(arguments: Mapping[str, Any], masked: bool, reader: Reader, wrappers: Any) -> EnvSource:
            return env_source(name, recorded | dict(arguments), masked, reader, [*inner, *wrappers])

        return origin["env"], make
    if spec is None:
        raise UsageError("The dataset names no env.")
    _vet_entry_points(spec, file)
    quiet = dataclasses.replace(spec, kwargs=_without_window(spec.kwargs), disable_env_checker=True)
    return spec.id, functools.partial(EnvSource, spec.id, functools.partial(gymnasium.make, quiet))


def _fitting(
    make: Callable[..., EnvSource], arguments: Any, wrappers: Any, interface: Interface
) -> EnvSource:
    # The env is read as the dataset was, which holds an Atari game's raw screens or stacks of grey frames.
    is_stack = (interface.observation_space.shape or ())[-1:] not in ((3,), (160,))
    reader = Reader("evaluate", False, interface.to_json() | {"atari": is_stack})
    env = make(arguments, interface.mask_key is not None, reader, wrappers)
    if _outline(interface) != _outline(env.interface):
        raise UsageError(f"The dataset's spaces are not those of its env, {env.name}.")
    return env


def _episodes(dataset: Any, name: str, interface: Interface, needs_next: bool) -> Iterator[Episode]:
    for episode in dataset.iterate_episodes():
        try:
            if len(episode.rewards):
                yield _episode(episode, interface)
        except EnvOutputError as error:
            raise UsageError(
                f"Episode {episode.id} of {name} is faulty: {error} Mend it, or leave it out."
            ) from None


def import_minari() -> Any:
    for needed in ("h5py", "PIL"):  # Minari's default format imports them late.
        import_extra(needed, "offline")
    return import_extra("minari", "offline")


def dataset_folder(dataset_id: str) -> Any:
    """Where the dataset of this id is, or would be."""
    minari = import_minari()
    try:
        namespace = minari.dataset.minari_dataset.parse_dataset_id(dataset_id)[0]
        if namespace is not None:
            minari.namespace.validate_namespace(namespace)
    except (TypeError, ValueError):
        raise UsageError(
            f"{dataset_id!r} is no Minari id. Write NAME-vN or NAMESPACE/NAME-vN, such as pendulum/expert-v0."
            + suggest(str(dataset_id), _local_ids())
        ) from None
    return minari.storage.get_dataset_path(dataset_id)


def _local_ids() -> list[str]:
    with warnings.catch_warnings(action="ignore"):
        try:
            return list(import_minari().list_local_datasets())
        except (TypeError, ValueError):  # A folder there is not named as a dataset is.
            return []


def _open(dataset_id: str) -> Any:
    minari = import_minari()
    if not (dataset_folder(dataset_id) / "data").is_dir():
        local = _local_ids()
        hint = suggest(dataset_id, local) or f" It holds {', '.join(local[:_MOST_IDS_SHOWN]) or 'none'}."
        raise UsageError(
            f"There is no dataset {dataset_id!r} in {minari.storage.get_dataset_path()}.{hint} "
            f"Fetch one with `minari download {dataset_id}`, or make one with `canter eval RUN --record ID`."
        )
    with users_code(f"Reading minari:{dataset_id}"):
        dataset = minari.load_dataset(dataset_id)
        if not dataset.total_steps:
            raise UsageError(f"minari:{dataset_id} holds no steps.")
    return dataset


def _interface_of(dataset: Any, use_mask: bool, reader: Reader) -> Interface:
    observed, acted, first = dataset.observation_space, dataset.action_space, dataset[0]
    if inside := has_mask_inside(observed, acted):
        masked = use_mask and not reader.overlooks_mask(is_plain_mask(observed, acted))
    else:
        beside = bool(option_counts(acted)) and MASK in (first.infos or {})
        masked = use_mask and beside and not reader.overlooks_mask(isinstance(acted, spaces.Discrete))
    if masked and inside:
        require_fitting_mask(observed, acted)
    interface = Interface(observed, acted, MASK if masked else None)
    # A dataset holds a Dict's entries in another order than its env, and the run goes by the env's.
    interface = dataclasses.replace(reader, purpose="evaluate", takes_parts=False).read(interface)
    if reader.earlier is not None or not interface.has_images:
        return interface
    seen = interface.observation_codec.encode_batch(first.observations)
    return interface.scaled_by(
        {key: float(np.abs(array, dtype=np.float64).max()) for key, array in seen.items()}
    )


def _vet_entry_points(spec: Any, file: Path) -> None:
    """Gymnasium would call whatever the dataset names, with the dataset's arguments."""
    registered = [each.entry_point for each in gymnasium.registry.values()]
    for part in (spec, *spec.additional_wrappers):
        if isinstance(part.entry_point, str) and part.entry_point not in registered:
            import_callable(Recorded.of(part.entry_point, "env", file))


def _outline(interface: Interface) -> Any:
    """What a dataset shares with its env, though it may hold a Dict's entries in another order."""
    shapes = {key: spec.shape for key, spec in interface.observation_codec.spec.leaves().items()}
    return shapes, interface.action_space, interface.mask_key


def _without_window(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if (name, value) != ("render_mode", "human")}


def _episode(episode: Any, interface: Interface) -> Episode:
    steps = len(episode.rewards)
    seen = interface.observation_codec.encode_batch(episode.observations)
    if interface.mask_beside:
        if MASK not in (episode.infos or {}):
            raise EnvOutputError(f"its infos lack the {MASK!r} that other episodes have.")
        seen[MASK] = np.stack([interface.read_mask(mask) for mask in episode.infos[MASK]])
    taken = interface.action_codec.encode_batch(episode.actions)
    outcome = {name: np.ravel(getattr(episode, name)) for name in ("rewards", "terminations", "truncations")}
    for record, rows in ((seen, steps + 1), (taken, steps), (outcome, steps)):
        for key, array in record.items():
            if len(array) != rows:
                raise EnvOutputError(f"{key!r} has {len(array)} rows, but {steps} rewards call for {rows}.")
            with np.errstate(over="ignore"):
                if array.dtype.kind == "f" and not np.isfinite(array.astype(np.float32, copy=False)).all():
                    raise EnvOutputError(f"{key!r} holds a value that is not finite.")
    for key, counts in interface.features.choices.items():
        choices = seen[key].reshape(steps + 1, -1)
        if ((choices < 0) | (choices >= counts)).any():
            raise EnvOutputError(f"{key!r} holds a choice outside {interface.observation_space}.")
    features = interface.features(seen)
    reward, terminated, truncated = outcome.values()
    return Episode(
        features, _network_actions(taken, features.get(MASK), interface), reward, terminated, truncated
    )


def _network_actions(taken: Any, legal: Any, interface: Interface) -> np.ndarray:
    actions = interface.actions
    action = actions.inverse(taken)
    if not actions.discrete:  # An env clips what lies beyond its bounds.
        return action.clip(-1, 1) if actions.kind == "continuous" else action
    if any((taken[key] != again).any() for key, again in actions(action % actions.size).items()):
        raise EnvOutputError(f"an action is outside {interface.action_space}.")
    if legal is not None and not legal[np.arange(len(action)), action].all():
        raise EnvOutputError("its mask forbids an action that was taken, which --no-action-mask overlooks.")
    return action
