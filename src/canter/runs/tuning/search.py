"""Runs a study, and checks its winner."""

import contextlib
import json
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from canter.algorithms import _AUTO
from canter.core.atomic import atomic_write
from canter.core.errors import UsageError, import_extra
from canter.core.options import Option, flag
from canter.core.ranks import rank_count
from canter.core.terminal import shell_word
from canter.runs.config import FORMAT, storable
from canter.runs.folder import RunFolder
from canter.runs.isolation import isolated_run
from canter.runs.preparing import Location, Prepared, prepare
from canter.runs.progress import Reporter
from canter.runs.reports.comparison import spread_of
from canter.runs.tuning.space import search_space
from canter.runs.tuning.study import Study, claim
from canter.runs.tuning.trials import Crew, Job, Outcome, Trainer, quiet_optuna
from canter.sources.base import Env

_TRIALS, _FRESH_SEEDS, _FIRST_FRESH_SEED = 100, 5, 1_000_000
_FAILURES_TO_GIVE_UP = 5
_EVALUATIONS_OFFLINE = 5  # With no training episodes, they are all that pruning can go by.
_BUDGETS = {
    "trials": Option("trials", int | None, None, "", {"at_least": 1, "below": _FIRST_FRESH_SEED / 2}),
    "minutes": Option("minutes", float | None, None, "", {"above": 0}),
    "jobs": Option("jobs", int | None, None, "", {"at_least": 1, "at_most": 1024}),
}


