"""The last layers of an actor, and what their output means."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from canter.core.record import Record
from canter.modules import IndependentNormal, MaskedCategorical, TanhNormal
from canter.modules.categorical import IndexCategorical, legal_or_all
from canter.modules.mlp import LayerStack

if TYPE_CHECKING:
    from canter.modules import ProbabilisticActor

_LOG_STD_RANGE = (-20.0, 2.0)
_LEAST_DRAW = 1e-12


class Head(LayerStack):
    """An `Actor` fills it with layers. Training, `act`, evaluation, export and the loss all go by its methods."""

    _actions: int  # Their number, or the length of their vector. The actor sets it.

    def _fit_to(self, actor: nn.Module, actions: int) -> int:
        """Make any weights that are no layers, and say how many outputs are needed."""
        return actions

    def _noise(self) -> dict[str, int]:
        """How many "random" (uniform) and "standard_normal" numbers a row's draw takes."""
        return {"standard_normal": self._actions}

    def _carried(self) -> dict[str, int]:
        """The sizes of what a draw hands on to the following one."""
        return {}

    def _mode(self, output: Tensor, mask: Tensor | None) -> Tensor:
        """The deterministic action."""
        raise NotImplementedError

    def _draw(self, output: Tensor, step: Record) -> Record:
        """The exploring "action", whatever training keeps of it, and under "next" what the following draw reads.

        `step` holds the `_noise`, so a draw is plain torch without a generator, and is captured with the layers.
        """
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

    def _noise(self) -> dict[str, int]:
        return {"random": self._actions}

    def _draw(self, output: Tensor, step: Record) -> Record:
        choice = IndexCategorical(output, mask=step.get("action_mask"))
        return _with_log_prob(choice, gumbel_choice(choice.logits, step["random"]))

    def _module(self, key: str, masked: bool) -> Any:
        from tensordict.nn import TensorDictModule

        from canter.modules import ProbabilisticActor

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

    def _draw(self, output: Tensor, step: Record) -> Record:
        normal = IndependentNormal(output, vars(self)["_log_std"].exp())
        return _with_log_prob(normal, normal.loc + normal.scale * step["standard_normal"])

    def _module(self, key: str, masked: bool) -> Any:
        layers = nn.Sequential(*self, _WithDeviation(vars(self)["_log_std"]))
        return _normal_actor(layers, key, IndependentNormal)


class SquashedHead(Head):
    """Gives the means and then the log deviations of a Gaussian, whose draws pass through tanh."""

    def _fit_to(self, actor: nn.Module, actions: int) -> int:
        return 2 * actions

    def _mode(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return output[..., : self._actions].tanh()

    def _draw(self, output: Tensor, step: Record) -> Record:
        normal = TanhNormal(*self._loc_and_scale(output))
        return _with_log_prob(normal, normal._squash(normal.loc + normal.scale * step["standard_normal"]))

    def _module(self, key: str, masked: bool) -> Any:
        return _normal_actor(self._then(self._loc_and_scale), key, TanhNormal)

    @staticmethod
    def _loc_and_scale(output: Tensor) -> tuple[Tensor, Tensor]:
        size = output.shape[-1] // 2
        return output[..., :size], output[..., size:].clip(*_LOG_STD_RANGE).exp()


class TanhHead(Head):
    """The action is the tanh of its output. It explores with Gaussian noise of the deviation `noise`.

    A share `theta` of the noise fades in each step; below 1 that is the Ornstein-Uhlenbeck process.
    """

    def __init__(self, noise: float, theta: float = 1.0) -> None:
        super().__init__()
        self._deviation, self._theta = noise, theta

    def _carried(self) -> dict[str, int]:
        return {"noise": self._actions}

    def _mode(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return output.tanh()

    def _draw(self, output: Tensor, step: Record) -> Record:
        noise = self._deviation * step["standard_normal"] + (1 - self._theta) * step.get("noise", 0)
        return {"action": (output.tanh() + noise).clip(-1, 1), ("next", "noise"): noise}

    def _module(self, key: str, masked: bool) -> Any:
        from tensordict.nn import TensorDictModule

        return TensorDictModule(nn.Sequential(*self, nn.Tanh()), [key], ["action"])


class QValueHead(Head):
    """Gives each action's value; when `dueling`, each one's advantage and then the state's value.

    It explores by a random legal action with the chance `epsilon`, or with the one that `collect` is given.
    """

    def __init__(self, epsilon: float, dueling: bool = False) -> None:
        super().__init__()
        self._epsilon, self._dueling = epsilon, dueling

    def _fit_to(self, actor: nn.Module, actions: int) -> int:
        return actions + self._dueling

    def _mode(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return _best_legal(output[..., : self._actions], mask)

    def _values(self, output: Tensor) -> Tensor:
        return dueling_values(output) if self._dueling else output

    def _noise(self) -> dict[str, int]:
        return {"random": 1 + self._actions}

    def _draw(self, output: Tensor, step: Record, epsilon: Any = None) -> Record:
        explores = step["random"][:, :1] < (self._epsilon if epsilon is None else epsilon)
        scores = torch.where(explores, step["random"][:, 1:], output[:, : self._actions])
        mask = step.get("action_mask")
        return {"action": _best_legal(scores, None if mask is None else legal_or_all(mask, scores.shape))}

    def _module(self, key: str, masked: bool) -> Any:
        from canter.modules import QValueActor

        layers = self._then(dueling_values) if self._dueling else nn.Sequential(*self)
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
        return mean, self.log_std.exp().expand(*mean.shape[:-1], -1)


def _best_legal(scores: Tensor, mask: Tensor | None) -> Tensor:
    return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).argmax(-1)


def dueling_values(output: Tensor, dim: int = -1) -> Tensor:
    """Q = V + A − mean A (Wang et al., 2016)."""
    actions = output.shape[dim] - 1
    advantage, value = output.narrow(dim, 0, actions), output.narrow(dim, actions, 1)
    return advantage + (value - advantage.mean(dim, keepdim=True))


def _normal_actor(layers: nn.Module, key: str, distribution: Any) -> ProbabilisticActor:
    from tensordict.nn import TensorDictModule

    from canter.modules import ProbabilisticActor

    parameters = TensorDictModule(layers, [key], ["loc", "scale"])
    return ProbabilisticActor(
        parameters, ["loc", "scale"], distribution_class=distribution, return_log_prob=True
    )


def gumbel_choice(logits: Tensor, uniform: Tensor) -> Tensor:
    """An index that is drawn by the softmax of `logits`, from as many uniform numbers (Gumbel, 1954)."""
    return (logits - uniform.clamp(min=_LEAST_DRAW).log().neg().log()).argmax(-1)


def _with_log_prob(distribution: Any, action: Tensor) -> Record:
    """The log-probability is that of the action as it is stored, which is what a loss will find."""
    return {"action": action, "action_log_prob": distribution.log_prob(action)}
