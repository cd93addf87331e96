"""A Minari dataset as the ENV of a run."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from canter.core.atomic import describe_bytes
from canter.core.errors import EnvOutputError, UsageError, import_extra, suggest
from canter.core.masks import MASK, option_counts
from canter.core.memory import memory_limit
from canter.core.options import options_of
from canter.envs import EnvBase
from canter.sources.base import Env
from canter.sources.envs.masking import has_mask_inside, is_plain_mask, require_fitting_mask
from canter.sources.envs.source import EnvSource, env_source
from canter.sources.reader import Reader, reader_in
from canter.sources.trust import Recorded
from canter.sources.user_code import import_callable, users_code
from canter.training.buffer import bytes_per_row
from canter.training.experience.dataset import Dataset, Episode
from canter.training.settings.base import RunSettings
from canter.training.spaces.interface import Interface

ORIGIN_FORMAT = 1  # Of the metadata entry "canter", which names an env as a command does.
_MOST_IDS_SHOWN = 8


class DatasetSource(EnvSource):
    """Trains on the dataset's transitions, and evaluates in the env that it names, if that can be made."""

    offline = True

    def __init__(self, dataset_id: str, env_args: Mapping[str, Any], use_mask: bool, reader: Reader) -> None:
        self.name = f"minari:{dataset_id}"
        self._dataset = dataset = _open(dataset_id)
        with users_code(f"Reading {self.name}"):
            self.interface = _interface_of(dataset, use_mask, reader)
        self.interface.features, self.interface.actions  # noqa: B018  They refuse spaces that do not fit.
        self._env: EnvSource | None = None
        self._env_name = self.name
        try:
            self._env = self._named_env(env_args)
            self.interface, self.time_limit = self._env.interface, self._env.time_limit
            self.normalizes_itself = self._env.normalizes_itself
        except UsageError as error:
            if env_args:
                raise UsageError(f"--env-args are for the env of {self.name}. {error}") from error
            self._obstacle = str(error)
        if self._env:
            reader.read(self.interface)  # It refuses to resume with spaces that have changed.

    @property
    def preset_name(self) -> str:
        return self._env_name

    @property
    def can_evaluate(self) -> bool:
        return self._env is not None

    def real_env(self) -> EnvSource:
        if self._env is None:
            raise UsageError(f"There is no env to evaluate in. {self._obstacle} Name one with --env.")
        return self._env

    def note(self, settings: Any) -> str | None:
        size = f"{self._dataset.total_steps:,} steps in {self._dataset.total_episodes:,} episodes"
        if self._env:
            return f"{self.name} holds {size}. Returns are measured in {self._env.name}."
        return f"{self.name} holds {size}. {self._obstacle} So there is no return until `canter eval --env`."

    def make_experience(self, settings: Any) -> Dataset:
        if not self._env and (settings.eval_every or settings.stop_at is not None):
            raise UsageError(f"--eval-every and --stop-at need an env. {self._obstacle} Leave them out.")
        size = self._dataset.total_steps * (self.interface.features.nbytes + bytes_per_row(self.interface))
        if size > (limit := memory_limit()):
            raise UsageError(
                f"Loading {self.name} needs about {describe_bytes(size)} of memory, "
                f"and there are {describe_bytes(limit)}. Use a smaller dataset."
            )
        with users_code(f"Reading {self.name}"):
            return Dataset(self._episodes(), self.interface, settings)

    def make_batch(self, rows: int, workers: int = 0) -> EnvBase:
        return self.real_env().make_batch(rows, workers)

    def fit_to_network(self, network: Any) -> None:
        super().fit_to_network(network)
        if self._env:
            self._env.interface = self.interface

    def _named_env(self, env_args: Mapping[str, Any]) -> EnvSource:
        masked, shape = self.interface.mask_key is not None, self.interface.observation_space.shape or ()
        # The env is read as the dataset was, which holds an Atari game's raw screens or stacks of grey frames.
        reader = Reader(
            "evaluate", False, self.interface.to_json() | {"atari": shape[-1:] not in ((3,), (160,))}
        )
        metadata = self._dataset.storage.metadata
        origin, described = metadata.get("canter", {}), metadata.get("eval_env_spec")
        spec, file = self._dataset.env_spec, Path(self._dataset.storage.data_path, "metadata.json")
        if described:
            with users_code("Reading the dataset's evaluation env"):
                spec = gymnasium.envs.registration.EnvSpec.from_json(described)
        if origin.get("format") == ORIGIN_FORMAT and not described:
            self._env_name = origin["env"].removeprefix("gym:")
            recorded = options_of(RunSettings)["env_args"].read(origin["env_args"])
            name = Recorded.of(origin["env"], "env", file)
            env = env_source(name, recorded | dict(env_args), masked, reader).real_env()
        elif spec is not None:
            self._env_name = spec.id
            _vet_entry_points(spec, file)
            quiet = dataclasses.replace(spec, kwargs=_without_window(spec.kwargs), disable_env_checker=True)
            env = EnvSource(spec.id, functools.partial(gymnasium.make, quiet), env_args, masked, reader)
        else:
            raise UsageError("The dataset names no env.")
        if _outline(self.interface) != _outline(env.interface):
            raise UsageError(f"The dataset's spaces are not those of its env, {env.name}.")
        return env

    def _episodes(self) -> Iterator[Episode]:
        for episode in self._dataset.iterate_episodes():
            try:
                if len(episode.rewards):
                    yield _episode(episode, self.interface)
            except EnvOutputError as error:
                raise UsageError(
                    f"Episode {episode.id} of {self.name} is faulty: {error} Mend it, or leave it out."
                ) from None


def open_source(env: Env, settings: Mapping[str, Any]) -> EnvSource:
    """The envs or the dataset that `env` names."""
    options = settings.get("env_args", {}), settings.get("action_mask", True), reader_in(settings)
    is_dataset = isinstance(env, str) and env.partition(":")[0] == "minari"
    return DatasetSource(str(env).partition(":")[2], *options) if is_dataset else env_source(env, *options)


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
    return Episode(features, _network_actions(taken, features.get(MASK), interface), *outcome.values())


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
