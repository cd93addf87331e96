"""Categorical distributions. They validate no values and read nothing back from a device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, register_kl

from canter.core.errors import UsageError

# exp() of this is 0 in every dtype. Unlike −inf, it gives 0 · log 0 a value and a gradient of 0.
_LOG_ZERO = -1000.0


class IndexCategorical(Distribution):
    """One of n choices, as an int64 index, from `logits` or `probs` of shape [..., n].

    Choices where `mask` is false have probability 0. A row with no legal choice, as at the end of
    a game, is left unmasked, so that it puts no NaN into a loss.
    """

    arg_constraints = {"logits": constraints.real_vector}  # noqa: RUF012
    _validate_args = False

    def __init__(
        self, logits: Tensor | None = None, probs: Tensor | None = None, *, mask: Tensor | None = None
    ) -> None:
        if logits is None and probs is not None:
            logits = probs.clamp(min=torch.finfo(probs.dtype).tiny).log()
        elif logits is None or probs is not None:
            raise UsageError(
                f"{type(self).__name__} takes either logits or probs. "
                "In an actor, check that the network writes the key that in_keys names."
            )
        if mask is not None:
            logits = torch.where(legal_or_all(mask, logits.shape), logits, -math.inf)
        self.logits = logits.log_softmax(-1)
        self.mask = mask

    @property
    def batch_shape(self) -> torch.Size:
        return self.logits.shape[:-1]

    @property
    def event_shape(self) -> torch.Size:
        return torch.Size()

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.logits.shape[-1] - 1)

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()

    @property
    def mode(self) -> Tensor:
        return self._encode(self.logits.argmax(-1))

    deterministic_sample = mode

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        rows = self.logits.detach().exp().reshape(-1, self.logits.shape[-1])
        index = torch.multinomial(rows, math.prod(sample_shape), replacement=True)
        return self._encode(index.T.reshape((*sample_shape, *self.batch_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        logits, index = self.logits, value.long().unsqueeze(-1)
        if value.shape != logits.shape[:-1]:
            rows = logits.shape[:-1]
            # Both may hold when there are as many samples as rows.
            has_extra_dim, are_samples = value.shape[:-1] == rows, value.shape[1:] == rows
            if has_extra_dim and not are_samples and rows[-1] != 1:
                raise UsageError(
                    f"Indices of shape {tuple(value.shape)} do not fit logits of shape "
                    f"{tuple(logits.shape)}. Drop their last dimension or, if they are one-hot, "
                    "use OneHotCategorical."
                )
            index, logits = torch.broadcast_tensors(index, logits)
            index = index[..., :1]
        return logits.gather(-1, index).squeeze(-1)

    def entropy(self) -> Tensor:
        logits = self.logits.clamp(min=_LOG_ZERO)
        return -(logits.exp() * logits).sum(-1)

    def _encode(self, index: Tensor) -> Tensor:
        return index


class MaskedCategorical(IndexCategorical):
    """A distribution of int64 indices, among the choices that `mask` allows.

    The others have log-probability −inf, and add nothing to the entropy or to its gradient.

    Args:
        logits: `[..., n]`, which need not be normalised. Give these or `probs`.
        probs: `[..., n]`, which need not sum to 1.
        mask: boolean `[..., n]`. A row that allows nothing is left unmasked.
    """

    def __init__(
        self, logits: Tensor | None = None, probs: Tensor | None = None, *, mask: Tensor | None = None
    ) -> None:
        if mask is None:
            raise UsageError(
                "MaskedCategorical got no mask. In an actor, name the entry that holds it: "
                'in_keys={"logits": "logits", "mask": "action_mask"}.'
            )
        super().__init__(logits, probs, mask=mask)


class OneHotCategorical(IndexCategorical):
    """A distribution of one of n choices, as an int64 one-hot vector `[..., n]`.

    Args:
        logits: `[..., n]`, which need not be normalised. Give these or `probs`.
        probs: `[..., n]`, which need not sum to 1.
        mask: as in `MaskedCategorical`.
    """

    def __init__(  # Its own, so that an error in the arguments names this class.
        self, logits: Tensor | None = None, probs: Tensor | None = None, *, mask: Tensor | None = None
    ) -> None:
        super().__init__(logits, probs, mask=mask)

    @property
    def event_shape(self) -> torch.Size:
        return self.logits.shape[-1:]

    @property
    def support(self) -> constraints.Constraint:
        return constraints.one_hot

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A sample with the gradient of the probabilities (straight through, Bengio et al. 2013)."""
        probs = self.probs
        return self.sample(sample_shape) + (probs - probs.detach())

    def log_prob(self, value: Tensor) -> Tensor:
        if value.shape[-1:] != self.logits.shape[-1:]:
            raise UsageError(
                f"OneHotCategorical over {self.logits.shape[-1]} choices needs one-hot values, not "
                f"shape {tuple(value.shape)}. For indices, use torch.distributions.Categorical."
            )
        return super().log_prob(value.max(-1).indices)

    def _encode(self, index: Tensor) -> Tensor:
        return one_hot(index, self.logits.shape[-1])


def one_hot(index: Tensor, n: int) -> Tensor:
    """Like torch's, without the range check that waits for the device."""
    return index.new_zeros((*index.shape, n)).scatter_(-1, index.unsqueeze(-1), 1)


def legal_or_all(mask: Tensor, shape: torch.Size) -> Tensor:
    """`mask` for values of `shape`, with each row that allows nothing allowing everything."""
    if mask.dtype is not torch.bool or mask.shape[-1:] != shape[-1:] or mask.ndim > len(shape):
        raise UsageError(
            f"An action mask must be boolean, with one entry for each choice in shape {tuple(shape)}. "
            f"This one is {mask.dtype} of shape {tuple(mask.shape)}."
        )
    return mask == mask.any(-1, keepdim=True)


@register_kl(IndexCategorical, IndexCategorical)
def _categorical_kl(p: IndexCategorical, q: IndexCategorical) -> Tensor:
    probs = p.probs
    return (probs * torch.where(probs > 0, p.logits - q.logits, 0.0)).sum(-1)
