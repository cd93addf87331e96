"""What a trained agent's networks say of an observation, beside the action."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from canter.core.record import Record, wrap
from canter.modules import ValueBins
from canter.training.networks.heads import CategoricalHead, QValueHead
from canter.training.networks.parts import PartsHead


class CriticWeights(NamedTuple):
    """Those of a `Critic` start with "critic.", and those of `Critics` with "critics."."""

    tensors: dict[str, Tensor]
    reward_scale: float  # The values are those of rewards that were divided by this.

    @classmethod
    def of(cls, weights: Mapping[str, Tensor], names: Mapping[str, str], reward_scale: float) -> Self:
        """From all of an algorithm's. `names` says which attribute holds each of the two."""
        tensors = {
            own + name.removeprefix(attribute): weight.detach().cpu()
            for own, attribute in names.items()
            for name, weight in weights.items()
            if name.startswith(f"{attribute}.")
        }
        return cls(tensors, reward_scale)


class Estimates:
    """Each method takes `Features`, and gives None if the networks cannot tell. Values are in the env's rewards."""

    def __init__(self, policy: Any, settings: Any, weights: CriticWeights) -> None:
        self._policy, self._settings, self._weights = policy, settings, weights

    def value(self, features: Record) -> Tensor | None:
        if self._critic is not None:
            encoded = self._policy._encoded(features)[0].float()
            return self._critic.to(encoded.device)(encoded)[:, 0] * self._weights.reward_scale
        if not self._policy.interface.discrete:
            return self._least_of_critics(features | {"action": self._policy.act(features)["action"]})
        if (values := self.q_values(features)) is None:
            return None
        chances = probabilities(self._policy, features)
        return values.amax(-1) if chances is None else (chances * values.nan_to_num(neginf=0)).sum(-1)

    def q_values(self, features: Record) -> Tensor | None:
        head = self._policy.actor.head
        if isinstance(head, QValueHead):
            values = head._values(_output(self._policy, features)) * self._weights.reward_scale
        elif not self._policy.interface.discrete or (values := self._least_of_critics(features)) is None:
            return None
        mask = features.get("action_mask")
        return values if mask is None else values.masked_fill(~mask, -torch.inf)

    def _least_of_critics(self, features: Record) -> Any:
        if self._critics is None:
            return None
        seen = self._policy._inputs(features)
        critics = self._critics.to(self._policy.mean.device).ensemble
        values = critics(wrap(seen, next(iter(seen.values())).shape[:1]))
        if not self._policy.interface.discrete:
            bins = values.shape[-1]
            values = self._expected(values) if bins > 1 else values[..., 0]
        return values.amin(0) * self._weights.reward_scale

    def _expected(self, logits: Tensor) -> Tensor:
        return ValueBins(logits.shape[-1], self._settings.value_limit).to(logits.device)(logits)

    @functools.cached_property
    def _critic(self) -> Any:
        from canter.training.networks.critics import Critic

        return self._rebuilt("critic.", lambda _: Critic(self._settings, self._policy.actor))

    @functools.cached_property
    def _critics(self) -> Any:
        from canter.training.networks.critics import Critics

        def build(own: dict[str, Tensor]) -> nn.Module:
            count, bins = len(own.get("ensemble.weights.0", [0])), getattr(self._settings, "bins", 1)
            return Critics(self._settings, self._policy.actor, count, bins=bins)

        return self._rebuilt("critics.", build)

    def _rebuilt(self, prefix: str, build: Any) -> nn.Module | None:
        """None also for one that a user's algorithm has given other layers."""
        own = {
            name.removeprefix(prefix): w
            for name, w in self._weights.tensors.items()
            if name.startswith(prefix)
        }
        if not own:
            return None
        with torch.random.fork_rng([]):
            module = build(own)
        shared = set(map(id, self._policy.state_dict(keep_vars=True).values()))
        wanted = {
            name: w.shape for name, w in module.state_dict(keep_vars=True).items() if id(w) not in shared
        }
        if wanted != {name: weight.shape for name, weight in own.items()}:
            return None
        module.load_state_dict(own, strict=False)
        return module


def probabilities(policy: Any, features: Record) -> Tensor | None:
    """Of each action; for an action in parts, of each option of each choice."""
    head, counts = policy.actor.head, policy.interface.actions.counts
    if not isinstance(head, CategoricalHead | PartsHead):
        return None
    sizes = list(counts) if isinstance(head, PartsHead) else [head._actions]
    logits = _output(policy, features)[:, : sum(sizes)]
    if (mask := features.get("action_mask")) is not None:
        logits = logits.masked_fill(~mask, torch.finfo(logits.dtype).min)
    return torch.cat([part.softmax(-1) for part in logits.split(sizes, -1)], -1)


def _output(policy: Any, features: Record) -> Tensor:
    return policy.actor.head(policy._encoded(features)[0]).float()
