"""Starts runs, and starts them again."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from canter.algorithms import _AUTO
from canter.core.arguments import merged
from canter.core.errors import UsageError
from canter.core.jit import load_compiler
from canter.core.options import options_of, read_options
from canter.core.process_streams import private_streams
from canter.core.ranks import Ranks, joined_ranks
from canter.core.threads import limited_threads, usable_cores
from canter.runs.agents.base import Agent, with_reward
from canter.runs.catalogue import algorithm_class, algorithm_name
from canter.runs.choosing import blaming, choose_algorithm, choose_settings, explanation
from canter.runs.config import RunConfig, read_config_file
from canter.runs.edits import Edits, stored_settings
from canter.runs.folder import RunFolder
from canter.runs.isolation import isolated_run
from canter.runs.loading import agent_class, with_network
from canter.runs.objects import arguments_for, bound_arguments, fingerprint
from canter.runs.planning import fit_to_this_machine, plan_run
from canter.runs.progress import Reporter
from canter.runs.readers import reader_for
from canter.runs.scaling import made_algorithm, own_settings, ranks_for
from canter.runs.starting import Start
from canter.runs.training import Callback, Training
from canter.sources.base import PYTHON_OBJECT, Env, Source
from canter.sources.instances import same_directory
from canter.sources.reader import READER
from canter.training.algorithm import Algorithm
from canter.training.experience.envs import Stepping

Location = str | os.PathLike[str]

_log = logging.getLogger(__name__)


@isolated_run()
def train(
    algorithm: str | type[Algorithm],
    env: Env,
    *,
    out: Location | None = None,
    config: Location | None = None,
    seeds: Sequence[int] | None = None,
    network: Any = None,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: Any,
) -> Any:
    """Train an agent and return it; with `seeds`, a list of one agent for each.

    Args:
        algorithm: a name from `canter list`, such as "auto", or your subclass of `Algorithm` or its `module:Class`.
        env: a name as `canter train` takes it, or a callable that makes a Gymnasium or canter env.
        out: the run's folder; by default a new one under `runs/`.
        config: a TOML file of settings, which keywords override; `env_args` do so key by key.
        seeds: train once for each, one after another, into `out/seed-N`.
        network: your own torso: a module, a callable that makes one, or the `module:callable` name of that.
        callback: called with each row of metrics. It stops the run by returning False.
        progress: show notes and a progress bar on standard error.
        settings: those that `canter list ALGORITHM` shows, with underscores.
    """
    _check_callback(callback)
    for name in (name for name, place in (("out", out), ("config", config)) if place == ""):
        raise UsageError(f"--{name} needs a path: got nothing.")
    if network is not None:
        if not (isinstance(network, str) or callable(network)):
            raise UsageError(
                f"network= takes a module, a callable or a module:callable name, not {network!r}."
            )
        settings["network"] = network if isinstance(network, str) else PYTHON_OBJECT
    file = Path(config).expanduser() if config else None
    choice = choose_algorithm(env, settings, file) if algorithm == _AUTO else None
    kind = algorithm_class(algorithm := choice.algorithm if choice else algorithm_name(algorithm))
    with blaming(choice):
        in_file = read_config_file(file, algorithm, env) if file else {}
        given = read_options(kind.Settings, settings, algorithm)
    if any(given.get(name) for name in kind.Settings._LENGTHS):
        in_file = {name: value for name, value in in_file.items() if name not in kind.Settings._LENGTHS}
    given = in_file | given
    if "env_args" in in_file:
        given["env_args"] = merged(in_file["env_args"], given["env_args"])
    if callable(settings.get("reward")):  # Reading it made text of it.
        given["reward"] = settings["reward"]
    seed_list = None if seeds is None else _checked_seeds(kind, seeds, settings)
    ranks = ranks_for(algorithm, given.get("ray"))
    _announce_contacts({name: in_file[name] for name in in_file.keys() - settings.keys()}, config)
    if out is not None:
        ranks.led(RunFolder(out).refuse_if_used)
    reader = ranks.led(reader_for, kind, given.get("init_from"))
    with private_streams():
        source = agent_class(kind)._opener(env, vars(kind.Settings(**given)) | {READER: reader})
    chosen = choice and choose_settings(algorithm, source, given)
    planned, notes = ranks.led(plan_run, algorithm, source, given, chosen)
    objects = _described({"env": env, "network": network, "reward": settings.get("reward")}, source)
    if choice:
        objects[_AUTO] = explanation(choice, planned.settings, source)
        notes.insert(0, objects[_AUTO])
    planned = dataclasses.replace(planned, objects=objects)
    configs = [planned] if seed_list is None else [planned.changed(seed=seed) for seed in seed_list]

    agents: list[Agent] = []
    folders: list[RunFolder] = []
    home = os.getcwd()  # An env may go elsewhere.
    for index, run in enumerate(configs):
        with _built(run, source, network, fresh=True) as built:
            # Only now that nothing can be refused any more, and for all seeds, so that `resume` finds each.
            with contextlib.chdir(home):
                folders = folders or ranks.led(_create_folders, out, configs, seed_list is not None)
            with _locked(folder := folders[index], ranks):
                reporter = _announce(run, folder, notes + source.reading(), progress, ranks)
                training = Training(built, source, folder, reporter, callback, ranks, _circumstances(run))
                agents.append(_finish(training, run, source, folder))
        notes = []
    return agents[0] if seeds is None else agents


@isolated_run()
def resume(
    run: Location,
    *,
    frames: int | None = None,
    minutes: float | None = None,
    env: Env | None = None,
    network: Any = None,
    reward: Any = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Any:
    """Go on from a run's last checkpoint, and return its agent; for a folder of seeds, a list of agents.

    Args:
        frames: a new total. Schedules then stretch over it.
        minutes: a new total by the clock, in place of frames.
        env: the callable that `train` was given, if it was given one. Likewise `network` and `reward`.
    """
    _check_callback(callback)
    folder, ranks = RunFolder(run), joined_ranks()
    if (runs := ranks.led(folder.runs)) and runs[0].path != folder.path:
        again = {"env": env, "network": network, "reward": reward, "callback": callback, "progress": progress}
        return [resume(each.path, frames=frames, minutes=minutes, **again) for each in runs]
    stored = ranks.led(folder.read_config)
    ranks_for(stored.algorithm, getattr(stored.settings, "ray", None))
    if isinstance(env, str) and env != stored.env:
        raise UsageError(
            f"This run trains on {stored.env}. To carry its agent over to {env}, train with --init-from."
        )
    _require_same_arguments(env, stored)
    with _locked(folder, ranks):
        lengths = {
            name: value for name, value in (("frames", frames), ("minutes", minutes)) if value is not None
        }
        changes = stored.settings._lengthened(**lengths) if lengths else {}
        lengthened = stored.changed(**changes)
        checkpoint = ranks.led(lambda: folder.load_checkpoint(set_aside=True))
        edits = Edits(stored.settings, checkpoint.get("settings", {}) if checkpoint else {})
        config = dataclasses.replace(lengthened, settings=edits.reconciled(lengthened.settings))
        length = {name: getattr(config.settings, name) for name in config.settings._LENGTHS}
        lengthened = lengthened.changed(**length)  # One that was edited in replaces the other for good.
        _announce_contacts(vars(config.settings), folder.path / "config.toml")
        kind = algorithm_class(config.algorithm)
        reader = ranks.led(reader_for, kind, config.settings.init_from, folder, checkpoint)
        with private_streams():
            source = agent_class(kind)._opener(
                env or config.env, with_reward(config, reward) | {READER: reader}
            )
        config, notes = ranks.led(fit_to_this_machine, config, source, checkpoint and checkpoint.get("cores"))
        with _built(config, source, network, fresh=checkpoint is None) as built:
            reporter = _announce(config, folder, notes + source.reading() + edits.notes(), progress, ranks)
            training = Training(built, source, folder, reporter, callback, ranks, _circumstances(lengthened))
            if checkpoint is not None:
                with edits.kept_in(built):
                    training.restore(checkpoint)
                del checkpoint  # It maps a file that the run will delete.
                reporter.note(f"Going on from {reporter.unit} {training.frames:,}.")
                if training.policy_frames > training.frames:
                    reporter.note(
                        f"The saved policy stays until the run is back at {training.policy_frames:,}."
                    )
            if lengthened != stored:
                if minutes is not None and built.experience.progress >= 1:
                    raise UsageError(
                        "--minutes is the new total, and this run has already trained for longer."
                    )
                if minutes is None and training.frames > built.experience._total():
                    raise UsageError(
                        f"--frames is the new total, and this run already has {training.frames:,}."
                    )
                training.position.reached_target = False
                ranks.led(folder.write_config, lengthened)
            return _finish(training, config, source, folder)


@contextlib.contextmanager
def _locked(folder: RunFolder, ranks: Ranks) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        ranks.led(stack.enter_context, folder.locked())
        yield


@contextlib.contextmanager
def _built(config: RunConfig, source: Source, network: Any, fresh: bool) -> Iterator[Algorithm]:
    """The algorithm, with the run's own random streams and thread counts for as long as the block lasts."""
    ranks = joined_ranks()
    settings = with_network(own_settings(config.settings, ranks), network)
    start = Start(settings.init_from, ranks) if fresh and settings.init_from is not None else None
    load_compiler()
    if fresh:
        source.fit_to_network(getattr(settings, "network", None))
    with (
        same_directory(),
        private_streams(settings.seed),
        limited_threads(settings.threads),
        made_algorithm(config.algorithm, settings, source, ranks) as algorithm,
    ):
        if start:
            start.begin(algorithm)
        yield algorithm


