"""Self-play, in this process or in workers that play while it learns."""

import functools
import statistics
from typing import Any

import numpy as np

from canter.algorithms.self_play.networks import Board, BoardPolicy
from canter.algorithms.self_play.table import Table
from canter.core.arrays import to_host
from canter.core.pool import WorkerPool
from canter.core.record import Record
from canter.search import Game


class SelfPlay:
    """`frames` counts the positions that were searched."""

    def __init__(self, game: Game, settings: Any) -> None:
        self.game, self.interface, self.frames = game, Board.of(game), 0
        self._games = 0
        self._lengths: list[int] = []
        shares = map(len, np.array_split(range(settings.num_envs), settings.workers or 1))
        makers = [
            functools.partial(Table.in_worker, game, settings, count, n) for n, count in enumerate(shares)
        ]
        self._tables: Any = WorkerPool(makers, None) if settings.workers else _Here(Table(*makers[0].args))

    def start(self, policy: BoardPolicy) -> None:
        """Begin a round with the weights as they are now."""
        weights = {name: to_host(tensor).copy() for name, tensor in policy.state_dict().items()}
        for index in range(len(self._tables)):
            self._tables.send(index, "play", weights)

    def finish(self) -> list[Record]:
        """The positions of the round, from each table."""
        results = [self._tables.receive(index) for index in range(len(self._tables))]
        for positions, lengths in results:
            self.frames += len(positions["value_target"])
            self._games += len(lengths)
            self._lengths += lengths
        return [positions for positions, _ in results]

    def drain_figures(self) -> dict[str, float]:
        lengths, self._lengths = self._lengths, []
        return {"games": self._games} | ({"game_length": statistics.fmean(lengths)} if lengths else {})

    def state_dict(self) -> dict[str, Any]:
        tables = [self._call(index, "state_dict") for index in range(len(self._tables))]
        return {"frames": self.frames, "games": self._games, "lengths": list(self._lengths), "tables": tables}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        self.frames, self._games, self._lengths = state["frames"], state["games"], list(state["lengths"])
        for index, table in enumerate(state["tables"][: len(self._tables)]):
            self._call(index, "load_state_dict", table)
        return True

    def close(self) -> None:
        self._tables.close()

    def _call(self, index: int, method: str, *arguments: Any) -> Any:
        self._tables.send(index, method, *arguments)
        return self._tables.receive(index)


class _Here:
    """One table in this process, asked as a pool of one worker would be."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def __len__(self) -> int:
        return 1

    def send(self, index: int, method: str, *arguments: Any) -> None:
        self._result = getattr(self._table, method)(*arguments)

    def receive(self, index: int) -> Any:
        return self._result

    def close(self) -> None:
        pass
