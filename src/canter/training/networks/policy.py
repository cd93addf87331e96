"""A trained policy, whole: from the env's observations to the env's actions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from canter.core import arrays
from canter.core.record import Record
from canter.core.spaces import walk_space
from canter.training.networks.actor import Actor
from canter.training.spaces.features import OBSERVATION_CLIP, OBSERVATION_EPS
from canter.training.spaces.interface import Interface, starts_in
from canter.training.spaces.roster import Roster

if TYPE_CHECKING:
    from canter.core.moments import RunningMoments

DRAWS: dict[str, Any] = {"random": torch.rand, "standard_normal": torch.randn}


class Policy(nn.Module):
    """The normaliser, the actor and the scaling of actions, in one module.

    `forward` takes one tensor for each of `input_keys`, as the env gives it or batched, and returns the
    deterministic action that the env takes. When there are several `output_keys`, it returns a tuple.
    """

    mean: Tensor
    deviation: Tensor
    _dtype = torch.float32  # Of the weights.
    _critics: Any = None  # The `CriticWeights` that go with it. They are no part of its `state_dict`.

    def __init__(self, interface: Interface, actor: Actor, normalizes: bool) -> None:
        super().__init__()
        self.interface, self.actor = interface, actor
        self.normalizes = normalizes and interface.features.vector_size > 0
        size = interface.features.vector_size * self.normalizes
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("deviation", torch.ones(size, dtype=torch.float64))
        self._observation_starts = interface.observation_starts
        self._action_starts = starts_in(interface.action_codec.keys, interface.action_space)
        self._first_input_dims = len(next(walk_space(interface.padding.space))[1].shape or ())
        self.input_keys = list(interface.observation_codec.keys)
        if interface.mask_beside:
            self.input_keys.append(interface.mask_beside)
        self.output_keys = list(interface.action_codec.keys)
        # How many numbers it carries from step to step: a memory's state, or the earlier frames of a stack.
        stack = interface.features.stack
        self._state_size = stack.state_size if stack else actor.width * bool(actor.memory)
        if self._state_size:
            self.input_keys.append("recurrent_state")
            self.output_keys.append(("next", "recurrent_state"))

    @classmethod
    def trained(cls, interface: Interface, actor: Actor, moments: RunningMoments | None) -> Policy:
        """With the present statistics of the observations, if those are normalised."""
        policy = cls(interface, actor, moments is not None)
        if moments:
            policy.mean.copy_(torch.from_numpy(moments.mean))
            policy.deviation.copy_(torch.from_numpy(moments.deviation(OBSERVATION_EPS)))
        return policy

    def _stacked(self, features: Record) -> tuple[Record, Record]:
        """For callers that have single frames: the features with their stacks, and what to carry on."""
        if not (stack := self.interface.features.stack):
            return features, {}
        stacks, state = stack.carried(features["recurrent_state"], features)
        return features | stacks, {("next", "recurrent_state"): state}

    def _encoded(self, features: Record) -> tuple[Tensor, Record]:
        """What the head reads, and what a memory carries on."""
        return self.actor._encode(self._inputs(features))

    def _inputs(self, features: Record) -> Record:
        if self.normalizes:
            standard = standardized(features["observation"], self.mean, self.deviation)
            features = features | {"observation": standard.float()}
        return {key: x.to(self._dtype) if x.is_floating_point() else x for key, x in features.items()}

    def act(self, features: Record, explore: bool = False) -> Record:
        """The actor's own action, for tensors of `Features` that are not yet normalised."""
        encoded, carried = self._encoded(features)
        head, output = self.actor.head, self.actor.head(encoded).float()
        carried = {key: state.float() for key, state in carried.items()}
        if not explore:
            return {"action": head._mode(output, features.get("action_mask"))} | carried
        noise = {kind: DRAWS[kind](len(output), count).to(output) for kind, count in head._noise().items()}
        return head._draw(output, features | noise) | carried

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        """`to`, `double` and the like all end here."""
        function = arguments[0]
        if not arrays.has_float64(function(torch.empty(0, device=self.mean.device)).device):
            self.mean, self.deviation = self.mean.float(), self.deviation.float()
        super()._apply(*arguments, **options)
        self._dtype = next(self.actor.head.parameters(), torch.empty(0)).dtype
        if self.actor.torso:
            self.actor.torso.dtype = self._dtype
        return self

    def decide(self, step: Record, explore: bool = False) -> Record:
        """The entries of `output_keys` for those of `input_keys`, with choices counted from 0."""
        features = self.interface.features(step)
        if self._state_size:
            features["recurrent_state"] = step["recurrent_state"]
        features, carried = self._stacked(features)
        acted = self.act(features, explore) | carried
        return acted | self.interface.actions(acted["action"])

    def forward(self, *inputs: Tensor) -> Any:
        leading = inputs[0].shape[: inputs[0].ndim - self._first_input_dims]
        if len(leading) == 1:
            outputs = self._forward_rows(inputs)
        else:
            rows = self._forward_rows([value.reshape(-1, *value.shape[len(leading) :]) for value in inputs])
            outputs = tuple(value.reshape((*leading, *value.shape[1:])) for value in rows)
        return outputs[0] if len(outputs) == 1 else outputs

    def _forward_rows(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        step = dict(zip(self.input_keys, inputs, strict=True))
        step |= {
            key: step[key].long() - start.to(step[key].device)
            for key, start in self._observation_starts.items()
        }
        decided = self.decide(step)
        decided |= {
            key: decided[key] + start.to(decided[key].device) for key, start in self._action_starts.items()
        }
        if self.interface.one_hot_action:
            key = self.output_keys[0]
            decided[key] = nn.functional.one_hot(decided[key], self.interface.actions.size)
        return tuple(decided[key] for key in self.output_keys)


class TeamPolicy(nn.Module):
    """One `Policy` for each group of `interface`, in that order."""

    def __init__(self, interface: Roster, policies: list[Policy]) -> None:
        super().__init__()
        self.interface = interface
        self.groups: Any = nn.ModuleList(policies)


def standardized(observation: Any, mean: Any, deviation: Any) -> Any:
    return ((observation - mean) / deviation).clip(-OBSERVATION_CLIP, OBSERVATION_CLIP)
