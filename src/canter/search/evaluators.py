"""Calls whatever judges positions, and gives the search plain arrays."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from canter.core.arrays import to_host
from canter.core.errors import UsageError
from canter.modules.kernels.layers import why_not_fusable
from canter.modules.kernels.mlp import FusedMLP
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
        layers = list(evaluator) if type(evaluator) is nn.Sequential else []
        if (
            layers
            and type(layers[0]) is nn.Flatten
            and not why_not_fusable(rest := nn.Sequential(*layers[1:]))
        ):
            fused = FusedMLP(rest, pinned=True)
            return lambda observation: fused.forward(observation.reshape(len(observation), -1))
        device = device or next((weight.device for weight in evaluator.parameters()), "cpu")
    if device is None:
        return evaluator
    return torch.no_grad()(lambda observation: evaluator(torch.from_numpy(observation).to(device)))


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
