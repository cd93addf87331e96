"""Self-play, in this process, or in workers or Ray actors that play while it learns."""

import copy
import functools
import statistics
from typing import Any

import numpy as np

from canter.collectors.actors import ActorPool
from canter.core.arrays import to_host
from canter.core.pool import WorkerPool
from canter.core.record import Record
from canter.core.seeding import derive_seed
from canter.data import LazyTensorStorage, ReplayBuffer
from canter.search import Game
from canter.training.experience.base import Experience
from canter.training.experience.table import Table
from canter.training.networks.board import Board, BoardPolicy


class SelfPlay(Experience):
    """Games that a `BoardPolicy` plays against itself, and a `ReplayBuffer` of them. A frame is a position."""

    _unit, _evaluations = "position", 10
    _workers: WorkerPool | ActorPool | None = None

    def __init__(self, game: Game, settings: Any) -> None:
        super().__init__(Board.of(game), settings)
        self._game, self._symmetries, self._games = game, game.symmetries(), 0
        self._lengths: list[int] = []
        seed = derive_seed(settings.seed, "replay")
        self._buffer = ReplayBuffer(storage=LazyTensorStorage(settings.buffer_size), generator=seed)

    def follow(self, actor: BoardPolicy) -> None:
        """Let copies of `actor` play. Call it once, in `__init__`."""
        self._actor, settings, policy = actor, self._settings, copy.deepcopy(actor).cpu()
        shares = map(len, np.array_split(range(settings.num_envs), settings.workers or 1))
        tables = [(self._game, policy, settings, count, number) for number, count in enumerate(shares)]
        makers = [functools.partial(Table.in_worker, *table) for table in tables]
        if settings.workers:
            self._workers = ActorPool(makers, settings.ray) if settings.ray else WorkerPool(makers, None)
        else:
            self._table = Table(*tables[0])

    def start(self) -> None:
        """Begin a round with the weights as they are now. Any workers play it while this process goes on."""
        self._count(0)
        weights = self._actor.state_dict()
        if isinstance(self._workers, ActorPool):  # Each machine then fetches them once.
            self._workers.publish(weights)
            self._send("play")
        else:
            self._send("play", {name: to_host(tensor).copy() for name, tensor in weights.items()})

    def finish(self) -> None:
        """Wait for the round, and keep its positions."""
        for positions, lengths in self._receive():
            self._buffer.extend_flat(positions)
            self.frames += len(positions["value_target"])
            self._games += len(lengths)
            self._lengths += lengths

    def sample(self, rows: int) -> Record:
        """Positions, shared evenly between the game's symmetries and the way that they were played.

        Each has its "observation", the "legal" moves, the "policy" that the search found and a "value_target".
        """
        batch = self._buffer.sample_flat(rows)
        flat = batch["observation"].reshape(rows, -1)
        bounds = np.linspace(0, rows, len(self._symmetries) + 2).astype(int)
        for (cells, moves), start, end in zip(self._symmetries, bounds[1:], bounds[2:], strict=False):
            for array, order in ((flat, cells), (batch["legal"], moves), (batch["policy"], moves)):
                array[start:end] = array[start:end].take(order, 1)
        return batch

    def _send(self, method: str, *arguments: Any) -> None:
        if not self._workers:
            self._reply = getattr(self._table, method)(*arguments)
        for index in range(self._settings.workers):
            self._workers.send(index, method, *arguments)  # type: ignore[union-attr]

    def _receive(self) -> list[Any]:
        return (
            [self._workers.receive(i) for i in range(len(self._workers))] if self._workers else [self._reply]
        )

    def _policy(self, algorithm: Any) -> BoardPolicy:
        return self._actor

    def _drain_figures(self) -> dict[str, float]:
        lengths, self._lengths = self._lengths, []
        replaced = {"actors_replaced": self._workers.replaced} if isinstance(self._workers, ActorPool) else {}
        return (
            {"games": self._games}
            | replaced
            | ({"game_length": statistics.fmean(lengths)} if lengths else {})
        )

    def _state(self) -> dict[str, Any]:
        self._send("state_dict")
        own = {"games": self._games, "lengths": list(self._lengths), "tables": self._receive()}
        with self._buffer.snapshot() as buffer:  # Views, since a copy might not fit in memory.
            return super()._state() | own | {"buffer": buffer}

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._games, self._lengths = state["games"], list(state["lengths"])
        self._buffer.load_state_dict(state["buffer"])
        self._send("load_state_dict", state["tables"])
        self._receive()

    def _close(self) -> None:
        if self._workers:
            self._workers.close()
