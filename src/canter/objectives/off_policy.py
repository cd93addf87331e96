"""What the losses that learn from replayed transitions share: targets, priorities and weights."""

from typing import Any, ClassVar, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter.core.errors import UsageError, checks_arguments
from canter.core.record import Key, next_key
from canter.objectives.base import LossModule, Rows, ValueEstimators
from canter.objectives.ensemble import ensemble_of
from canter.objectives.keys import TRANSITION_KEYS
from canter.objectives.shapes import ShapeError, rows_of
from canter.objectives.stages import checked
from canter.objectives.statistics import checked_distance, distance
from canter.objectives.step import Step, read, steps_of


class Transitions(NamedTuple):
    batch: TensorDictBase
    now: Step
    following: Step
    rows: Rows


class OffPolicyLoss(LossModule):
    """Each row's terms are multiplied by the batch's "priority_weight", if it has one.

    The unweighted error is written to the batch as "td_error". Below, y is the value estimator's target:
    r + γⁿ times the next value by default, where n is the batch's "steps_to_next_obs", or 1.
    """

    default_keys: ClassVar[dict[str, Key]] = {
        "action": "action",
        "priority": "td_error",
        "priority_weight": "priority_weight",
        "steps_to_next_obs": "steps_to_next_obs",
        **TRANSITION_KEYS,
    }
    default_value_estimator = ValueEstimators.TD0
    _value_estimators: ClassVar[tuple[ValueEstimators, ...]] = (
        ValueEstimators.TD0,
        ValueEstimators.TD1,
        ValueEstimators.TDLambda,
    )

    @checks_arguments
    def __init__(
        self,
        loss_function: str,
        *,
        reduction: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        super().__init__(reduction)
        if use_prioritized_weights not in ("auto", True, False):
            raise UsageError(
                f'use_prioritized_weights is "auto", True or False, not {use_prioritized_weights!r}.'
            )
        self.loss_function = checked_distance(loss_function)
        self.use_prioritized_weights = use_prioritized_weights
        self.make_value_estimator()

    def _unpack(self, batch: TensorDictBase) -> Transitions:
        keys, weight = self.tensor_keys, None
        if self.use_prioritized_weights == "auto":
            weight = batch.get(keys.priority_weight, None)
        elif self.use_prioritized_weights:
            weight = read(batch, keys.priority_weight)
        shape = rows_of(read(batch, next_key(keys.reward)), batch.ndim, "The reward")
        return Transitions(batch, *steps_of(batch), Rows(batch, shape, self.reduction, weight))

    def _returns(self, seen: Transitions, next_value: Tensor) -> Tensor:
        """The target y of each row."""
        reward = read(seen.batch, next_key(self.tensor_keys.reward))
        target = self.value_estimator.value_estimate(seen.batch, next_value=next_value.reshape(reward.shape))
        return target.reshape(seen.rows.shape)

    def _distance(self, error: Tensor) -> Tensor:
        return distance(self.loss_function, error)

    def _prioritize(self, seen: Transitions, priority: Tensor) -> None:
        seen.batch.set(self.tensor_keys.priority, priority)


class ActorCriticLoss(OffPolicyLoss):
    """An actor and an ensemble of critics. The actor's term trains only the actor.

    A list of critics is trained in place. One critic is a template: train `loss.qvalue_network.parameters()`.
    `separate_losses` keeps the critics' term off the weights that they share with the actor.
    """

    default_keys: ClassVar[dict[str, Key]] = {
        **OffPolicyLoss.default_keys,
        "state_action_value": "state_action_value",
    }
    _default_ensemble_size: ClassVar[int] = 2

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Any,
        *,
        num_qvalue_nets: int | None = None,
        loss_function: str = "smooth_l1",
        separate_losses: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(loss_function, **options)
        self.actor_network = checked(actor_network, "actor_network")
        size = self._default_ensemble_size
        self.qvalue_network = ensemble_of(qvalue_network, num_qvalue_nets, size, actor_network)
        self.num_qvalue_nets = self.qvalue_network.size
        self.separate_losses = separate_losses

    def _q(self, seen: Transitions) -> Tensor:
        """Q(s, a) of the batch's actions, [members, *rows], for the terms that train the critics."""
        key = self.tensor_keys.state_action_value
        return _per_member(self.qvalue_network.values(seen.now, key, frozen=self._held()), seen.rows.shape)

    def _q_of(
        self, critics: Any, step: Step, action: Tensor, rows: Any, frozen: Any = False, members: Any = None
    ) -> Tensor:
        """Q(s, `action`), [members, *rows]."""
        keys = self.tensor_keys
        given = action_for(critics, keys.action, action)
        return _per_member(critics.values(step, keys.state_action_value, given, frozen, members), rows)

    def _held(self) -> nn.Module | bool:
        """The weights that the critics' terms must leave alone."""
        return self.actor_network if self.separate_losses else False


def action_for(critic: Any, key: Key, action: Tensor) -> dict[Key, Tensor]:
    if key not in critic.in_keys:
        raise UsageError(
            f"The critic reads {list(critic.in_keys)}, and so would ignore the action {key!r}. "
            "Add that to its in_keys, or name the action's key with set_keys."
        )
    return {key: action}


def action_index(action: Tensor, values: Tensor, rows: Any, encoding: str | None) -> Tensor:
    """Discrete actions, one-hot or not, as indices [*rows, 1] into `values` [..., *rows, choices]."""
    choices = values.shape[-1]
    if encoding != "one_hot" and action.shape in (rows, (*rows, 1)):
        return action.long().reshape((*rows, 1))
    if encoding != "categorical" and action.shape == (*rows, choices):
        return (action.byte() if action.dtype is torch.bool else action).max(-1, keepdim=True).indices
    raise ShapeError(
        f"Actions of shape {list(action.shape)} are not {encoding or 'discrete'} actions for values of shape "
        f"{list(values.shape)}. Check action_space: indices have shape {list(rows)}, one-hot actions "
        f"{[*rows, choices]}."
    )


def _per_member(values: Tensor, rows: Any) -> Tensor:
    if values.shape[1:] not in (rows, (*rows, 1)):
        raise ShapeError(
            f"A critic's value has shape {list(values.shape[1:])}, but the reward calls for {[*rows, 1]}."
        )
    return values.reshape((values.shape[0], *rows))
