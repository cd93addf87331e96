"""The agent of an algorithm that acts in an env."""

import contextlib
import copy
import functools
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from canter.core.arrays import to_host
from canter.core.errors import EnvOutputError, UsageError
from canter.core.record import Record, to_tensor
from canter.core.spaces import assemble, pick
from canter.core.transfers import upload
from canter.runs.agents.base import Agent
from canter.runs.agents.critics import critics_in_checkpoint
from canter.runs.config import RunConfig
from canter.runs.folder import RunFolder
from canter.sources.envs.atari_frames import AtariFrames
from canter.training.networks.estimates import Estimates, probabilities
from canter.training.networks.policy import Policy
from canter.training.spaces.description import describe
from canter.training.spaces.interface import Interface
from canter.training.spaces.sequences import longest_sequence, sequences_in


class EnvAgent(Agent):
    policy: Policy
    _remedy = " Call agent.act(observation)."

    @staticmethod
    def _opener(*given: Any) -> Any:
        from canter.sources.envs.opening import open_source

        return open_source(*given)

    @staticmethod
    def _make_policy(kind: Any, settings: Any, interface: dict[str, Any]) -> Policy:
        return untrained_policy(kind, settings, Interface.from_json(interface))

    def __init__(self, policy: Policy, folder: RunFolder, config: RunConfig) -> None:
        super().__init__(policy, folder, config)
        self._roomy = policy.interface  # With room for the most entities so far.
        self.reset()

    def reset(self, rows: Any = None) -> None:
        if rows is None:
            self._carried: Record = {}  # From one step to the next: a memory, or the noise of exploring.
            self._screens = (
                AtariFrames(self.policy.interface.observation_space) if self.policy.interface.atari else None
            )
            return
        ended = np.atleast_1d(np.asarray(rows, bool))
        memory = self._carried.get("recurrent_state")
        if not np.isin(rows, (0, 1)).all() or (memory is not None and ended.shape != memory.shape[:1]):
            raise UsageError(
                f"reset() takes one flag for each env, such as terminated | truncated: got {rows}."
            )
        for state in (state for state in self._carried.values() if len(state) == len(ended)):
            state[torch.from_numpy(ended).to(state.device)] = 0
        if self._screens:
            self._screens.forget(ended)

    @torch.no_grad()
    def act(self, observation: Any, *, mask: Any = None, deterministic: bool = True) -> Any:
        interface = self.policy.interface
        features, stacks, batched = self._features(observation, mask, self._screens)
        acted = self.policy.act(features, explore=not deterministic) | stacks
        self._carried = {key[1]: state for key, state in acted.items() if not isinstance(key, str)}
        action = to_host(acted["action"])
        if interface.one_hot_action:
            return np.eye(interface.actions.size, dtype=np.int64)[action if batched else action[0]]
        codec, actions = interface.action_codec, interface.actions(action)
        return codec.decode_batch(actions) if batched else codec.decode(actions)[0]

    def value(self, observation: Any, *, mask: Any = None) -> Any:
        if (value := self._estimate(self._estimates.value, observation, mask)) is None:
            raise self._lacks("critic that canter can rebuild")
        return value if value.ndim else float(value)

    def q_values(self, observation: Any, *, mask: Any = None) -> Any:
        if (values := self._estimate(self._estimates.q_values, observation, mask)) is None:
            raise self._lacks("value for each action", "dqn, stride, sac, iql and cql")
        return values

    def probabilities(self, observation: Any, *, mask: Any = None) -> Any:
        if (
            chances := self._estimate(functools.partial(probabilities, self.policy), observation, mask)
        ) is None:
            raise self._lacks("probability for each action", "ppo, a2c, reinforce, sac, iql and bc")
        return chances

    def save(self, path: str | os.PathLike[str]) -> None:
        with contextlib.suppress(UsageError):
            self._estimates  # noqa: B018  It fetches critics that only a checkpoint holds.
        super().save(path)

    @functools.cached_property
    def _estimates(self) -> Estimates:
        self.policy._critics = self.policy._critics or critics_in_checkpoint(
            self._folder, self.config, self._frames
        )
        return Estimates(self.policy, replace(self.config.settings, device="cpu"), self.policy._critics)

    @torch.no_grad()
    def _estimate(self, function: Callable[[Record], Any], observation: Any, mask: Any) -> Any:
        features, _, batched = self._features(observation, mask, copy.copy(self._screens))
        return None if (result := function(features)) is None else to_host(result)[... if batched else 0]

    def _lacks(self, what: str, algorithms: str = "") -> UsageError:
        remedy = f" With discrete actions, {algorithms} have one." * bool(algorithms)
        kind = self.policy.interface.actions.kind
        return UsageError(
            f"This {self.config.algorithm} agent, whose actions are {kind}, has no {what}.{remedy}"
        )

    def _described(self) -> list[str]:
        return [describe(self.policy.interface)]

    def _features(
        self, observation: Any, mask: Any, screens: AtariFrames | None
    ) -> tuple[Record, Record, bool]:
        """What the policy acts on, what a stack of frames carries on, and whether it was a batch."""
        interface = self.policy.interface
        step, batched = self._encode(screens.stacked(observation) if screens else observation)
        features = interface.features({key: to_tensor(array) for key, array in step.items()})
        rows = len(next(iter(features.values())))
        if mask is not None:
            features["action_mask"] = self._checked_mask(mask, rows)
        elif interface.mask_key and "action_mask" not in features:
            warnings.warn(
                "This agent learned with the env's mask of legal actions: pass it as mask=.", stacklevel=4
            )
        if size := self.policy._state_size:
            features["recurrent_state"] = state = self._carried.get(
                "recurrent_state", torch.zeros(rows, 1, size)
            )
            if len(state) != rows:
                raise UsageError(f"The agent remembers {len(state)} envs, not {rows}. Call reset() first.")
        features |= {key: state for key, state in self._carried.items() if len(state) == rows}
        return *self.policy._stacked(upload(features, self.policy.mean.device)), batched

    def _encode(self, observation: Any) -> tuple[Record, bool]:
        """The observation as a record, and whether it was a batch."""
        interface = self.policy.interface
        codec, space = interface.observation_codec, interface.observation_space
        if isinstance(observation, torch.Tensor):
            observation = to_host(observation)
        if (
            isinstance(observation, tuple)
            and len(observation) == 2
            and isinstance(observation[1], dict)
            and not isinstance(space, spaces.Tuple | spaces.Sequence)
        ):
            raise UsageError("env.reset() returns (observation, info): pass the observation alone.")
        readings = [
            (lambda: codec.encode([observation]), False),
            (lambda: codec.encode_batch(observation), True),
        ]
        if isinstance(observation, list):
            readings.insert(1, (lambda: codec.encode(observation), True))
        if interface.sequences:
            readings = [
                (lambda: self._padded([observation]), False),
                (lambda: self._padded(self._rows_of(observation)), True),
            ]
        for read, batched in readings:
            try:
                step = read()
            except (EnvOutputError, TypeError, IndexError):
                continue
            if key := self._roomy.features.misfit(step):
                raise UsageError(f"The observation's {key!r} is not finite, or is outside {space}.")
            return step, batched
        found = (
            f"shape {list(observation.shape)}" if hasattr(observation, "shape") else repr(observation)[:80]
        )
        raise UsageError(f"The agent takes an observation of {space}, or a batch of them, but got {found}.")

    def _padded(self, observations: list[Any]) -> Record:
        space = self._roomy.observation_space
        if (longest := max(longest_sequence(space, each) for each in observations)) > self._roomy.capacity:
            self._roomy = replace(self._roomy, capacity=2 * longest)
        return self._roomy.observation_codec.encode([self._roomy.padding(each) for each in observations])

    def _rows_of(self, batch: Any) -> list[Any]:
        """The observations in a list, or in a vector env's batch, which holds a tuple for each Sequence."""
        if isinstance(batch, list):
            return batch
        space = self._roomy.observation_space
        rows = range(len(pick(batch, next(iter(sequences_in(space))))))
        return [assemble(space, (), lambda path, row=row: pick(batch, path)[row]) for row in rows]  # type: ignore[misc]

    def _checked_mask(self, mask: Any, rows: int) -> torch.Tensor:
        """`mask` is one for all rows or one for each, in any form that an env may give."""
        actions, read = self.policy.interface.actions, self.policy.interface.read_mask
        if not actions.counts:
            raise UsageError("mask= is for discrete actions, and this agent's are continuous.")
        for each_row in (False, True):
            with contextlib.suppress(EnvOutputError, TypeError, ValueError):
                legal = np.stack([read(own) for own in (mask if each_row else [mask])])
                if len(legal) in (1, rows) and legal.any(1).all():
                    return torch.from_numpy(actions.legal(legal)).expand(rows, -1)
        raise UsageError(f"mask= needs {read.size} flags for each observation, at least one of them true.")

    def _evaluate(
        self, open_source: Callable[[], Any], episodes: int, seed: int, explore: bool, record: Any, video: Any
    ) -> dict[str, Any]:
        from canter.sources.envs.evaluation import evaluation
        from canter.sources.envs.recording import recording
        from canter.sources.envs.video import film, without_display

        with without_display() if video else contextlib.nullcontext():
            source = open_source().real_env()
            if video:
                film(self.policy, source, video, seed, explore)
        if record is None:
            return source.evaluate(self.policy, episodes, seed, explore)
        with recording(record, source, self.config.algorithm) as recorder:
            return evaluation(self.policy, source.with_exact_rewards(), episodes, seed, explore, recorder)


def untrained_policy(kind: Any, settings: Any, interface: Interface) -> Policy:
    return Policy(interface, kind.make_actor(settings, interface), settings.normalize_observations)
