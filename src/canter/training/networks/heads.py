"""The last layers of an actor, and what their output means."""

from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from canter.core.arrays import to_host
from canter.core.record import Record
from canter.modules import IndependentNormal, MaskedCategorical, ProbabilisticActor, QValueActor, TanhNormal
from canter.modules.categorical import IndexCategorical
from canter.modules.kernels.draws import NO_BOUNDS, choose, epsilon_greedy, perturb
from canter.modules.mlp import LayerStack

_LOG_STD_RANGE = (-20.0, 2.0)
_UNIT_BOUNDS = np.array([[0], [1]], np.float32)


class Head(LayerStack):
    """An `Actor` fills it with layers. Training, `act`, evaluation, export and the loss all go by its methods."""

    def _fit_to(self, actor: nn.Module, actions: int) -> int:
        """Make any weights that are no layers, and say how many outputs are needed."""
        return actions

    def _mode(self, output: Tensor, mask: Tensor | None) -> Tensor:
        """The deterministic action."""
        raise NotImplementedError

    def _draw(self, output: np.ndarray, step: Record, rng: np.random.Generator) -> Record:
        """The exploring "action", whatever training keeps of it, and under "next" what the following draw reads."""
        raise NotImplementedError

    def _module(self, key: str, masked: bool) -> Any:
        """The layers, which read `key`, as the TensorDict module that a loss takes."""
        raise NotImplementedError

    def _then(self, function: Any) -> nn.Module:
        return nn.Sequential(*self, _Function(function))


class CategoricalHead(Head):
    """Gives the logits of the legal actions."""

    def _mode(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return _best_legal(output, mask)

    def _draw(self, output: np.ndarray, step: Record, rng: np.random.Generator) -> Record:
        action, log_prob = choose(output, step.get("action_mask"), rng.random(len(output)))
        return {"action": action, "action_log_prob": log_prob}

    def _module(self, key: str, masked: bool) -> Any:
        return ProbabilisticActor(
            TensorDictModule(nn.Sequential(*self), [key], ["logits"]),
            {"logits": "logits", "mask": "action_mask"} if masked else ["logits"],
            distribution_class=MaskedCategorical if masked else IndexCategorical,
            return_log_prob=True,
        )


class GaussianHead(Head):
    """Gives the mean of a Gaussian. Its deviation, `actor.log_std`, is learned and the same in every state."""

    def __init__(self, initial_log_std: float = 0.0) -> None:
        super().__init__()
        self._initial_log_std = initial_log_std

    def _fit_to(self, actor: nn.Module, actions: int) -> int:
        actor.log_std = vars(self)["_log_std"] = nn.Parameter(
            torch.full((actions,), float(self._initial_log_std))
        )
        return actions

    def _mode(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return output

    def _draw(self, output: np.ndarray, step: Record, rng: np.random.Generator) -> Record:
        scale = np.exp(to_host(vars(self)["_log_std"]))[None].repeat(len(output), 0)
        return _perturbed(output, scale, NO_BOUNDS, rng)

    def _module(self, key: str, masked: bool) -> Any:
        layers = nn.Sequential(*self, _WithDeviation(vars(self)["_log_std"]))
        return _normal_actor(layers, key, IndependentNormal)


class SquashedHead(Head):
    """Gives the means and then the log deviations of a Gaussian, whose draws pass through tanh."""

    def _fit_to(self, actor: nn.Module, actions: int) -> int:
        return 2 * actions

    def _mode(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return _loc_and_scale(output)[0].tanh()

    def _draw(self, output: np.ndarray, step: Record, rng: np.random.Generator) -> Record:
        return _perturbed(*_loc_and_scale(output), _UNIT_BOUNDS, rng)

    def _module(self, key: str, masked: bool) -> Any:
        return _normal_actor(self._then(_loc_and_scale), key, TanhNormal)


class TanhHead(Head):
    """The action is the tanh of its output. It explores with Gaussian noise of the deviation `noise`.

    A share `theta` of the noise fades in each step; below 1 that is the Ornstein-Uhlenbeck process.
    """

    def __init__(self, noise: float, theta: float = 1.0) -> None:
        super().__init__()
        self._noise, self._theta = noise, theta

    def _mode(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return output.tanh()

    def _draw(self, output: np.ndarray, step: Record, rng: np.random.Generator) -> Record:
        noise = self._noise * rng.standard_normal(output.shape, np.float32) + (1 - self._theta) * step.get(
            "noise", 0
        )
        return {"action": (np.tanh(output) + noise).clip(-1, 1), ("next", "noise"): noise}

    def _module(self, key: str, masked: bool) -> Any:
        return TensorDictModule(nn.Sequential(*self, nn.Tanh()), [key], ["action"])


class QValueHead(Head):
    """Gives each action's value; when `dueling`, each one's advantage and then the state's value.

    It explores by a random legal action with the chance `epsilon`, or with the one that `collect` is given.
    """

    def __init__(self, epsilon: float, dueling: bool = False) -> None:
        super().__init__()
        self._epsilon, self._dueling = epsilon, dueling

    def _fit_to(self, actor: nn.Module, actions: int) -> int:
        self._actions = actions
        return actions + self._dueling

    def _mode(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return _best_legal(output[..., : self._actions], mask)

    def _draw(
        self, output: np.ndarray, step: Record, rng: np.random.Generator, epsilon: Any = None
    ) -> Record:
        scores, chance = (
            output[:, :-1] if self._dueling else output,
            self._epsilon if epsilon is None else epsilon,
        )
        return {"action": epsilon_greedy(scores, step.get("action_mask"), float(chance), rng)}

    def _module(self, key: str, masked: bool) -> Any:
        layers = self._then(_dueling_values) if self._dueling else nn.Sequential(*self)
        mask_key = "action_mask" if masked else None
        return QValueActor(layers, in_keys=[key], action_space="categorical", action_mask_key=mask_key)


class _Function(nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, output: Tensor) -> Any:
        return self.function(output)


class _WithDeviation(nn.Module):
    def __init__(self, log_std: nn.Parameter) -> None:
        super().__init__()
        self.log_std = log_std

    def forward(self, mean: Tensor) -> tuple[Tensor, Tensor]:
        return mean, self.log_std.exp().expand_as(mean)


def _best_legal(scores: Tensor, mask: Tensor | None) -> Tensor:
    return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).argmax(-1)


def _dueling_values(output: Tensor) -> Tensor:
    """Q = V + A − mean A (Wang et al., 2016)."""
    advantage, value = output[..., :-1], output[..., -1:]
    return advantage + (value - advantage.mean(-1, keepdim=True))


def _loc_and_scale(output: Any) -> tuple[Any, Any]:
    size, exp = output.shape[-1] // 2, np.exp if isinstance(output, np.ndarray) else torch.exp
    return output[..., :size], exp(output[..., size:].clip(*_LOG_STD_RANGE))


def _normal_actor(layers: nn.Module, key: str, distribution: Any) -> ProbabilisticActor:
    parameters = TensorDictModule(layers, [key], ["loc", "scale"])
    return ProbabilisticActor(
        parameters, ["loc", "scale"], distribution_class=distribution, return_log_prob=True
    )


def _perturbed(loc: np.ndarray, scale: np.ndarray, bounds: np.ndarray, rng: np.random.Generator) -> Record:
    action, log_prob = rng.standard_normal(loc.shape, np.float32), np.empty(len(loc), np.float32)
    perturb(loc, scale, bounds, action, log_prob)
    return {"action": action, "action_log_prob": log_prob}
