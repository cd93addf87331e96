"""Heads whose exploring noise lasts for several steps, which takes an agent further than a jitter does."""

from typing import Any

import torch
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.core.record import Record
from canter.modules import ValueBins
from canter.training.networks.heads import QValueHead, SquashedHead, dueling_values


class LastingSquashedHead(SquashedHead):
    """A `SquashedHead` that keeps each Gaussian draw for up to `longest` steps: k or more with the chance 1/k.

    Its log deviation starts at −2, and stays between −5 and 1. If `collect` is given `at_random=True`, the action
    is the tanh of a draw alone, whose length is about 1.
    """

    def __init__(self, longest: int) -> None:
        super().__init__()
        self._longest = _checked(longest)

    def _noise(self) -> dict[str, int]:
        return super()._noise() | {"random": 1}

    def _carried(self) -> dict[str, int]:
        return {"noise": self._actions + 1}

    def _draw(self, output: Tensor, step: Record, at_random: Any = None) -> Record:
        noise, carried = _lasting(step["standard_normal"], step["random"], step, self._longest)
        loc, scale = self._loc_and_scale(output)
        drawn = loc + scale * noise
        if at_random is not None:  # Full force on every joint would mostly show a robot on its back.
            drawn = torch.where(at_random > 0, noise * self._actions**-0.5, drawn)
        return {"action": drawn.tanh()} | carried

    @staticmethod
    def _loc_and_scale(output: Tensor) -> tuple[Tensor, Tensor]:
        size = output.shape[-1] // 2
        return output[..., :size], (3 * output[..., size:].tanh() - 2).exp()


class BinnedQHead(QValueHead):
    """Gives logits over `bins` for each action's advantage and then for the state, which are summed as in dueling.

    It explores as a `QValueHead` does, but keeps each choice of whether and how to for up to `longest` steps: k or
    more with the chance 1/k (Dabney et al., 2021). `collect` may be given another `longest`, as well as `epsilon`.
    Its module writes "action_logits".
    """

    def __init__(self, bins: ValueBins, epsilon: float, longest: int = 1) -> None:
        super().__init__(epsilon)
        vars(self).update(bins=bins, _longest=_checked(longest))  # A submodule would be taken for a layer.

    def _fit_to(self, actor: nn.Module, actions: int) -> int:
        actor.bins = self.bins
        return (actions + 1) * vars(self)["bins"].count

    def _mode(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return super()._mode(self._values(output), mask)

    def _noise(self) -> dict[str, int]:
        return {"random": self._actions + 2}

    def _carried(self) -> dict[str, int]:
        return {"noise": self._actions + 2}

    def _draw(self, output: Tensor, step: Record, epsilon: Any = None, longest: Any = None) -> Record:
        longest = vars(self)["_longest"] if longest is None else longest
        noise, carried = _lasting(step["random"][:, 1:], step["random"][:, :1], step, longest)
        return super()._draw(self._values(output), step | {"random": noise}, epsilon) | carried

    def _module(self, key: str, masked: bool) -> Any:
        from tensordict.nn import TensorDictModule

        layers = nn.Sequential(*self, nn.Unflatten(-1, (self._actions + 1, -1)), _Dueling())
        return TensorDictModule(layers, [key], ["action_logits"])

    def _values(self, output: Tensor) -> Tensor:
        return vars(self)["bins"](dueling_values(output.unflatten(-1, (self._actions + 1, -1)), -2))


class _Dueling(nn.Module):
    def forward(self, output: Tensor) -> Tensor:
        return dueling_values(output, -2)


def _lasting(fresh: Tensor, uniform: Tensor, step: Record, longest: Any) -> tuple[Tensor, Record]:
    """The noise of this step, and for the next one that noise with the number of steps that it still has."""
    drawn = torch.cat([fresh, uniform.clamp(min=1 / (longest + 0.5)).reciprocal().floor()], -1)
    kept = (
        drawn if (earlier := step.get("noise")) is None else torch.where(earlier[:, -1:] > 0, earlier, drawn)
    )
    return kept[:, :-1], {("next", "noise"): torch.cat([kept[:, :-1], kept[:, -1:] - 1], -1)}


def _checked(longest: int) -> int:
    if not longest >= 1:
        raise UsageError(f"Noise lasts for 1 step or more, not for {longest!r}.")
    return longest
