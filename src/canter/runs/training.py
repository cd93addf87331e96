"""The one training loop."""

import contextlib
import copy
import dataclasses
import math
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from canter.core.errors import DivergedError, UsageError
from canter.core.process_streams import load_streams, save_streams
from canter.core.ranks import Ranks
from canter.core.transfers import download
from canter.runs.agents.base import Agent
from canter.runs.callbacks import Callback, LiveRun, Steering
from canter.runs.config import RunConfig
from canter.runs.folder import RunFolder
from canter.runs.given import Given
from canter.runs.isolation import plain_torch
from canter.runs.loading import agent_class
from canter.runs.pacing import Pacing
from canter.runs.progress import Reporter
from canter.runs.scaling import own_part, with_other_ranks
from canter.runs.signals import deferred_interrupts
from canter.runs.tracking import Tracking
from canter.sources.base import Source
from canter.training.algorithm import Algorithm
from canter.training.experience.envs import Stepping

_SCORES = "return", "success_rate", "eval_return", "eval_success_rate"  # What the progress bar shows.
_SECONDS_BETWEEN_CHECKPOINTS = 60.0
_WORK_PER_EVALUATION = 4  # By the clock, those of --stop-at would otherwise crowd out the training.
_WORK_PER_SAVING = 50  # Train at least this many times as long as the last checkpoint took.


class Run(NamedTuple):
    config: RunConfig
    folder: RunFolder
    source: Source
    given: Given
    ranks: Ranks


@dataclasses.dataclass
class _Position:
    """What the loop itself must remember to go on after a checkpoint."""

    seconds: float = 0.0
    elapsed: float = 0.0  # With evaluations and saving. `--minutes` goes by this.
    rows: int = 0
    figures: dict[str, float] = dataclasses.field(default_factory=dict)
    scores: dict[str, float] = dataclasses.field(default_factory=dict)
    best_score: float | None = None
    reached_target: bool = False