def _described(objects: dict[str, Any], source: Source) -> dict[str, str]:
    """What a run records of those that are no names."""
    described = {
        role: fingerprint(thing)
        for role, thing in objects.items()
        if not (thing is None or isinstance(thing, str | os.PathLike))
    }
    return described | {"title": source.title} if "env" in described and source.title else described


def _circumstances(config: RunConfig) -> dict[str, Any]:
    """What a checkpoint records so that `resume` can tell what has changed."""
    return {"settings": stored_settings(config.settings), "cores": usable_cores()}


def _require_same_arguments(env: Env | None, stored: RunConfig) -> None:
    env_args, bound = stored.settings.env_args, bound_arguments(env)
    for key in env_args.keys() - arguments_for(env, stored.objects.get("env"), env_args).keys():
        if key in bound and repr(bound[key]) != repr(env_args[key]):
            raise UsageError(
                f"This run trains with {key}={env_args[key]!r}, and env= has {key}={bound[key]!r}. "
                "Change env_args in the run's config.toml, or start a new run with --init-from."
            )


def _announce_contacts(settings: dict[str, Any], file: Any) -> None:
    """Say where a file's settings make us connect to, or download from."""
    if settings.get("ray") not in (None, "local"):
        _log.info("Connecting to the Ray cluster %s, as %s says.", settings["ray"], file)
    if isinstance(model := settings.get("model"), str) and not os.path.isdir(os.path.expanduser(model)):
        _log.info("Fetching the model %s, as %s says.", model, file)


