"""A study's folder: what it searches, and Optuna's journal of its trials."""

import contextlib
import statistics
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli_w

from canter.core.atomic import atomic_write
from canter.core.errors import UsageError, import_extra
from canter.core.seeding import derive_seed
from canter.runs.config import FORMAT, read_toml
from canter.runs.folder import STUDY, RunFolder
from canter.runs.tuning.space import Space
from canter.runs.tuning.trials import Job, Outcome

_NAME = "canter"


def claim(folder: RunFolder, definition: dict[str, Any]) -> None:
    """Begin a study in the locked folder, or make sure that the one there is the same."""
    file, text = folder.path / STUDY, tomli_w.dumps({"format": FORMAT} | definition)
    if not file.exists():
        folder.refuse_if_used(("journal.log", "check"))
        with atomic_write(file) as stream:
            stream.write(text.encode())
        return
    stored, wanted = read_toml(file), tomllib.loads(text)
    if stored.get("format") != FORMAT:
        raise UsageError(
            f"{file} has format {stored.get('format')}, and this canter reads {FORMAT}. Upgrade canter."
        )
    for name in (name for name in wanted if stored.get(name) != wanted[name]):
        raise UsageError(
            f"{folder.path} holds another study, with {name} = {stored.get(name)}. Give the same, or another --out."
        )


class Study:
    """Only the process that holds the folder's lock writes the journal."""

    def __init__(self, folder: Path, space: Space, seed: int) -> None:
        optuna = import_extra("optuna", "tune")
        self._space, self._seed, self._states = space, seed, optuna.trial.TrialState
        journal = optuna.storages.journal
        _drop_torn_line(path := folder / "journal.log")
        storage = journal.JournalStorage(journal.JournalFileBackend(str(path), _NoLock()))
        self._study = optuna.create_study(
            storage=storage, study_name=_NAME, direction="maximize", load_if_exists=True
        )
        for killed in self._trials("RUNNING"):
            self._study.tell(killed.number, state=self._states.FAIL)
            self._study.enqueue_trial(killed.params)
        # Another seed each time that it is taken up, or the first draws would come again.
        self._study.sampler = optuna.samplers.TPESampler(
            seed=derive_seed(seed, f"from {len(self._study.trials)}")
        )
        self._asked: dict[int, Any] = {}
        self._began = time.perf_counter() - self._study.user_attrs.get("seconds", 0.0)

    def jobs(self, trials: int | None, minutes: float | None) -> Iterator[Job]:
        """Until there are that many `trials`, or that many `minutes` have been spent, also before it was taken up."""
        while not (trials and sum(self.counts().values()) + len(self._asked) >= trials):
            if minutes and time.perf_counter() - self._began > 60 * minutes:
                return
            trial = self._study.ask()
            self._asked[trial.number] = trial
            settings = self._space.draw(trial) | {"seed": self._seed + trial.number}
            yield Job(trial.number, settings, self._trials("COMPLETE"))

    def take(self, outcome: Outcome) -> None:
        trial = self._asked.pop(outcome.job.number)
        for stage, value in outcome.stages.items():
            trial.report(value, stage)
        trial.set_user_attr("settings", {name: outcome.job.settings[name] for name in self._space.dimensions})
        if outcome.error:
            trial.set_user_attr("error", outcome.error)
        state = "FAIL" if outcome.error else "PRUNED" if outcome.score is None else "COMPLETE"
        self._study.tell(trial, outcome.score, self._states[state])
        self._study.set_user_attr("seconds", time.perf_counter() - self._began)

    def counts(self) -> dict[str, int]:
        """A trial that was killed has not failed, and is run again."""
        return {
            "finished": len(self._trials("COMPLETE")),
            "pruned": len(self._trials("PRUNED")),
            "failed": len(self.errors()),
        }

    def errors(self) -> list[str]:
        return [trial.user_attrs["error"] for trial in self._trials("FAIL") if "error" in trial.user_attrs]

    def winner(self) -> Any:
        """Of those with the best final return, the one that earned most on the way. None if none has finished."""

        def merit(trial: Any) -> tuple[float, float]:
            return trial.value, statistics.fmean(trial.intermediate_values.values() or [0])

        return max(self._trials("COMPLETE"), key=merit, default=None)

    def _trials(self, state: str) -> list[Any]:
        return self._study.get_trials(deepcopy=False, states=[self._states[state]])


class _NoLock:
    """Optuna's own would outlive a killed process, and hold up the next one."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _drop_torn_line(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        file.truncate(file.read().rfind(b"\n") + 1)
