"""Calls whatever judges positions, and gives the search plain arrays."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from canter.capturing.pinned import OnArrays
from canter.core.arrays import to_host
from canter.core.errors import UsageError
from canter.search.game import LONGEST_GAME, Game, View, random_moves

Evaluation = Callable[[np.ndarray, View], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class RandomPlayouts:
    """The evaluator of classic Monte Carlo tree search: even priors, and the return of one random game."""

    rng: np.random.Generator

    def _returns(self, game: Game, states: np.ndarray, view: View, discount: float) -> np.ndarray:
        totals, rows, asking = np.zeros(len(states)), np.arange(len(states)), view.player
        for made in range(LONGEST_GAME):
            running = view.legal.any(1)
            if not len(rows := rows[running]):
                return totals
            states, rewards = game.step(states[running], random_moves(view.legal[running], self.rng))
            totals[rows] += np.where(view.player[running] == asking[rows], rewards, -rewards) * discount**made
            view = game.view(states)
        raise UsageError(
            f"A random game has not ended after {LONGEST_GAME:,} moves. Give the game a move limit."
        )


@contextlib.contextmanager
def as_evaluation(evaluator: Any, game: Game, discount: float, device: Any) -> Iterator[Evaluation]:
    modules = evaluator.modules() if isinstance(evaluator, nn.Module) else ()
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        yield _evaluation(evaluator, game, discount, device)
    finally:
        for module in training:
            module.training = True


def _evaluation(evaluator: Any, game: Game, discount: float, device: Any) -> Evaluation:
    if isinstance(evaluator, RandomPlayouts):
        return lambda states, view: (
            np.zeros(view.legal.shape, np.float32),
            evaluator._returns(game, states, view, discount).astype(np.float32),
        )
    if not callable(evaluator):
        raise UsageError(
            f"The evaluator must be a callable from observations to (logits, values): got {evaluator!r}."
        )
    call = _on_arrays(evaluator, device)
    return lambda states, view: _logits_and_values(call(view.observation), *view.legal.shape)


def _on_arrays(evaluator: Any, device: Any) -> Callable[[np.ndarray], Any]:
    if isinstance(evaluator, nn.Module):
        device = device or next((weight.device for weight in evaluator.parameters()), "cpu")
        if str(device) == "cpu" and _is_dense(evaluator):
            return _captured(evaluator, threading.get_ident())
    if device is None:
        return evaluator
    return torch.no_grad()(lambda observation: evaluator(torch.from_numpy(observation).to(device)))


def _is_dense(network: nn.Module) -> bool:
    """Whether it has linear layers and no convolution, so that most of its time is torch's overhead."""
    kinds = {type(module) for module in network.modules()}
    return nn.Linear in kinds and kinds.isdisjoint((nn.Conv1d, nn.Conv2d, nn.Conv3d))


@functools.lru_cache(maxsize=4)
def _captured(network: nn.Module, thread: int) -> Callable[[np.ndarray], Any]:
    """Kept from search to search. The number of running games varies, so it is rounded up, by at most a quarter."""

    @torch.no_grad()
    def judge(inputs: dict[str, Any]) -> dict[int, Any]:
        output = network(inputs["observation"])
        parts = output if isinstance(output, tuple | list) else [output]
        return {place: torch.as_tensor(part).float() for place, part in enumerate(parts)}

    def call(observation: np.ndarray) -> list[np.ndarray]:
        step = 1 << max(len(observation).bit_length() - 3, 0)
        return list(
            captured.padded({"observation": observation}, -(-len(observation) // step) * step).values()
        )

    captured = OnArrays(judge, is_quiet=True)
    return call


def _logits_and_values(output: Any, rows: int, actions: int) -> tuple[np.ndarray, np.ndarray]:
    parts = [_as_float32(part) for part in (output if isinstance(output, tuple | list) else [output])]
    shapes = [part.shape for part in parts]
    if shapes == [(rows, actions + 1)]:
        parts = [parts[0][:, :-1], parts[0][:, -1]]
    elif shapes not in ([(rows, actions), (rows,)], [(rows, actions), (rows, 1)]):
        raise UsageError(
            f"For {rows} observations the evaluator must give logits of shape {(rows, actions)} and values of shape "
            f"{(rows,)}, or both side by side as {(rows, actions + 1)}: got {', '.join(map(str, shapes))}."
        )
    return np.ascontiguousarray(parts[0]), np.ascontiguousarray(parts[1]).reshape(rows)


def _as_float32(array: Any) -> np.ndarray:
    return to_host(array.float()) if isinstance(array, torch.Tensor) else np.asarray(array, np.float32)
