"""Squashing a deterministic policy's output into the action's bounds."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter.core.errors import UsageError
from canter.core.record import Key, as_keys
from canter.core.specs import Composite
from canter.modules.entries import Spec, read, spec_at, without_repeats
from canter.modules.gaussian import inside_unit


class TanhModule(TensorDictModuleBase):
    """Squashes entries into bounds: y = low + (high − low) · (tanh x + 1) / 2.

    Args:
        in_keys: the entries to squash.
        out_keys: by default the same.
        spec: a `Bounded` spec that gives the bounds.
        low: without `spec`, the lower bound; by default −1.
        high: without `spec`, the upper bound; by default 1.
        clamp: keep y just inside the bounds.
    """

    def __init__(
        self,
        in_keys: Any,
        out_keys: Any = None,
        *,
        spec: Spec | None = None,
        low: Tensor | float | None = None,
        high: Tensor | float | None = None,
        clamp: bool = False,
    ) -> None:
        super().__init__()
        self.in_keys = as_keys(in_keys)
        self.out_keys = self.in_keys if out_keys is None else as_keys(out_keys)
        if len(self.in_keys) != len(self.out_keys):
            raise UsageError(f"TanhModule needs one out key for each of {self.in_keys}, not {self.out_keys}.")
        self.spec = None if spec is None else Composite({key: spec_at(spec, key) for key in self.out_keys})
        self.clamp = clamp
        self._stretches = torch.nn.ModuleList(
            _Stretch(*self._bounds(key, low, high)) for key in self.out_keys
        )

    def _bounds(self, key: Key, low: Any, high: Any) -> tuple[Any, Any]:
        if self.spec is None:
            return -1.0 if low is None else low, 1.0 if high is None else high
        spec = self.spec[key]
        if not hasattr(spec, "low"):
            raise UsageError(f"TanhModule needs a Bounded spec for {key!r}, not {spec}.")
        for given, bound in (low, spec.low), (high, spec.high):
            if given is not None and (bound != torch.as_tensor(given).to(bound)).any():
                raise UsageError(f"The bound {given} differs from that of {spec}. Give only one of them.")
        return spec.low, spec.high

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for in_key, out_key, stretch in zip(self.in_keys, self.out_keys, self._stretches, strict=True):
            y = read(tensordict, in_key, self).tanh()
            tensordict.set(out_key, stretch(inside_unit(y) if self.clamp else y))
        return tensordict


class _Stretch(torch.nn.Module):
    """Maps [−1, 1] onto [low, high]."""

    low: Tensor
    high: Tensor

    def __init__(self, low: Tensor | float, high: Tensor | float) -> None:
        super().__init__()
        check_bounds(low, high, "TanhModule")
        for name, bound in ("low", low), ("high", high):
            self.register_buffer(name, without_repeats(torch.as_tensor(bound)), persistent=False)
        self.is_identity = bool((self.low == -1).all() and (self.high == 1).all())

    def forward(self, y: Tensor) -> Tensor:
        # lerp is exact at both ends, so rounding never leaves the bounds.
        return y if self.is_identity else torch.lerp(self.low.to(y), self.high.to(y), y * 0.5 + 0.5)


def check_bounds(low: Tensor | float, high: Tensor | float, user: str) -> None:
    width = torch.as_tensor(high) - torch.as_tensor(low)
    if not width.is_meta and not (width.isfinite() & (width > 0)).all():
        raise UsageError(
            f"{user} needs finite bounds with low < high, not {low} and {high}. "
            "An unbounded action needs no squashing: use IndependentNormal or the network's own output."
        )
