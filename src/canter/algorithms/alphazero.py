"""AlphaZero (Silver et al., 2018): a network learns to say at once what a search with it finds."""

import functools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from canter.algorithms.common.algorithm import Algorithm
from canter.algorithms.common.learner import compiled_if_asked, make_optimizer, minimize
from canter.algorithms.common.options import setting
from canter.algorithms.common.settings import RunSettings
from canter.algorithms.self_play.loss import fused_gradient, loss_terms
from canter.algorithms.self_play.networks import Board, BoardPolicy, FusedBoardPolicy
from canter.algorithms.self_play.task import SelfPlay
from canter.core.errors import UsageError
from canter.core.record import Record, to_tensor
from canter.core.seeding import derive_seed
from canter.data import LazyTensorStorage, RandomSampler, RoundRobinWriter
from canter.data.flat_buffer import FlatBuffer

_WARMUP_UPDATES = 100  # Adam's first steps are all as long as the rate, whatever the gradient.


@dataclass(frozen=True, kw_only=True)
class AlphaZeroSettings(RunSettings):
    frames: int | None = setting(None, "positions to search, in place of --minutes", at_least=1)  # type: ignore[assignment]
    minutes: float | None = setting(5.0, "how long to train, by the clock", above=0)
    lr: float = 3e-3
    lr_schedule: Literal["constant", "linear"] = "linear"
    max_grad_norm: float | None = 1.0
    eval_every: int | None = setting(
        None, "positions between ratings; by default a tenth of the run", at_least=1
    )
    eval_episodes: int = setting(48, "games in each rating, shared among the opponents", at_least=1)

    simulations: int = setting(
        32, "simulations for each move, in self-play and in ratings", at_least=1, at_most=10**6
    )
    rule: Literal["gumbel", "puct"] = setting("gumbel", "how the search chooses moves")
    considered_moves: int = setting(16, "gumbel: the moves that sequential halving starts from", at_least=1)
    q_scale: float = setting(0.2, "gumbel: how far values outweigh the prior in self-play", above=0)
    c_puct: float = setting(1.25, "puct: the weight of exploration", at_least=0)
    root_noise: float = setting(0.25, "puct: the share of noise in the root's prior", at_least=0, at_most=1)
    temperature: float = setting(1.0, "puct: self-play draws a move by visits^(1/temperature)", at_least=0)

    num_envs: int = setting(
        512, "games that are played side by side; 128 of a game in Python", at_least=1, at_most=2**20
    )
    workers: int | None = setting(
        None, "processes that play while this one learns; by default one a core", at_least=0, at_most=1024
    )
    rollout_steps: int = setting(16, "moves of each game in a round", at_least=1)
    opening_moves: int = setting(
        8, "a game of self-play starts with up to this many random moves", at_least=0, at_most=10**4
    )
    gamma: float = setting(1.0, "discount for each move", at_least=0, at_most=1)
    lmbda: float = setting(
        0.7, "0 learns the search's own value, and 1 the game's result", at_least=0, at_most=1
    )

    architecture: Literal["mlp", "conv"] = setting("mlp", "the kind of residual network")
    hidden: tuple[int, ...] = setting(
        (128, 128, 128), "the width, or channels, of each residual block", at_least=1
    )
    buffer_size: int = setting(300_000, "positions to keep for replay", at_least=1)
    batch_size: int = setting(512, "positions in an update", at_least=1)
    reuse: float = setting(6.0, "positions that are learned from for each new one", above=0)
    value_coef: float = setting(1.0, "weight of the value's loss", at_least=0)
    weight_decay: float = setting(0.01, "as in AdamW", at_least=0)


