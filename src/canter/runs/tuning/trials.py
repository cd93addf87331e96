"""Runs trials, here or in worker processes or Ray actors that each serve many."""

import contextlib
import logging
import statistics
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from canter.collectors.actors import ActorPool
from canter.core.errors import UsageError, import_extra
from canter.core.pool import WorkerPool
from canter.runs.launch import train
from canter.sources.user_code import describe_error

_STAGES = 10  # At the end of each such share of its length, a trial may be pruned.
_STAGES_OF_GRACE, _TRIALS_OF_GRACE = 3, 5


class Job(NamedTuple):
    number: int
    settings: dict[str, Any]
    rivals: list[Any] | None = None  # The finished trials, beside which it may be pruned.
    out: Path | None = None  # Where its run is to be kept, if it is.


class Outcome(NamedTuple):
    """A trial that was pruned has no `score`, and one that failed also has an `error`."""

    job: Job
    stages: dict[int, float]  # The mean return in each.
    score: float | None = None
    error: str | None = None
    warnings: tuple[str, ...] = ()
    files: dict[str, bytes] | None = None  # Of a run that is kept: all but its checkpoints.


class Trainer(NamedTuple):
    """What all trials share."""

    algorithm: Any
    env: Any
    keywords: dict[str, Any]
    scratch: Path | None  # By default the machine's own place for temporary files.

    def run(self, job: Job) -> Outcome:
        watcher = _Watcher(job.rivals)
        with (
            tempfile.TemporaryDirectory(dir=self.scratch) as folder,
            warnings.catch_warnings(record=True) as caught,
        ):
            keywords: Any = self.keywords | job.settings | {"out": folder, "progress": False}
            score, failure = None, None
            try:
                with contextlib.suppress(_PrunedError):
                    score = train(self.algorithm, self.env, callback=watcher, **keywords).summary["return"]
            except Exception as error:  # Some settings may drive a simulator where it fails.
                failure = str(error) if isinstance(error, UsageError) else describe_error(error)
            kept = [path for path in Path(folder).glob("[!.]*") if job.out and path.is_file()]
            files = {path.name: path.read_bytes() for path in kept}
        said = tuple(str(each.message) for each in caught if issubclass(each.category, UserWarning))
        return Outcome(job, watcher.stages, score, failure, said, files)

    def set_seed(self, seed: int) -> None:
        """A Ray actor that replaces another is given one, but each job has its own."""

    def close(self) -> None:
        pass


class _PrunedError(BaseException):
    """No `Exception`, after which the run would save a checkpoint that nobody needs."""


class _Watcher:
    """A callback. The study stays with its own process, so a copy of it says whether to prune."""

    def __init__(self, rivals: list[Any] | None) -> None:
        self.stages: dict[int, float] = {}
        self._returns: list[float] = []
        self._stage, self._trial = 0, None
        if rivals:
            optuna = import_extra("optuna", "tune")
            pruner = optuna.pruners.MedianPruner(_TRIALS_OF_GRACE, _STAGES_OF_GRACE)
            with quiet_optuna():
                study = optuna.create_study(direction="maximize", pruner=pruner)
            study.add_trials(rivals)
            self._trial = study.ask()

    def __call__(self, row: dict[str, Any], run: Any) -> None:
        self._returns += [row[name] for name in ("return", "eval_return") if name in row][:1]
        stage = int(_STAGES * run._experience.progress)
        if stage == self._stage or not self._returns:
            return
        self._stage, self.stages[stage], self._returns = stage, statistics.fmean(self._returns), []
        if self._trial and stage < _STAGES:
            self._trial.report(self.stages[stage], stage)
            if self._trial.should_prune():
                raise _PrunedError


class Crew:
    """`jobs` processes or Ray actors, which start when there is work for them. A lone job runs in this process."""

    def __init__(self, trainer: Trainer, jobs: int, ray: str | None) -> None:
        self._trainer, self._jobs, self._ray = trainer, jobs, ray
        self._pool: WorkerPool | ActorPool | None = None

    def outcomes(self, jobs: Iterator[Job]) -> Iterator[Outcome]:
        """A job is drawn only when a process is free for it, and so after the outcomes that came before."""
        if self._jobs == 1 and not self._ray:
            yield from map(self._trainer.run, jobs)
            return
        busy: list[int] = []
        while True:
            for index in (index for index in range(self._jobs) if index not in busy):
                if (job := next(jobs, None)) is not None:
                    self._pool = self._pool or self._started()
                    self._pool.send(index, "run", job)
                    busy.append(index)
            if not (busy and self._pool):
                return
            index, outcome = self._pool.receive_first(busy)
            busy.remove(index)
            yield outcome

    def _started(self) -> WorkerPool | ActorPool:
        trainer = self._trainer._replace(scratch=None) if self._ray else self._trainer
        makers = [lambda: trainer] * self._jobs
        return ActorPool(makers, self._ray) if self._ray else WorkerPool(makers, timeout=None)

    def close(self) -> None:
        if self._pool:
            self._pool.close(0)


@contextlib.contextmanager
def quiet_optuna() -> Iterator[None]:
    logger = logging.getLogger("optuna")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
