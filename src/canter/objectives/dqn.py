"""Q-learning for discrete actions, plain and conservative."""

from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.core.record import Key
from canter.modules import QValueActor, QValueModule
from canter.modules.hooks import has_hooks
from canter.objectives.off_policy import OffPolicyLoss, Transitions, action_index
from canter.objectives.shapes import ShapeError
from canter.objectives.spaces import encoding_of
from canter.objectives.stages import stages
from canter.objectives.step import Step, read


class DQNLoss(OffPolicyLoss):
    """Deep Q-learning (Mnih et al., 2015): "loss" is the distance of Q(s, a) from r + γ max Q̄(s', ·).

    Actions that the network masks, as a `QValueActor` with an `action_mask_key` does, are never the next
    action. Each row counts by its "priority_weight", if the batch has one, and its error is written there as
    "td_error".

    Args:
        value_network: a `QValueActor`, or a plain module from "observation" to all action values.
        loss_function: the distance: "l1", "l2" or "smooth_l1".
        delay_value: keep a target Q̄ for an updater to move. Otherwise Q̄ is Q.
        double_dqn: pick the next action by Q and value it by Q̄ (van Hasselt et al., 2016).
        action_space: "categorical", "one_hot" or a spec; by default the network's.
        **options: `reduction` and `use_prioritized_weights`.
    """

    default_keys: ClassVar[dict[str, Key]] = {
        **OffPolicyLoss.default_keys,
        "action_value": "action_value",
        "value": "chosen_action_value",
    }

    def __init__(
        self,
        value_network: nn.Module,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        double_dqn: bool = False,
        action_space: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(loss_function, **options)
        if double_dqn and not delay_value:
            raise UsageError("double_dqn needs a target network. Set delay_value=True.")
        self.action_space = encoding_of(action_space or getattr(value_network, "action_space", None))
        if not hasattr(value_network, "in_keys"):
            value_network = QValueActor(value_network, action_space=self.action_space or "categorical")
        self.value_network = value_network
        self.double_dqn = double_dqn
        self.make_targets(value_network=delay_value)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen = self._unpack(batch)
        _, chosen, target = self._q_and_target(seen)
        return TensorDict({"loss": seen.rows.reduce(self._distance(chosen - target))})

    def _q_and_target(self, seen: Transitions) -> tuple[Tensor, Tensor, Tensor]:
        """Q(s, ·), Q(s, a) and y."""
        rows = seen.rows.shape
        values = self._values(self.value_network, seen.now, rows)
        action = action_index(read(seen.batch, self.tensor_keys.action), values, rows, self.action_space)
        chosen = values.gather(-1, action).squeeze(-1)
        with torch.no_grad():
            next_values = self._values(self._target("value_network"), seen.following, rows)
            if self.double_dqn:
                best = self._values(self.value_network, seen.following, rows).max(-1, keepdim=True).indices
                target = self._returns(seen, next_values.gather(-1, best))
            else:
                target = self._returns(seen, next_values.amax(-1))
            self._prioritize(seen, (chosen - target).square().unsqueeze(-1))
        return values, chosen, target

    def _values(self, network: nn.Module, step: Step, rows: Any) -> Tensor:
        key, chain = self.tensor_keys.action_value, stages(network)
        last = chain[-1]
        if type(last) is QValueModule and last.in_keys == [key] and not has_hooks(last):
            chain.pop()  # Without a mask, it only adds the greedy action.
        values = step.output(chain, key)
        if values.shape[:-1] != rows:
            raise ShapeError(
                f"Action values of shape {list(values.shape)} need a reward of shape "
                f"{[*values.shape[:-1], 1]}, not {[*rows, 1]}."
            )
        return values


class DiscreteCQLLoss(DQNLoss):
    """Conservative Q-learning (Kumar et al., 2020) for discrete actions, with the arguments of `DQNLoss`.

    "loss_qvalue" is half of DQN's loss, and "loss_cql" is log Σ exp Q(s, ·) − Q(s, a), over legal actions.
    """

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen = self._unpack(batch)
        rows, (values, chosen, target) = seen.rows, self._q_and_target(seen)
        terms = {
            "loss_qvalue": 0.5 * rows.reduce(self._distance(chosen - target)),
            "loss_cql": rows.reduce(values.logsumexp(-1) - chosen),
            "pred_value": rows.mean(chosen.detach()),
            "target_value": rows.mean(target),
        }
        return TensorDict(terms)