class Training:
    """Drives an algorithm, and writes its run folder. Of several `ranks`, the first evaluates and writes."""

    def __init__(
        self,
        algorithm: Algorithm,
        run: Run,
        reporter: Reporter,
        callback: Callback | None,
        circumstances: Mapping[str, Any],
    ) -> None:
        self.algorithm, self.position, self.ranks = algorithm, _Position(), run.ranks
        self._run, self._folder, self._reporter = run, run.folder, reporter
        self._steering = Steering(callback, LiveRun(algorithm.experience, self.agent), run.ranks)
        self._settings, self._experience = algorithm.settings, algorithm.experience
        self._pacing = Pacing(self._settings, self._experience)
        self._next_save, self._saved_frames, self._next_evaluation = math.inf, -1, 0.0
        self._circumstances = dict(circumstances)  # Further entries of each checkpoint.
        self._unread: dict[str, Any] = {}
        self.policy_frames = 0  # Of the policy on disk, which one that has trained less never replaces.

    @property
    def frames(self) -> int:
        return self._experience.frames

    def finish(self) -> Agent:
        """Train until the frames are spent, the target is reached or the callback says stop. Then evaluate."""
        with Tracking(
            None if self.ranks.rank else self._run.config, self._folder, self.frames
        ) as self._tracking:
            self._train()
            if isinstance(self._experience, Stepping):
                self._experience._close()  # A simulator may allow only one open env, and evaluation needs its own.
            agent, figures = self.agent(), dict[str, Any]({"return": None})
            if self._run.source.can_evaluate:
                figures = _scores_in(self.evaluate(agent.policy))
                if self.position.best_score is not None or self._settings.eval_every:
                    self._keep_if_best(agent.policy, figures["return"])
                self._tracking.log({f"final_{name}": each for name, each in figures.items()}, self.frames)
        agent.summary = {
            "run": str(self._folder.path),
            "backend": self._run.config.settings.backend,
            "frames": self.frames,
            "updates": self.algorithm.updates,
            "train_seconds": self.ranks.led(lambda: self.position.seconds),
            **figures,
        }
        self.ranks.led(self._folder.write_summary, agent.summary)
        return agent

    def _train(self) -> None:
        position, pacing, on_any_rank = self.position, self._pacing, self.ranks.any
        with deferred_interrupts() as interrupted, self._reporter, self._rescue(interrupted):
            position.rows = self.ranks.led(self._folder.keep_metrics, position.rows)
            self.save()
            stop, now = position.reached_target or self._is_over(), time.perf_counter()
            began = now - position.elapsed
            while not (stop or on_any_rank(interrupted.is_set())):
                saved, evaluated, logged = pacing.checkpoints(), pacing.evaluations(), pacing.rows()
                now = self._advance_until_due(now, interrupted)
                self._set_clock(now - began)
                evaluates, stop = pacing.evaluations() > evaluated, self._is_over()
                evaluates = evaluates and (stop or not on_any_rank(now < self._next_evaluation))
                if evaluates or stop or pacing.rows() > logged:
                    stop |= self._log(evaluates)
                    now = time.perf_counter()
                if on_any_rank(now > self._next_save) or pacing.checkpoints() > saved:
                    self.save()
                if now > self._reporter.next_draw:
                    self._draw()
            self.save()
            self._draw()
            if on_any_rank(interrupted.is_set()):
                self._reporter.note(
                    f"Saved at {self._reporter.unit} {self.frames:,}. "
                    f"Go on with: {self._folder.resume_command()}"
                )
                raise KeyboardInterrupt

    def _advance_until_due(self, start: float, interrupted: threading.Event) -> float:
        """Until the loop may have something to do. Returns the time. Ranks must agree, so they take one batch."""
        experience, advance = self._experience, self.algorithm.advance
        frames, due, tick = experience.frames, self._pacing.next_frame(), start + self._pacing.tick
        deadline = min(self._next_save, self._reporter.next_draw, tick) if self.ranks.size == 1 else 0
        while True:
            self._take(advance(), frames)
            frames, now = experience.frames, time.perf_counter()
            if frames >= due or now > deadline or interrupted.is_set():
                self.position.seconds += now - start
                return now

    def _policy(self) -> Any:
        """A copy of the present policy, on the CPU."""
        policy = self._experience._policy(self.algorithm)
        return copy.deepcopy(policy, {id(policy.interface): policy.interface}).cpu().eval()

    def agent(self) -> Agent:
        agent = agent_class(type(self.algorithm))(self._policy(), self._folder, self._run.config)
        agent._source, agent._given, agent._frames = self._run.source, self._run.given, self.frames
        return agent

    @plain_torch()  # So that the envs it makes change no default for the training that follows.
    def evaluate(self, policy: Any) -> dict[str, Any]:
        settings = self._settings
        figures = self.ranks.led(self._run.source.evaluate, policy, settings.eval_episodes, settings.seed)
        # An env may speak of success only where there is some.
        told = {"eval_success_rate", *["success_rate"] * (getattr(settings, "eval_env", None) is None)}
        return {"success_rate": 0.0} | figures if told & self.position.scores.keys() else figures

    def restore(self, checkpoint: dict[str, Any]) -> None:
        state, streams = own_part(checkpoint, self.ranks)
        self.algorithm._restore(state)
        # In format 1, self-play alone kept a clock.
        elapsed = state["experience"].get("seconds", checkpoint["position"]["seconds"])
        saved = {name: value for name, value in checkpoint["position"].items() if name != "score"}
        self.position = _Position(**{"elapsed": elapsed} | saved)
        self._set_clock(self.position.elapsed)
        self.position.best_score = self.ranks.led(self._folder.best_return)
        self.policy_frames = self.ranks.led(self._folder.policy_frames) or 0
        if streams:
            load_streams(streams)
        self._reporter.note(f"Going on from {self._reporter.unit} {self.frames:,}.")
        if self.policy_frames > self.frames:
            self._reporter.note(f"The saved policy stays until the run is back at {self.policy_frames:,}.")

    def lengthen(self, by_the_clock: bool) -> None:
        """The run has been given a new total."""
        if by_the_clock and self._is_over():
            raise UsageError("--minutes is the new total, and this run has already trained for longer.")
        if not by_the_clock and self.frames > self._experience._total():
            raise UsageError(f"--frames is the new total, and this run already has {self.frames:,}.")
        self.position.reached_target = False

    def _is_over(self) -> bool:
        return self._experience.progress >= 1

    def _set_clock(self, elapsed: float) -> None:
        self.position.elapsed = elapsed
        if not self._experience._length:  # Ranks must agree on their schedules, and on the end.
            self._experience._seconds = self.ranks.led(float, elapsed)

    def _log(self, evaluates: bool) -> bool:
        """Write a row of metrics, and say whether to stop."""
        algorithm, position = self.algorithm, self.position
        row: dict[str, Any] = {
            "frames": self.frames,
            "updates": algorithm.updates,
            "seconds": position.seconds,
        }
        row |= self._experience._drain_figures()
        self._read_figures()
        row |= position.figures
        position.scores |= {name: row[name] for name in _SCORES if name in row}
        if evaluates:
            self._require_finite_weights()
            policy = self._policy()
            start, figures = time.perf_counter(), self.evaluate(policy)
            if self._settings.minutes and not (self._settings.eval_every or self._experience._evaluations):
                now = time.perf_counter()
                self._next_evaluation = now + _WORK_PER_EVALUATION * (now - start)
            scores, score = _scores_in(figures), figures["return"]
            row |= {f"eval_{name}": each for name, each in scores.items()}
            row |= {name: figures[name] for name in figures if name not in (*scores, "std", "episodes")}
            self._keep_if_best(policy, score)
            position.scores |= {name: row[name] for name in _SCORES if name in row}
            position.reached_target = self._settings.stop_at is not None and score >= self._settings.stop_at
        self.ranks.led(self._folder.append_metrics, row)
        position.rows += 1
        return position.reached_target | self._callback_stops(row)

    def _keep_if_best(self, policy: Any, score: float) -> None:
        if self.position.best_score is None or score > self.position.best_score:
            self.position.best_score = score
            self.ranks.led(self._folder.save_policy, policy, self.frames, score)

    @contextlib.contextmanager
    def _rescue(self, interrupted: threading.Event) -> Iterator[None]:
        """When an env or a worker fails, keep the policy. The last checkpoint stays, since it resumes exactly."""
        try:
            yield
        except DivergedError:
            raise
        except Exception as error:
            self._require_finite_weights()  # If they are not, that is why the env failed.
            if interrupted.is_set() and self.ranks.size == 1:  # The signal has ended a simulator's process.
                with contextlib.suppress(Exception):
                    self.save()
            if self.frames > self.policy_frames and not self.ranks.rank:
                with contextlib.suppress(Exception):  # The first error is the one to report.
                    self._write_policy()
            if interrupted.is_set():
                self._reporter.note(
                    f"The signal has stopped the envs. Go on with: {self._folder.resume_command()}"
                )
                raise KeyboardInterrupt from error
            raise

    def _callback_stops(self, row: dict[str, Any]) -> bool:
        try:
            stops, added, _ = self._steering.ask(row)
            if added:
                self.ranks.led(self._folder.append_metrics, row | added, row)
                row |= added
            return stops
        except (Exception, SystemExit) as error:
            if isinstance(error, Exception) or self.ranks.size == 1:  # An exit leaves no rank to save with.
                self.save()
            raise
        finally:
            self._tracking.log(row, self.frames)

    def save(self) -> None:
        start = time.perf_counter()
        if self.frames == self._saved_frames:
            return
        self._read_figures()
        self._require_finite_weights()
        state = {
            "algorithm": self.algorithm._state(),
            "position": dataclasses.asdict(self.position),
            "streams": save_streams(),
            **self._circumstances,
        }
        self.ranks.led(self._write, with_other_ranks(state, self.ranks))
        self._saved_frames = self.frames
        if self._settings.checkpoint_every is None:
            now = time.perf_counter()
            self._next_save = now + max(_SECONDS_BETWEEN_CHECKPOINTS, _WORK_PER_SAVING * (now - start))

    def _write(self, checkpoint: dict[str, Any]) -> None:
        self._folder.save_checkpoint(checkpoint, self.frames)
        self._write_policy()

    def _write_policy(self) -> None:
        if self.frames >= self.policy_frames:
            self._folder.save_policy(self._experience._policy(self.algorithm), self.frames)
            self.policy_frames = self.frames

    def _draw(self) -> None:
        position, minutes = self.position, self._settings.minutes
        left = max(60 * minutes - position.elapsed, 0) if minutes else None
        self._reporter.draw(self.frames, self._experience._total(), position.seconds, position.scores, left)

    def _take(self, figures: Mapping[str, float], frames_before: int) -> None:
        """Keep what `advance` returned for the next row of metrics."""
        if self._experience.frames == frames_before:  # The run would never end.
            raise UsageError(
                f"{type(self.algorithm).__name__}.advance must take a batch from self.experience."
            )
        self._keep_figures(figures)

    def _read_figures(self) -> None:
        """Those that lie on a device, in one go."""
        if unread := self._unread:
            self._unread = {}
            self._keep_figures(download({name: value.float() for name, value in unread.items()}))

    def _keep_figures(self, figures: Mapping[Any, Any]) -> None:
        kept = self.position.figures
        for name, value in figures.items() if figures else ():
            if type(value) is not float and not getattr(value, "is_cpu", True):
                self._unread[name] = value
                continue
            kept[name] = value = float(value)
            if value - value:  # It is infinite, or NaN.
                raise self._diverged(f"{name} is {value}")

    def _require_finite_weights(self) -> None:
        for name, tensor in self.algorithm._weights().items():
            if not tensor.isfinite().all():
                raise self._diverged(f"the weight {name} is not finite")

    def _diverged(self, what: str) -> DivergedError:
        return DivergedError(
            f"Training diverged at {self._reporter.unit} {self.frames:,}: {what}. "
            f"{self._folder.path} keeps its last good checkpoint. "
            "Try a lower --lr or --max-grad-norm, and check the scale of the rewards."
        )


def _scores_in(evaluation: Mapping[str, Any]) -> dict[str, Any]:
    """The figures that training episodes have too."""
    return {name: each for name, each in evaluation.items() if name in _SCORES or name.startswith("info/")}
