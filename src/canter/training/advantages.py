"""How much better each collected action was than its critic expected."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.collectors.remote import POLICY_VERSION
from canter.core.arrays import to_host
from canter.core.record import Record, next_key, wrap
from canter.objectives.keys import MASK_KEY
from canter.objectives.value import GAE
from canter.objectives.value.functional import generalized_advantage_estimate, vtrace_advantage_estimate
from canter.training.networks.acting import Outputs, evaluating
from canter.training.networks.critics import Critic
from canter.training.rows import Rows

_OUTCOME = (("next", "reward"), ("next", "done"), ("next", "terminated"))
_BYTES_AT_ONCE = 2**26


class Advantages:
    """Called on a collected batch, it returns that with an "advantage" and a "value_target" by `GAE`.

    A batch that older weights collected, as Ray actors do, is corrected by V-trace instead.

    Attributes:
        explained_variance: the share of the last batch's value targets that the critic foresaw.
    """

    def __init__(self, critic: Critic, gamma: float, lmbda: float) -> None:
        self._actor = vars(critic)["_actor"]
        self._values = Outputs(self._actor, critic, critic._further)
        self._gae = GAE(gamma=gamma, lmbda=lmbda, value_network=None)
        self._critic, self._factors = critic, (gamma, lmbda)
        self.explained_variance: Any = 0.0

    def __call__(self, batch: Record) -> Record:
        if isinstance(done := batch["next", "done"], torch.Tensor):
            batch, self.explained_variance = _on_device(batch, self._actor, self._critic, *self._factors)
            return batch
        value = self._values(batch).reshape(done.shape)
        # A step's next value is the following step's own, except where the episode or the batch ends.
        next_value, ends = np.roll(value, -1, -2), done[..., 0].copy()
        ends[..., -1] = True
        ends |= "view" in batch  # A team's next view still has the agents that were cut short.
        next_value[ends] = self._values(batch, following=ends)
        if POLICY_VERSION in batch:
            batch = batch | self._corrected(batch, value, next_value)
        else:
            steps: Record = {key: batch[key] for key in _OUTCOME}
            steps["state_value"], steps["next", "state_value"] = value, next_value
            estimates = self._gae(wrap(steps, done.shape[:-1]))
            batch = batch | {key: estimates[key].numpy() for key in self._gae.out_keys}
        advantage, target = (batch[key][batch.get(MASK_KEY, ...)] for key in self._gae.out_keys)
        if target.size:
            self.explained_variance = 1 - float(advantage.var()) / (float(target.var()) + 1e-12)
        return batch

    def _corrected(self, batch: Record, value: np.ndarray, next_value: np.ndarray) -> Record:
        """V-trace with c = λρ (Espeholt et al., 2018, remark 2). The update goes on as if these weights had acted."""
        log_pi, log_mu = self._log_probs(batch)[..., None], batch["action_log_prob"][..., None]
        trace: Any = self._gae.lmbda * np.exp(np.minimum(log_pi - log_mu, 0))
        reward, done, terminated = (batch[key] for key in _OUTCOME)
        target = vtrace_advantage_estimate(
            self._gae.gamma, log_pi, log_mu, value, next_value, reward, done, terminated, c_thresh=trace
        )[1]
        return {"advantage": target - value, "value_target": target, "action_log_prob": log_pi[..., 0]}

    @torch.no_grad()
    def _log_probs(self, batch: Record) -> np.ndarray:
        actor = self._actor
        head, device = actor.head._module(actor._key, "action_mask" in batch), next(actor.parameters()).device
        rows = Rows(
            batch, {key: key for key in (*actor._input_keys, "action", "action_mask") if key in batch}
        )
        parts = []
        with evaluating(actor):
            for chunk in rows.chunks(np.arange(rows.count)):
                steps = wrap(chunk, [len(chunk["action"])], device)
                steps[actor._key] = actor._encode(steps)[
                    0
                ]  # A memory starts each step from its stored state.
                parts.append(to_host(head.get_dist(steps).log_prob(steps["action"])))
        return np.concatenate(parts).reshape(batch["action_log_prob"].shape)


@torch.no_grad()
def _on_device(batch: Record, actor: Any, critic: Any, gamma: float, lmbda: float) -> tuple[Record, Tensor]:
    """The batch with its advantages, and the explained variance."""
    done = batch["next", "done"]

    def values(source: Callable[[str], Any]) -> Tensor:
        inputs = [batch[source(key)].flatten(0, 1) for key in actor._input_keys]
        rows = max(_BYTES_AT_ONCE * len(inputs[0]) // sum(4 * each.numel() for each in inputs), 1)
        chunks = (
            dict(zip(actor._input_keys, own, strict=True))
            for own in zip(*(x.split(rows) for x in inputs), strict=True)
        )
        return torch.cat([critic(actor._encode(chunk)[0]) for chunk in chunks]).view(done.shape)

    with evaluating(actor):
        value, next_value = values(str), values(next_key)
    outcome = batch["next", "reward"], done, batch["next", "terminated"]
    advantage, target = generalized_advantage_estimate(gamma, lmbda, value, next_value, *outcome)
    explained = 1 - advantage.var(correction=0) / (target.var(correction=0) + 1e-12)
    return batch | {"advantage": advantage, "value_target": target}, explained