def _check_callback(callback: Any) -> None:
    if not (callback is None or callable(callback)):
        raise UsageError(f"callback= takes one function, which gets each row of metrics, not {callback!r}.")


def _checked_seeds(kind: type[Algorithm], seeds: Any, settings: dict[str, Any]) -> tuple[int, ...]:
    option = options_of(kind.Settings)["seed"]._replace(name="seeds", type=tuple[int, ...])
    checked = option.read(seeds)
    if "seed" in settings or not checked or len(set(checked)) < len(checked):
        raise UsageError("--seeds takes one or more different seeds, in place of --seed.")
    return checked


def _create_folders(out: Location | None, configs: list[RunConfig], by_seed: bool) -> list[RunFolder]:
    top = RunFolder.new_default(configs[0].algorithm, configs[0].env) if out is None else RunFolder(out)
    folders = [RunFolder(top.path / f"seed-{run.settings.seed}") for run in configs] if by_seed else [top]
    for folder, run in zip(folders, configs, strict=True):
        folder.create(run)
    return folders


def _announce(
    config: RunConfig, folder: RunFolder, notes: list[str], progress: bool, ranks: Ranks
) -> Reporter:
    unit, settings = algorithm_class(config.algorithm).Experience._unit, config.settings
    reporter = Reporter(progress and not ranks.rank, unit)
    for note in notes:
        reporter.note(note)
    how = f"{settings.backend} backend, {settings.device}" + f", {ranks.size} ranks" * (ranks.size > 1)
    if getattr(settings, "ray", None):
        how += f", {settings.workers} Ray actors"
    reporter.note(f"Training {config.algorithm} on {config.env} into {folder.path}: {how}.")
    return reporter


def _finish(training: Training, config: RunConfig, source: Source, folder: RunFolder) -> Agent:
    training.run()
    if isinstance(experience := training.algorithm.experience, Stepping):
        experience._close()  # A simulator may allow only one open env, and evaluation needs its own.
    agent = agent_class(type(training.algorithm))(training.policy(), folder, config)
    agent._source = source
    agent.summary = {
        "run": str(folder.path),
        "backend": config.settings.backend,
        "frames": training.frames,
        "updates": training.algorithm.updates,
        "train_seconds": training.ranks.led(lambda: training.position.seconds),
        "return": training.final_return(agent.policy) if source.can_evaluate else None,
    }
    return agent
