"""A batch of games that one process plays against itself."""

from typing import Any

import numpy as np
import threadpoolctl
import torch

from canter.core.errors import UsageError
from canter.core.pool import heartbeat
from canter.core.record import Record
from canter.core.scan import backward_scan
from canter.core.seeding import derive_seed
from canter.search import Game, replay
from canter.search.game import random_openings
from canter.training.networks.board import BoardPolicy

_ROUNDING = 1e-4


class Table:
    """Games go on from one `play` to the next, and each that ends is replaced by a new one."""

    def __init__(self, game: Game, policy: BoardPolicy, settings: Any, games: int, number: int) -> None:
        self._game, self._settings, self._number = game, settings, number
        self._policy = policy.to(settings.device).eval()
        self._rng = np.random.default_rng(derive_seed(settings.seed, f"table {number}"))
        self._states, self._moves = self._openings(games)

    @classmethod
    def in_worker(cls, *arguments: Any) -> "Table":
        threadpoolctl.threadpool_limits(1)
        return cls(*arguments)

    def take_weights(self, weights: dict[str, Any], version: int = 0) -> None:
        self._policy.load_state_dict({name: torch.as_tensor(array) for name, array in weights.items()})

    def set_seed(self, seed: int) -> None:
        """For one that replaces a lost Ray actor, which would otherwise play that one's first games again."""
        self._rng = np.random.default_rng(seed)
        self._states, self._moves = self._openings(len(self._moves))

    def close(self) -> None:
        pass

    def play(self, weights: dict[str, np.ndarray] | None = None) -> tuple[Record, list[int]]:
        """`rollout_steps` positions of each game with their targets, and the lengths of the games that ended."""
        if weights:
            self.take_weights(weights)
        lengths: list[int] = []
        steps = [self._move(lengths) for _ in range(self._settings.rollout_steps)]
        played: Record = {key: np.stack([step[key] for step in steps]) for key in steps[0]}
        values, rewards, discounts = (played.pop(key) for key in ("value", "reward", "discount"))
        if (most := np.abs(value_targets(rewards, rewards, discounts, 1.0)).max()) > 1 + _ROUNDING:
            raise UsageError(
                f"Some moves of this game pay {most:.5g} in all. Scale its rewards to sum to within ±1."
            )
        targets = value_targets(values, rewards, discounts, self._settings.lmbda)
        played["value_target"] = targets.clip(-1, 1).astype(np.float32)
        return {key: array.reshape(-1, *array.shape[2:]) for key, array in played.items()}, lengths

    def state_dict(self) -> dict[str, Any]:
        return {"moves": [list(moves) for moves in self._moves], "rng": self._rng.bit_generator.state}

    def load_state_dict(self, tables: list[dict[str, Any]]) -> None:
        """Go on from this table's state among those of all, if it has one."""
        if self._number >= len(tables):
            return
        state = tables[self._number]
        saved = [list(moves) for moves in state["moves"][: len(self._moves)]]  # Its share may have shrunk.
        self._moves[: len(saved)], self._rng.bit_generator.state = saved, state["rng"]
        self._states = np.concatenate([replay(self._game, moves) for moves in self._moves])

    def _move(self, lengths: list[int]) -> Record:
        heartbeat()
        game, before = self._game, self._game.view(self._states)
        found = self._policy.search(game, self._states, explore=self._rng)
        self._states, rewards = game.step(self._states, found.action)
        for moves, action in zip(self._moves, found.action.tolist(), strict=True):
            moves.append(action)
        after = game.view(self._states)
        running = after.legal.any(1)
        discounts = self._settings.gamma * np.where(after.player == before.player, 1.0, -1.0) * running
        if len(ended := np.flatnonzero(~running)):
            self._states[ended], openings = self._openings(len(ended))
            for row, opening in zip(ended.tolist(), openings, strict=True):
                lengths.append(len(self._moves[row]))
                self._moves[row] = opening
        return {
            "observation": before.observation,
            "legal": before.legal,
            "policy": found.policy.astype(np.float32),
            "value": found.value,
            "reward": np.asarray(rewards, np.float64),
            "discount": discounts,
        }

    def _openings(self, count: int) -> tuple[np.ndarray, list[list[int]]]:
        return random_openings(
            self._game, self._rng.integers(self._settings.opening_moves + 1, size=count), self._rng
        )


def value_targets(values: np.ndarray, rewards: np.ndarray, discounts: np.ndarray, lmbda: float) -> np.ndarray:
    """G[t] = (1 - λ) · v[t] + λ · (r[t] + d[t] · G[t+1]) over [time, games], where v is the search's value.

    d is negative where the turn passes, and 0 where the game ends. A game that is cut off has G = v there.
    """
    ended, own = discounts == 0, (1 - lmbda) * values + lmbda * rewards
    return backward_scan(own, lmbda * discounts, ended, 0, np.where(ended, own, values))
