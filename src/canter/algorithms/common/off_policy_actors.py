"""The networks that act in the off-policy algorithms."""

from typing import Any

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from canter.algorithms.common.actors import ActorNetwork, best_legal
from canter.algorithms.common.interface import Interface
from canter.core.record import Record
from canter.fused.squashing import LOG_STD_RANGE
from canter.modules import Actor, ProbabilisticActor, QValueActor, TanhNormal


class QActor(ActorNetwork):
    """The head gives each action's value; when dueling, each one's advantage and then the state's value."""

    def __init__(self, interface: Interface, settings: Any, network: Any) -> None:
        super().__init__(interface, settings, network, interface.actions.size + settings.dueling)
        self.actions, self.dueling = interface.actions.size, settings.dueling
        self.epsilon = settings.final_epsilon

    def choose(self, output: Tensor, mask: Tensor | None, explore: bool) -> Record:
        scores = output[..., : self.actions]
        if explore:
            at_random = torch.rand_like(scores[..., :1]) < self.epsilon
            scores = torch.where(at_random, torch.rand_like(scores), scores)
        return {"action": best_legal(scores, mask)}

    def head_module(self) -> QValueActor:
        return QValueActor(
            nn.Sequential(self.head, _Dueling()) if self.dueling else self.head,
            in_keys=[self.head_key],
            action_space="categorical",
            action_mask_key="action_mask" if self.masked else None,
        )


class TanhActor(ActorNetwork):
    """The action is the tanh of the head's output."""

    def __init__(self, interface: Interface, settings: Any, network: Any) -> None:
        super().__init__(interface, settings, network, interface.actions.size)
        self.noise = settings.exploration_noise

    def choose(self, output: Tensor, mask: Tensor | None, explore: bool) -> Record:
        action = output.tanh()
        return {
            "action": (action + self.noise * torch.randn_like(action)).clamp(-1, 1) if explore else action
        }

    def head_module(self) -> Actor:
        return Actor(nn.Sequential(self.head, nn.Tanh()), [self.head_key])


class TanhNormalActor(ActorNetwork):
    """The head gives the means and then the log deviations of a Gaussian, whose draws pass through tanh."""

    def __init__(self, interface: Interface, settings: Any, network: Any) -> None:
        super().__init__(interface, settings, network, 2 * interface.actions.size)

    def choose(self, output: Tensor, mask: Tensor | None, explore: bool) -> Record:
        loc, scale = _loc_and_scale(output)
        return {"action": (loc + scale * torch.randn_like(loc) if explore else loc).tanh()}

    def head_module(self) -> ProbabilisticActor:
        parameters = TensorDictModule(
            nn.Sequential(self.head, _LocAndScale()), [self.head_key], ["loc", "scale"]
        )
        return ProbabilisticActor(parameters, ["loc", "scale"], distribution_class=TanhNormal)


class _Dueling(nn.Module):
    """Q = V + A − mean A (Wang et al., 2016)."""

    def forward(self, output: Tensor) -> Tensor:
        advantage, value = output[..., :-1], output[..., -1:]
        return advantage + (value - advantage.mean(-1, keepdim=True))


class _LocAndScale(nn.Module):
    def forward(self, output: Tensor) -> tuple[Tensor, Tensor]:
        return _loc_and_scale(output)


def _loc_and_scale(output: Tensor) -> tuple[Tensor, Tensor]:
    size = output.shape[-1] // 2
    return output[..., :size], output[..., size:].clamp(*LOG_STD_RANGE).exp()
