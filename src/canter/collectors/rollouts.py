"""One env and one policy that collect together: the inside of a `Collector` and of every worker."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from tensordict.nn import InteractionType, set_interaction_type

from canter.collectors.batches import BatchForm
from canter.collectors.flat import FlatCollector
from canter.collectors.weights import weights_of
from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.policy import as_flat_policy
from canter.core.record import FlatPolicy, Record, next_key
from canter.core.seeding import derive_seed
from canter.envs.base import EnvBase
from canter.envs.batched import EnvCreator, MakeEnv
from canter.envs.rollout import Allocate
from canter.envs.transforms.episodes import StepCounter
from canter.envs.transforms.recurrent import with_policy_state

_CPU = torch.device("cpu")


class Rollouts:
    """Collects from `env`, or from the env that it makes, with a random stream of its own.

    `policy` is used in place. Only if it is not on `policy_device` does a copy of it act instead.
    """

    def __init__(
        self,
        env: EnvBase | MakeEnv,
        env_kwargs: Mapping[str, Any] | None,
        policy: Any,
        *,
        policy_device: torch.device | None,
        env_device: torch.device | None,
        max_frames_per_traj: int | None,
        exploration_type: InteractionType | None,
        reset_at_each_iter: bool = False,
    ) -> None:
        if isinstance(env, EnvBase) and env_kwargs:
            raise UsageError("create_env_kwargs need a function that makes the env, not the env itself.")
        made = env if isinstance(env, EnvBase) else EnvCreator(env, env_kwargs)()
        try:
            self.env = with_policy_state(_prepared(made, env_device, max_frames_per_traj), policy)
        except BaseException:
            if made is not env:
                made.close()
            raise
        self.form = BatchForm.of(self.env)
        self.flat = FlatCollector(self.env)
        self.policy = policy
        self._policy_device, self._exploration_type = policy_device, exploration_type
        if policy_device and not all(_is_on(w.device, policy_device) for w in weights_of(policy).values()):
            self.policy = copy.deepcopy(policy).to(policy_device)
        devices = [
            policy_device,
            self.env._array_device,
            *(w.device for w in weights_of(self.policy).values()),
        ]
        self._streams = _Streams({device for device in devices if device and device.type == "cuda"})
        self._resets_each_time = reset_at_each_iter
        self._idle_outputs: Record | None = None
        self._captured: Any = None
        self._may_capture = True

    def collect(
        self,
        steps: int,
        at_random: bool = False,
        allocate: Allocate | None = None,
        callback: Callable[[Record], object] | None = None,
    ) -> Record:
        """The following steps, as `[rows, steps, ...]`."""
        if self._resets_each_time:
            self.flat.restart()
        with self._streams.in_use(), set_interaction_type(self._exploration_type):
            # Made anew for each batch, so that no drawn action is left outside the saved state.
            policy = self._warm_up_policy() if at_random else self._flat_policy()
            return self.flat.collect(policy, steps, allocate, callback)

    def share_with_other_threads(self) -> None:
        """Stop swapping torch's generators, and capturing, which takes back draws: other threads draw too."""
        self._streams, self._may_capture = _Streams(set(), is_private=False), False

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        self._streams.seed(derive_seed(seed, "policy"))
        self.flat.restart()
        with self._streams.in_use():
            return self.env.set_seed(seed, static_seed)

    def state_dict(self) -> dict[str, Any]:
        with self._streams.in_use():
            state = self.flat.state_dict()
        return state | {"streams": [stream.clone() for stream in self._streams.states]}

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        """False when new episodes must begin."""
        with self._streams.in_use():
            restored = self.flat.load_state_dict(state)
        for index, stream in enumerate(state["streams"][: len(self._streams.states)]):
            self._streams.states[index] = stream.to("cpu", copy=True)
        return restored

    def _flat_policy(self) -> FlatPolicy:
        if hasattr(self.policy, "_flat_policy"):  # The policy of a run, which acts on arrays by itself.
            return self.policy._flat_policy()
        device = self._policy_device
        if isinstance(self.policy, torch.nn.Module):
            device = device or next((tensor.device for tensor in self.policy.parameters()), None)
            if self._may_capture and device == _CPU and self.env._array_device is None:
                if self._captured is None or self._captured.policy is not self.policy:
                    # Workers that act at random start sooner without it.
                    from canter.collectors.captured import CapturedPolicy

                    self._captured = CapturedPolicy(self.policy, self.env)
                return self._captured
        return as_flat_policy(self.policy, self.env, None if device == (self.env.device or _CPU) else device)

    def _warm_up_policy(self) -> FlatPolicy:
        """Random actions, and zeros for the policy's other outputs, so that all batches have the same keys."""
        draw = self.env._random_policy()

        def act(record: Record) -> Record:
            if self._idle_outputs is None:
                given = {*self.env.observation_keys, *self.env.done_keys, *self.env.action_keys}
                given |= {next_key(key) for key in given}
                with self._streams.undone():
                    acted = {} if self.policy is None else self._flat_policy()(record)
                self._idle_outputs = {
                    key: arrays.zeros(array.shape, array)
                    for key, array in acted.items()
                    if key not in given and key not in record
                }
            return draw(record) | self._idle_outputs

        return act


class _Streams:
    """States of torch's generators, which replace the user's while they are in use."""

    def __init__(self, gpus: set[torch.device], is_private: bool = True) -> None:
        indices = {torch.cuda.current_device() if gpu.index is None else gpu.index for gpu in gpus}
        if indices:
            torch.cuda.init()
        self._generators = [
            *[torch.default_generator] * is_private,
            *(torch.cuda.default_generators[i] for i in sorted(indices)),
        ]
        self.states: list[torch.Tensor] = []

    def seed(self, seed: int) -> None:
        self.states = [torch.Generator(g.device).manual_seed(seed).get_state() for g in self._generators]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        if not self.states:
            self.seed(int(torch.randint(2**62, (), device="cpu")))
        with self.undone():
            self._set(self.states)
            try:
                yield
            finally:
                self.states = self._get()

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Whatever is drawn inside leaves the generators as they were."""
        before = self._get()
        try:
            yield
        finally:
            self._set(before)

    def _get(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _set(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)


def _prepared(env: EnvBase, device: torch.device | None, max_frames_per_traj: int | None) -> EnvBase:
    if device and env._array_device and not _is_on(env._array_device, device):
        raise UsageError(f"The env runs on {env._array_device} and cannot be moved: make it on {device}.")
    if max_frames_per_traj is None or max_frames_per_traj <= 0:
        return env
    if "step_count" in env.observation_keys:
        raise UsageError(
            "The env already counts its steps. Give the limit to its StepCounter, not as max_frames_per_traj."
        )
    return env._transformed_kind(env, StepCounter(max_frames_per_traj), auto_unwrap=False)


def _is_on(actual: torch.device, wanted: torch.device) -> bool:
    return actual.type == wanted.type and wanted.index in (None, actual.index or 0)
