"""Actions of several parts: a head for each choice, and a Gaussian for any numbers."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from canter.core.record import Record
from canter.modules import IndependentNormal
from canter.modules.categorical import IndexCategorical
from canter.training.networks.heads import CategoricalHead, GaussianHead, Head, _WithDeviation, gumbel_choice


def policy_head(settings: Any, interface: Any) -> Head:
    """The head of a policy gradient for these actions: categorical, Gaussian, or one of those for each part."""
    if (actions := interface.actions).in_parts:
        return PartsHead(actions.counts, actions.numbers, settings.initial_log_std)
    return CategoricalHead() if actions.discrete else GaussianHead(settings.initial_log_std)


class Parts(Distribution):
    """Independent choices among `counts` options, and then Gaussian numbers. A value is one float vector of all.

    Args:
        output: the logits of each choice, and then the means.
        mask: a flag for each logit.
    """

    arg_constraints = {}  # noqa: RUF012
    _validate_args = False

    def __init__(
        self,
        output: Tensor,
        scale: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        counts: Sequence[int],
    ) -> None:
        # Neighbours with equally many options are one tensor, so twenty of them cost no more calls than one.
        self._shapes = [(len(list(alike)), count) for count, alike in itertools.groupby(counts)]
        masks = [None] * len(self._shapes) if mask is None else self._by_choice(mask)
        self._choices = [
            IndexCategorical(logits, mask=own)
            for logits, own in zip(self._by_choice(output), masks, strict=True)
        ]
        self._normals = [] if scale is None else [IndependentNormal(output[..., sum(counts) :], scale)]
        self._dtype = torch.promote_types(output.dtype, torch.float32)  # Half precision would round indices.

    @property
    def mode(self) -> Tensor:
        return self._joined([part.mode for part in (*self._choices, *self._normals)])

    deterministic_sample = mode

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._joined([part.sample(tuple(sample_shape)) for part in (*self._choices, *self._normals)])

    def drawn_from(self, noise: Record) -> Tensor:
        uniforms = zip(self._choices, self._by_choice(noise["random"]), strict=True)
        indices = [gumbel_choice(choice.logits, uniform) for choice, uniform in uniforms]
        return self._joined(
            indices + [each.loc + each.scale * noise["standard_normal"] for each in self._normals]
        )

    def log_prob(self, value: Tensor) -> Tensor:
        ends = [0, *itertools.accumulate(choices for choices, _ in self._shapes)]
        columns = zip(self._choices, itertools.pairwise(ends), strict=True)
        terms = [choice.log_prob(value[..., start:end]).sum(-1) for choice, (start, end) in columns]
        terms += [normal.log_prob(value[..., ends[-1] :]) for normal in self._normals]
        return sum(terms[1:], terms[0])

    def entropy(self) -> Tensor:
        terms = [each.entropy().sum(-1) for each in self._choices] + [
            each.entropy() for each in self._normals
        ]
        return sum(terms[1:], terms[0])

    def _by_choice(self, options: Tensor) -> list[Any]:
        ends = itertools.accumulate((choices * count for choices, count in self._shapes), initial=0)
        return [
            options[..., start:end].unflatten(-1, shape)
            for (start, end), shape in zip(itertools.pairwise(ends), self._shapes, strict=True)
        ]

    def _joined(self, parts: list[Tensor]) -> Tensor:
        return torch.cat([part.to(self._dtype) for part in parts], -1)


class PartsHead(GaussianHead):
    """Gives the output of `Parts`, with a `GaussianHead`'s deviation for its numbers."""

    def __init__(self, counts: Sequence[int], numbers: int, initial_log_std: float) -> None:
        super().__init__(initial_log_std)
        self._counts, self._numbers = tuple(counts), numbers

    def _fit_to(self, actor: nn.Module, actions: int) -> int:
        if self._numbers:
            super()._fit_to(actor, self._numbers)
        return actions

    def _noise(self) -> dict[str, int]:
        return {"random": sum(self._counts)} | ({"standard_normal": self._numbers} if self._numbers else {})

    def _mode(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return self._parts(output, mask).mode

    def _draw(self, output: Tensor, step: Record) -> Record:
        action = (parts := self._parts(output, step.get("action_mask"))).drawn_from(step)
        return {"action": action, "action_log_prob": parts.log_prob(action)}

    def _module(self, key: str, masked: bool) -> Any:
        from tensordict.nn import TensorDictModule

        from canter.modules import ProbabilisticActor

        keys = ["output", "scale"] if self._numbers else ["output"]
        layers = nn.Sequential(*self, *[_WithDeviation(vars(self)["_log_std"])] if self._numbers else ())
        return ProbabilisticActor(
            TensorDictModule(layers, [key], keys),
            {name: name for name in keys} | ({"mask": "action_mask"} if masked else {}),
            distribution_class=Parts,
            distribution_kwargs={"counts": self._counts},
            return_log_prob=True,
        )

    def _parts(self, output: Tensor, mask: Tensor | None, deviation: float | None = None) -> Parts:
        scale = vars(self)["_log_std"].exp().expand(*output.shape[:-1], -1) if self._numbers else None
        if scale is not None and deviation:
            scale = torch.full_like(scale, deviation)
        return Parts(output, scale, mask, counts=self._counts)
