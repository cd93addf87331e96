"""Starts runs, and starts them again."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

from canter.core.errors import UsageError
from canter.core.jit import load_compiler
from canter.core.options import options_of
from canter.core.process_streams import include_device, private_streams
from canter.core.ranks import Ranks, joined_ranks
from canter.core.threads import limited_threads, usable_cores
from canter.runs.agents.base import Agent
from canter.runs.callbacks import Callback, check_callback
from canter.runs.catalogue import algorithm_class
from canter.runs.config import RunConfig
from canter.runs.edits import Edits, stored_settings
from canter.runs.folder import RunFolder
from canter.runs.given import Given
from canter.runs.isolation import isolated_run, repeatable_convolutions
from canter.runs.loading import agent_class, with_network
from canter.runs.objects import arguments_for, bound_arguments
from canter.runs.planning import fit_to_this_machine
from canter.runs.preparing import Location, announce_contacts, prepare
from canter.runs.progress import Reporter
from canter.runs.readers import reader_for
from canter.runs.scaling import made_algorithm, own_settings, ranks_for
from canter.runs.starting import Start
from canter.runs.training import Run, Training
from canter.sources.base import Env, Source
from canter.sources.instances import same_directory
from canter.sources.reader import READER
from canter.training.algorithm import Algorithm
from canter.training.handover import Handover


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
        callback: called with each row of metrics, to which it may add numbers. It stops the run by returning False.
            If it has a parameter named `run`, that gets `run.agent`, `run.set_env_attr` and `run.call_env`.
        progress: show notes and a progress bar on standard error.
        settings: those that `canter list ALGORITHM` shows, with underscores. `wrappers` and `eval_env` also take
            callables.
    """
    check_callback(callback)
    planned, source, given, _, notes, ranks = prepare(algorithm, env, config, network, settings, out)
    seed_list = None if seeds is None else _checked_seeds(planned, seeds, settings)
    configs = [planned] if seed_list is None else [planned.changed(seed=seed) for seed in seed_list]

    agents: list[Agent] = []
    folders: list[RunFolder] = []
    home = os.getcwd()  # An env may go elsewhere.
    for index, own in enumerate(configs):
        with _built(own, source, network, fresh=True) as built:
            # Only now that nothing can be refused any more, and for all seeds, so that `resume` finds each.
            with contextlib.chdir(home):
                folders = folders or ranks.led(_create_folders, out, configs, seed_list is not None)
            with _locked(folder := folders[index], ranks):
                reporter = _announce(
                    own, folder, notes + source.reading() + built.experience._notes, progress, ranks
                )
                run = Run(own, folder, source, given, ranks)
                agents.append(Training(built, run, reporter, callback, circumstances(own)).finish())
        notes = []
    return agents[0] if seeds is None else agents


@isolated_run()
def resume(
    run: Agent | Location,
    *,
    frames: int | None = None,
    updates: int | None = None,
    minutes: float | None = None,
    env: Env | None = None,
    network: Any = None,
    reward: Any = None,
    wrappers: Any = None,
    eval_env: Env | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Any:
    """Go on from a run's last checkpoint, and return a new agent; for a folder of seeds, a list of agents.

    Args:
        run: a run's folder, or an agent of it, which also remembers the callables that it was given.
        frames: a new total. Schedules then stretch over it.
        updates: the same for a run on a dataset.
        minutes: a new total by the clock, in place of frames.
        env: the callable that `train` was given, if it was given one. Likewise `network`, `reward`, `wrappers` and
            `eval_env`.
    """
    check_callback(callback)
    given, ranks = Given(env, network, reward, wrappers, eval_env), joined_ranks()
    folder, given = (
        (run._folder, given.over(run._given)) if isinstance(run, Agent) else (RunFolder(run), given)
    )
    lengths = {"frames": frames, "updates": updates, "minutes": minutes}
    lengths = {name: value for name, value in lengths.items() if value is not None}
    if (runs := ranks.led(folder.runs)) and runs[0].path != folder.path:
        return [_resume(each, given, lengths, callback, progress) for each in runs]
    return _resume(folder, given, lengths, callback, progress)


def _resume(folder: RunFolder, given: Given, lengths: dict[str, Any], callback: Any, progress: bool) -> Agent:
    stored = joined_ranks().led(folder.read_config)
    ranks, kind = (
        ranks_for(stored.algorithm, stored.settings.ray),
        algorithm_class(stored.algorithm),
    )
    given.require_those_of(stored)
    _require_same_arguments(given.env, stored)
    if "updates" in lengths and "updates" not in stored.settings._LENGTHS:
        raise UsageError(
            f"A run of {stored.algorithm} counts {kind.Experience._unit}s: give frames=, not updates=."
        )
    with _locked(folder, ranks):
        lengthened = stored.changed(**stored.settings._lengthened(**lengths) if lengths else {})
        checkpoint = ranks.led(lambda: folder.load_checkpoint(set_aside=True))
        edits = Edits(stored.settings, checkpoint.get("settings", {}) if checkpoint else {})
        config = dataclasses.replace(lengthened, settings=edits.reconciled(lengthened.settings))
        length = {name: getattr(config.settings, name) for name in config.settings._LENGTHS}
        lengthened = lengthened.changed(**length)  # One that was edited in replaces the other for good.
        announce_contacts(vars(config.settings), folder.path / "config.toml")
        reader = ranks.led(reader_for, kind, config.settings.init_from, folder, checkpoint)
        with private_streams():
            opened_with = given.in_place(config.algorithm, config.settings) | {READER: reader}
            source = agent_class(kind)._opener(given.env or config.env, opened_with)
        config, notes = ranks.led(fit_to_this_machine, config, source, checkpoint and checkpoint.get("cores"))
        with _built(config, source, given.network, fresh=checkpoint is None) as built:
            reporter = _announce(config, folder, notes + source.reading() + edits.notes(), progress, ranks)
            run = Run(config, folder, source, given, ranks)
            training = Training(built, run, reporter, callback, circumstances(lengthened))
            if checkpoint is not None:
                if "_handover" in checkpoint["algorithm"]["parts"]:
                    Handover(built)
                with edits.kept_in(built):
                    training.restore(checkpoint)
                del checkpoint  # It maps a file that the run will delete.
            if lengthened != stored:
                training.lengthen(by_the_clock="minutes" in lengths)
                ranks.led(folder.write_config, lengthened)
            return training.finish()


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
    include_device(settings.device)
    if fresh:
        source.fit_to_network(getattr(settings, "network", None))
    with (
        same_directory(),
        private_streams(settings.seed),
        limited_threads(settings.threads),
        repeatable_convolutions(),
        made_algorithm(config.algorithm, settings, source, ranks) as algorithm,
    ):
        if start:
            algorithm.experience._notes.append(start.begin(algorithm, source))
        yield algorithm


def circumstances(config: RunConfig) -> dict[str, Any]:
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


def _checked_seeds(config: RunConfig, seeds: Any, settings: dict[str, Any]) -> tuple[int, ...]:
    option = options_of(type(config.settings))["seed"]._replace(name="seeds", type=tuple[int, ...])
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
    if settings.ray:
        how += f", {settings.workers} Ray actors"
    reporter.note(f"Training {config.algorithm} on {config.env} into {folder.path}: {how}.")
    return reporter