@isolated_run()
def tune(
    algorithm: Any,
    env: Env,
    *,
    trials: int | None = None,
    minutes: float | None = None,
    space: Location | Mapping[str, Any] | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    out: Location | None = None,
    config: Location | None = None,
    network: Any = None,
    progress: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Search for the settings with the best final return, and write them as `out/config.toml`.

    It returns the `study`'s folder, that `config`, the winning `settings`, the counts of `trials`, and the returns
    of the `tuned` settings and of the `defaults` on fresh seeds. The same call with the same `out` takes a study up.

    Args:
        trials: how many to have in all; 100 unless `minutes` is given.
        minutes: no trial begins once the study has lasted so long.
        space: a TOML file or a dict that gives some settings each a list of choices, or a `low` and a `high`.
        jobs: how many trials run at once, each in a process with one thread. By default one, or two with `ray`.
        ray: run them in that many Ray actors: "local", "auto" or a cluster's HOST:PORT.
        settings: are fixed in every trial, as are those of `config`. All else is as in `train`.
    """
    import_extra("optuna", "tune")
    trials, minutes, jobs = map(Option.read, _BUDGETS.values(), (trials, minutes, jobs))
    for name in (name for name, value in (("out", out), ("ray", ray)) if value == ""):
        raise UsageError(f"--{name} needs a value: got nothing.")
    if rank_count() > 1:
        raise UsageError("tune cannot run under torchrun. Use --jobs.")
    prepared = prepare(algorithm, env, config, network, settings)
    planned, fixed = prepared.config, prepared.named
    if not prepared.source.can_evaluate:
        raise UsageError(
            f"Trials are judged by their return, and {planned.env} names no env. Give --eval-env."
        )
    searched = search_space(planned, fixed, space)
    folder = (
        RunFolder.new_default(f"tune-{planned.algorithm}", planned.env) if out is None else RunFolder(out)
    )
    heading = {"algorithm": _AUTO if algorithm == _AUTO else planned.algorithm, "env": planned.env}
    kept = storable(
        {name: getattr(planned.settings, name) if callable(each) else each for name, each in fixed.items()}
    )
    folder.make()
    with folder.locked(), quiet_optuna(), contextlib.ExitStack() as stack:
        spelled = {
            name: json.dumps(bounds) for name, bounds in searched.dimensions.items()
        }  # TOML has no None.
        claim(folder, heading | {"objects": planned.objects, "settings": kept, "space": spelled})
        home, reporter = folder.path.absolute(), Reporter(progress)
        stack.callback(shutil.rmtree, scratch := home / ".trials", ignore_errors=True)
        scratch.mkdir(exist_ok=True)
        trainer = Trainer(algorithm, env, _for_every_trial(prepared), scratch)
        crew = stack.enter_context(contextlib.closing(Crew(trainer, jobs or (2 if ray else 1), ray)))
        study = Study(home, searched, planned.settings.seed)
        reporter.note(
            f"Tuning {', '.join(searched.dimensions)} of {planned.algorithm} on {planned.env} in {folder.path}."
        )
        try:
            winner = _search(study, crew, trials or (None if minutes else _TRIALS), minutes, reporter)
            best = {
                name: searched.options[name].read(each)
                for name, each in winner.user_attrs["settings"].items()
            }
            with atomic_write(home / "config.toml") as file:
                file.write(tomli_w.dumps({"format": FORMAT} | heading | kept | storable(best)).encode())
            reporter.note(f"Checking trial {winner.number} and the defaults on {_FRESH_SEEDS} fresh seeds.")
            checked = _check(
                crew, home / "check", {"defaults": {}, f"trial-{winner.number}": best}, planned.settings.seed
            )
        except KeyboardInterrupt:
            reporter.note(f"To go on, repeat the command with --out {shell_word(folder.path)}.")
            raise
    places = {"study": str(folder.path), "config": str(folder.path / "config.toml")}
    return places | {"settings": best, "trials": study.counts(), "defaults": checked[0], "tuned": checked[1]}


def _for_every_trial(prepared: Prepared) -> dict[str, Any]:
    """They hold what a config file said, since a Ray actor's machine may lack the file."""
    settings, own = prepared.config.settings, {"threads": 1}
    if updates := getattr(settings, "updates", None):
        own["eval_every"] = max(updates // _EVALUATIONS_OFFLINE, 1)
    objects = {
        name: each for name, each in vars(prepared.given).items() if each is not None and name != "env"
    }
    return own | prepared.named | objects


def _search(study: Study, crew: Crew, trials: int | None, minutes: float | None, reporter: Reporter) -> Any:
    failures, said = 0, set[str]()
    for outcome in crew.outcomes(study.jobs(trials, minutes)):
        study.take(outcome)
        reporter.note(_described(outcome, study.winner()))
        for message in (message for message in outcome.warnings if message not in said):
            said.add(message)
            warnings.warn(f"In trial {outcome.job.number}: {message}", stacklevel=2)
        failures += bool(outcome.error)
        if failures >= _FAILURES_TO_GIVE_UP and not study.winner():
            break
    if not (winner := study.winner()):
        raise UsageError(f"No trial has finished. {(study.errors() or ['Give it more --minutes.'])[-1]}")
    return winner


def _described(outcome: Outcome, winner: Any) -> str:
    settings = " ".join(
        f"{flag(name)} {f'{each:.3g}' if isinstance(each, float) else each}"
        for name, each in outcome.job.settings.items()
        if name != "seed"
    )
    result = (
        "failed" if outcome.error else "pruned" if outcome.score is None else f"return {outcome.score:,.2f}"
    )
    best = f", best {winner.value:,.2f}" if winner else ""
    return f"Trial {outcome.job.number}: {result}{best}. {settings}" + f". {outcome.error}" * bool(
        outcome.error
    )


def _keep(files: dict[str, bytes], folder: Path) -> None:
    """The folder appears whole."""
    (partial := folder.with_name(".partial")).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (partial / name).write_bytes(content)
    partial.rename(folder)


def _check(crew: Crew, folder: Path, sides: dict[str, dict[str, Any]], seed: int) -> list[dict[str, Any]]:
    """The best of many trials was partly lucky, so its own return would promise too much."""
    seeds = range(seed + _FIRST_FRESH_SEED, seed + _FIRST_FRESH_SEED + _FRESH_SEEDS)
    jobs = [
        Job(0, own | {"seed": each}, out=folder / side / f"seed-{each}")
        for side, own in sides.items()
        for each in seeds
    ]
    runs = [RunFolder(os.fspath(job.out or "")) for job in jobs]
    missing = [job for job, run in zip(jobs, runs, strict=True) if not run.path.exists()]
    for earlier in (path for path in folder.glob("trial-*") if path.name not in sides):
        shutil.rmtree(earlier)  # The winner from before the study was lengthened.
    for outcome in crew.outcomes(iter(missing)):
        if outcome.error:
            warnings.warn(f"The run {outcome.job.out} failed. {outcome.error}", stacklevel=2)
        elif outcome.job.out and outcome.files:
            _keep(outcome.files, outcome.job.out)
    returns = [run.read_summary().get("return") for run in runs]
    return [
        {"run": str(folder / side), "failed": own.count(None)}
        | spread_of([each for each in own if each is not None])
        for side, own in zip(sides, (returns[:_FRESH_SEEDS], returns[_FRESH_SEEDS:]), strict=True)
    ]
