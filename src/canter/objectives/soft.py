"""What the maximum-entropy losses share: the temperature α, and drawing actions."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.core.record import Key
from canter.objectives.base import Rows
from canter.objectives.off_policy import ActorCriticLoss
from canter.objectives.spaces import action_leaf
from canter.objectives.statistics import log_prob
from canter.objectives.step import Step


class SoftLoss(ActorCriticLoss):
    """Learns `log_alpha` by "loss_alpha", −log α (target entropy − entropy) (Haarnoja et al., 2018).

    α stays between `min_alpha` and `max_alpha`, or at `alpha_init` if `fixed_alpha`.
    """

    log_alpha: Tensor

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Any,
        *,
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        **options: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, **options)
        if not alpha_init > 0 or not (min_alpha or 0) <= (math.inf if max_alpha is None else max_alpha) > 0:
            raise UsageError(
                f"alpha_init ({alpha_init}) and max_alpha ({max_alpha}) must be above 0, "
                f"and min_alpha ({min_alpha}) at most max_alpha."
            )
        if isinstance(target_entropy, str) and target_entropy != "auto":
            raise UsageError(f'target_entropy must be a number or "auto", not {target_entropy!r}.')
        log_alpha = torch.tensor(math.log(alpha_init), device=self._device())
        if fixed_alpha:
            self.register_buffer("log_alpha", log_alpha)
        else:
            self.log_alpha = nn.Parameter(log_alpha)
        self.fixed_alpha = fixed_alpha
        self.min_log_alpha = math.log(min_alpha) if min_alpha else None
        self.max_log_alpha = math.log(max_alpha) if max_alpha else None
        self._given_entropy = None if isinstance(target_entropy, str) else float(target_entropy)

    @property
    def alpha(self) -> Tensor:
        log_alpha = self.log_alpha.detach()
        if not self.fixed_alpha and (self.min_log_alpha is not None or self.max_log_alpha is not None):
            # In place, or the parameter would drift far past a bound and take as long to come back.
            log_alpha.clamp_(self.min_log_alpha, self.max_log_alpha)
        return log_alpha.exp()

    def _alpha_terms(self, rows: Rows, alpha: Tensor, log_pi: Tensor, goal: Any) -> dict[str, Tensor]:
        log_pi = log_pi.detach()
        loss = -self.log_alpha * rows.reduce(log_pi + goal, weighted=False)
        return {"loss_alpha": loss, "alpha": alpha, "entropy": -rows.mean(log_pi)}


class ContinuousSoftLoss(SoftLoss):
    """The automatic target entropy is minus the number of elements in one row's action."""

    _entropy_of_element = -1.0
    # Nothing is written under these two. They are accepted so that renaming the actor's entries is no error.
    default_keys: ClassVar[dict[str, Key]] = {
        **ActorCriticLoss.default_keys,
        "log_prob": "action_log_prob",
        "value": "state_value",
    }

    def __init__(
        self, actor_network: nn.Module, qvalue_network: Any, *, action_spec: Any = None, **options: Any
    ) -> None:
        super().__init__(actor_network, qvalue_network, **options)
        self._action_spec = getattr(actor_network, "spec", None) if action_spec is None else action_spec
        self._action_size: int | None = None

    @property
    def target_entropy(self) -> Tensor:
        """Until the first batch shows one row's action, this goes by the action spec."""
        if self._given_entropy is not None:
            return torch.tensor(self._given_entropy)
        if self._action_size is not None:
            return torch.tensor(self._entropy_of_element * self._action_size)
        spec, batch_dims = action_leaf(self._action_spec, self.tensor_keys.action)
        if spec is None:
            raise UsageError("The target entropy is not known yet. Pass action_spec, or call the loss once.")
        return torch.tensor(self._entropy_of_element * math.prod(spec.shape[batch_dims:]))

    def _entropy_goal(self, action: Tensor, rows: Rows) -> float:
        # A spec cannot tell a batch of 8 envs' actions of 3 elements from one action of 8 × 3.
        size = math.prod(action.shape[len(rows.shape) :])
        if not torch.compiler.is_compiling() and size != self._action_size:
            self._action_size = size
        return self._entropy_of_element * size if self._given_entropy is None else self._given_entropy


def draw(actor: nn.Module, step: Step, rows: Any, times: tuple[int, ...] = ()) -> tuple[Tensor, Tensor]:
    """Actions [*times, *rows, ...] through which gradients pass, and their log-probabilities."""
    return draw_from(step.distribution(actor), rows, times)


def draw_from(policy: Any, rows: Any, times: tuple[int, ...] = ()) -> tuple[Tensor, Tensor]:
    if not policy.has_rsample:
        raise UsageError(
            f"This loss differentiates through actions, which {type(policy).__name__} does not allow. "
            "For discrete actions use DiscreteSACLoss or DiscreteCQLLoss."
        )
    action = policy.rsample(times)
    return action, log_prob(policy, action, (*times, *rows))