class AlphaZero(Algorithm):
    """In each round the workers play with the weights so far, while this process learns from earlier rounds."""

    Settings = AlphaZeroSettings
    evaluations = 10

    def __init__(self, settings: Any, task: SelfPlay, network: Any) -> None:
        super().__init__(settings, task, network)
        self._policy = self.networks["policy"] = BoardPolicy(task.interface, settings).to(settings.device)
        self._optimizer = self.parts["optimizer"] = make_optimizer(
            self._policy.parameters(), settings.lr, settings
        )
        self._buffer = FlatBuffer(
            LazyTensorStorage(settings.buffer_size),
            RandomSampler(),
            RoundRobinWriter(),
            derive_seed(settings.seed, "replay"),
            None,
        )
        self._symmetries = task.game.symmetries()
        if settings.backend == "fused":
            self._fused = FusedBoardPolicy(self._policy)
        else:
            loss: Any = functools.partial(loss_terms, self._policy, value_coef=settings.value_coef)
            self._minimize = compiled_if_asked(functools.partial(minimize, loss, self._optimizer), settings)
        self._seconds, self._tick = 0.0, time.monotonic()

    @classmethod
    def make_policy(cls, settings: Any, interface: dict[str, Any], network: Any) -> BoardPolicy:
        return BoardPolicy(Board(tuple(interface["observation_shape"]), interface["num_actions"]), settings)

    @classmethod
    def lengthened(cls, settings: Any, **lengths: Any) -> dict[str, Any]:
        if len(lengths) > 1:
            raise UsageError("Give --minutes or --frames, not both.")
        return {"frames": None, "minutes": None} | super().lengthened(settings, **lengths)

    def policy(self) -> BoardPolicy:
        return self._policy

    @property
    def total_frames(self) -> int:
        """In a run by the clock, an estimate that comes true when the time is up."""
        if self.settings.frames:
            return self.settings.frames
        return (
            math.ceil(self.frames * max(60 * self.settings.minutes / self._seconds, 1)) if self.frames else 1
        )

    def next_batch(self) -> Iterator[Record]:
        """Sets the next round going, and gives the minibatches to learn from meanwhile."""
        self.task.start(self._policy)
        return self._minibatches()

    def update(self, batch: Iterator[Record]) -> Mapping[str, float]:
        lr = self.schedule(self.settings.lr, self.settings.lr_schedule, self.frames)
        steps = [self._learn(minibatch, lr) for minibatch in batch]
        for positions in self.task.finish():
            self._buffer.extend_flat(positions)
        steps = steps or [self._learn(minibatch, lr) for minibatch in self._minibatches()]  # The first round.
        self._seconds, self._tick = self._seconds + time.monotonic() - self._tick, time.monotonic()
        return {name: float(sum(step[name] for step in steps)) / len(steps) for name in steps[0]} | {"lr": lr}

    def _minibatches(self) -> Iterator[Record]:
        settings = self.settings
        count = math.ceil(settings.reuse * settings.num_envs * settings.rollout_steps / settings.batch_size)
        return (self._sample() for _ in range(count if len(self._buffer) else 0))

    def _sample(self) -> Record:
        """A minibatch, shared evenly between the game's symmetries and the positions as they were played."""
        rows = self.settings.batch_size
        batch = self._buffer.sample_flat(rows)
        flat = batch["observation"].reshape(rows, -1)
        bounds = np.linspace(0, rows, len(self._symmetries) + 2).astype(int)
        for (cells, moves), start, end in zip(self._symmetries, bounds[1:], bounds[2:], strict=False):
            for array, order in ((flat, cells), (batch["legal"], moves), (batch["policy"], moves)):
                array[start:end] = array[start:end].take(order, 1)
        return batch

    def _learn(self, batch: Record, lr: float) -> Mapping[str, Any]:
        settings, optimizer = self.settings, self._optimizer
        self.updates += 1
        optimizer.lr = lr * min(self.updates / _WARMUP_UPDATES, 1)
        figures: Mapping[str, Any]
        if settings.backend == "fused":
            figures = fused_gradient(self._fused, batch, settings.value_coef) | {
                "grad_norm": optimizer.step()
            }
        else:
            figures = self._minimize(
                {key: to_tensor(array).to(settings.device) for key, array in batch.items()}
            )
        with torch.no_grad():
            torch._foreach_mul_(optimizer.parameters, 1 - optimizer.lr * settings.weight_decay)
        return figures

    def state_dict(self) -> dict[str, Any]:
        with self._buffer.snapshot() as buffer:  # Views, since a copy might not fit in memory.
            return super().state_dict() | {"buffer": buffer, "seconds": self._seconds}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        self._buffer.load_state_dict(state["buffer"])
        restored = super().load_state_dict(state)
        self._seconds, self._tick = state["seconds"], time.monotonic()
        return restored
