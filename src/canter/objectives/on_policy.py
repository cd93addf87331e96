"""What the policy-gradient losses share: advantages, the critic's term and the entropy bonus."""

from typing import Any, ClassVar, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution

from canter.core.errors import UsageError, checks_arguments
from canter.core.record import Key
from canter.objectives.base import LossModule, Rows, ValueEstimators
from canter.objectives.keys import TRANSITION_KEYS
from canter.objectives.shapes import per_row, rows_of
from canter.objectives.stages import checked, with_trunk
from canter.objectives.statistics import checked_distance, distance, entropy, log_prob
from canter.objectives.step import Step, read


class Evaluation(NamedTuple):
    """A batch as the current networks see it. Each tensor holds one number for each row."""

    rows: Rows
    policy: Distribution
    log_prob: Tensor
    advantage: Tensor
    value: Tensor | None
    value_target: Tensor | None


class OnPolicyLoss(LossModule):
    """The batch's "advantage" and "value_target" are used if it has them, and are otherwise estimated.

    `clip_value` keeps the critic near the batch's "state_value": its term is the larger of the distance and
    of the distance after clipping. `separate_losses` keeps that term off the weights shared with the actor.
    """

    default_keys: ClassVar[dict[str, Key]] = {
        "advantage": "advantage",
        "value_target": "value_target",
        "value": "state_value",
        "action": "action",
        "sample_log_prob": "action_log_prob",
        **TRANSITION_KEYS,
    }
    default_value_estimator = ValueEstimators.GAE
    _value_estimators = tuple(ValueEstimators)

    @checks_arguments
    def __init__(
        self,
        actor_network: nn.Module,
        critic_network: nn.Module | None,
        *,
        loss_critic_type: str = "smooth_l1",
        clip_value: float | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
    ) -> None:
        super().__init__(reduction)
        self.actor_network = checked(actor_network, "actor_network")
        self.critic_network = None
        if critic_network is not None:
            self.critic_network = with_trunk(checked(critic_network, "critic_network"), actor_network)
        if clip_value is True or (clip_value is not None and clip_value < 0):
            raise UsageError(f"clip_value must be a number of 0 or more, not {clip_value}.")
        self.clip_value = None if clip_value is False else clip_value
        self.loss_critic_type = checked_distance(loss_critic_type)
        self.separate_losses = separate_losses
        self.make_value_estimator()

    def _estimator_networks(self, value_type: ValueEstimators) -> dict[str, Any]:
        actor = {"actor_network": self.actor_network} if value_type is ValueEstimators.VTrace else {}
        return {"value_network": self.critic_network, **actor}

    def _evaluate(self, batch: TensorDictBase) -> Evaluation:
        keys, now = self.tensor_keys, Step(batch)
        policy, value = now.distribution(self.actor_network), None
        if self.critic_network is not None:
            frozen = self.actor_network if self.separate_losses else False
            value = now.output(self.critic_network, keys.value, frozen=frozen)
        if value is None or batch.get(keys.advantage, None) is not None:
            advantage = read(batch, keys.advantage)
            target = None if value is None else read(batch, keys.value_target)
        else:
            with torch.no_grad():
                next_value = Step(read(batch, "next"), now).output(self._target("critic_network"), keys.value)
                advantage, target = self.value_estimator._estimate(batch, value.detach(), next_value)

        shape = rows_of(advantage, batch.ndim, "The advantage")
        return Evaluation(
            Rows(batch, shape, self.reduction),
            policy,
            log_prob(policy, self._action(batch, policy).detach(), shape),
            per_row(advantage.detach(), shape, "The advantage"),
            None if value is None else per_row(value, shape, "The critic's value"),
            None if target is None else per_row(target.detach(), shape, "The value target"),
        )

    def _action(self, batch: TensorDictBase, policy: Distribution) -> Any:
        """For a composite distribution, the entries that it names, if the batch has them under those names."""
        key = self.tensor_keys.action
        if isinstance(key, list):
            return batch.select(*key)
        parts = list(getattr(policy, "dists", ()))
        return batch.select(*parts) if parts and all(part in batch for part in parts) else read(batch, key)

    def _critic_terms(
        self, batch: TensorDictBase, seen: Evaluation, name: str, coefficient: float = 1.0
    ) -> dict[str, Tensor]:
        rows, value, target = seen.rows, seen.value, seen.value_target
        if value is None or target is None:
            return {}
        loss = distance(self.loss_critic_type, value - target)
        if self.clip_value is None:
            return {name: coefficient * rows.reduce(loss)}
        old_value = per_row(read(batch, self.tensor_keys.value).detach(), rows.shape, "The stored value")
        change = value - old_value
        clipped = old_value + change.clamp(-self.clip_value, self.clip_value)
        loss = torch.maximum(loss, distance(self.loss_critic_type, clipped - target))
        clip_fraction = rows.mean((change.detach().abs() > self.clip_value).to(loss.dtype))
        return {name: coefficient * rows.reduce(loss), "value_clip_fraction": clip_fraction}


class EntropyRegularizedLoss(OnPolicyLoss):
    """Adds "loss_entropy", −`entropy_coeff` H(π), and scales "loss_critic" by `critic_coeff`."""

    @checks_arguments
    def __init__(
        self,
        actor_network: nn.Module,
        critic_network: nn.Module | None = None,
        *,
        entropy_bonus: bool = True,
        entropy_coeff: float | None = None,
        samples_mc_entropy: int = 1,
        critic_coeff: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, critic_network, **options)
        if samples_mc_entropy < 1:
            raise UsageError(f"samples_mc_entropy must be 1 or more, not {samples_mc_entropy}.")
        self.entropy_bonus = entropy_bonus
        self.entropy_coeff = 0.01 if entropy_coeff is None else entropy_coeff
        self.samples_mc_entropy = samples_mc_entropy
        self.critic_coeff = 1.0 if critic_coeff is None else critic_coeff

    def _entropy_and_critic_terms(self, batch: TensorDictBase, seen: Evaluation) -> dict[str, Tensor]:
        terms = self._critic_terms(batch, seen, "loss_critic", self.critic_coeff)
        if self.entropy_bonus:
            bonus = entropy(seen.policy, seen.rows.shape, self.samples_mc_entropy)
            terms["entropy"] = seen.rows.mean(bonus.detach())
            terms["loss_entropy"] = -self.entropy_coeff * seen.rows.reduce(bonus)
        return terms
