"""CrossQ (Bhatt et al., 2024): soft actor-critic with batch norm in place of target networks."""

import contextlib
from collections.abc import Iterator

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from canter.objectives.base import Rows
from canter.objectives.off_policy import Transitions, action_for
from canter.objectives.soft import ContinuousSoftLoss, draw
from canter.objectives.step import Step, read


class CrossQLoss(ContinuousSoftLoss):
    """CrossQ (Bhatt et al., 2024): the terms of `SACLoss`, without target networks.

    The critics see (s, a) and (s', a') as one batch, so that their `BatchRenorm1d` layers normalise both alike. For
    the actor's term they are in evaluation mode. Each call draws a', and then a.

    Args:
        actor_network: a `ProbabilisticActor` whose distribution has `rsample`.
        qvalue_network: critics that write "state_action_value". A list is trained in place. One is a template
            for `num_qvalue_nets` (2): train `loss.qvalue_network.parameters()`, and not its own.
        **options: those of `SACLoss`.
    """

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen, alpha = self._unpack(batch), self.alpha
        loss_qvalue, error = self._qvalue_term(seen, alpha)
        loss_actor, action, log_pi = self._actor_term(seen, alpha)
        terms = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, "log_prob": log_pi, "td_error": error}
        return TensorDict(
            terms | self._alpha_terms(seen.rows, alpha, log_pi, self._entropy_goal(action, seen.rows))
        )

    def qvalue_loss(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' term alone, and each row's "td_error"."""
        loss, error = self._qvalue_term(self._unpack(batch), self.alpha)
        return loss, {"td_error": error}

    def actor_loss(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's term alone, and the "log_prob" of the actions that it drew."""
        seen = self._unpack(batch)
        loss, action, log_pi = self._actor_term(seen, self.alpha)
        self._entropy_goal(action, seen.rows)  # Notes the size of an action, for `alpha_loss`.
        return loss, {"log_prob": log_pi}

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """The term of α alone, from the "log_prob" that `actor_loss` returned."""
        rows = Rows(TensorDict(), log_prob.shape, self.reduction)
        return self._alpha_terms(rows, self.alpha, log_prob, self.target_entropy)["loss_alpha"]

    def _actor_term(self, seen: Transitions, alpha: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows = seen.rows
        action, log_pi = draw(self.actor_network, seen.now, rows.shape)
        with _evaluating(self.qvalue_network):
            q = self._q_of(self.qvalue_network, seen.now, action, rows.shape, frozen=True)
        return rows.reduce(alpha * log_pi - q.min(0).values), action, log_pi.detach()

    def _qvalue_term(self, seen: Transitions, alpha: Tensor) -> tuple[Tensor, Tensor]:
        critics, keys, rows = self.qvalue_network, self.tensor_keys, seen.rows.shape
        with torch.no_grad():
            action, log_pi = draw(self.actor_network, seen.following, rows)
        given = action_for(critics, keys.action, action)
        joint = {
            key: torch.cat(
                [read(seen.batch, key), given[key] if key in given else read(seen.following.data, key)]
            )
            for key in critics.in_keys
        }
        both = Step(TensorDict(joint, (2 * len(seen.batch), *seen.batch.shape[1:])))
        both_rows = (2 * rows[0], *rows[1:])
        q, next_q = self._q_of(critics, both, joint[keys.action], both_rows, self._held()).chunk(2, 1)
        with torch.no_grad():
            target = self._returns(seen, next_q.amin(0) - alpha * log_pi)
        error = q - target
        self._prioritize(seen, priority := error.detach().abs().amax(0))
        return seen.rows.reduce(self._distance(error).sum(0)), priority


@contextlib.contextmanager
def _evaluating(network: nn.Module) -> Iterator[None]:
    training = [module for module in network.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
