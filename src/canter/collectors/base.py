"""What all collectors share: their arguments, counting frames, and finishing a batch."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType

from canter.collectors.batches import TRAJECTORY_IDS, BatchForm, TrajectoryIds, split_trajectories
from canter.collectors.weights import Weights, copy_weights, given_weights, load_weights, weights_of
from canter.core.errors import UsageError
from canter.core.record import Record
from canter.core.seeding import checked_seed
from canter.core.specs.base import Device

_STATE_VERSION = 1


class BaseCollector(ABC):
    """Iterates over batches of steps, with time as their last dimension. The arguments are those of `Collector`."""

    policy: Any
    """The policy that was given, or else one that `policy_factory` made."""
    frames: int
    """How many frames have been handed out."""
    frames_per_batch: int
    """The frames in each batch, after rounding up."""
    total_frames: int
    """Iteration stops once `frames` has reached this, or never at -1. Raise it to go on."""
    _form: BatchForm  # That of the records which `_collect` returns.

    def __init__(
        self,
        policy: Callable[..., Any] | None,
        *,
        frames_per_batch: int,
        total_frames: int = -1,
        policy_factory: Callable[[], Any] | None = None,
        device: Device = None,
        storing_device: Device = None,
        policy_device: Device = None,
        env_device: Device = None,
        max_frames_per_traj: int | None = None,
        init_random_frames: int | None = None,
        postproc: Callable[[TensorDictBase], TensorDictBase] | None = None,
        split_trajs: bool | None = None,
        exploration_type: InteractionType | None = InteractionType.RANDOM,
        replay_buffer: Any = None,
        reset_at_each_iter: bool = False,
    ) -> None:
        if not (frames_per_batch >= 1 and frames_per_batch % 1 == 0):
            raise UsageError(
                f"frames_per_batch must be a whole number of at least 1: got {frames_per_batch}."
            )
        if not (total_frames >= 1 or total_frames == -1):
            raise UsageError(f"total_frames must be at least 1, or -1 to never stop: got {total_frames}.")
        if split_trajs and replay_buffer is not None:
            raise UsageError("split_trajs would fill the replay buffer with padding. Use a SliceSampler.")
        if replay_buffer is not None and not hasattr(replay_buffer, "extend"):
            raise TypeError(f"replay_buffer must be a buffer, not a {type(replay_buffer).__name__}.")
        for name, given in {"policy": policy, "policy_factory": policy_factory, "postproc": postproc}.items():
            if given is not None and not callable(given):
                raise TypeError(f"{name} must be callable, not a {type(given).__name__}.")
        self.policy = policy_factory() if policy is None and policy_factory else policy
        self.frames, self.frames_per_batch, self.total_frames = 0, int(frames_per_batch), total_frames
        self._init_random_frames = init_random_frames or 0
        self._postproc, self._split_trajs, self._replay_buffer = postproc, split_trajs, replay_buffer
        self._storing_device = _first_device(storing_device, device, env_device)
        self._policy_factory = policy_factory
        self._rollout_options: dict[str, Any] = {
            "policy_device": _first_device(policy_device, device),
            "env_device": _first_device(env_device),
            "max_frames_per_traj": max_frames_per_traj,
            "reset_at_each_iter": reset_at_each_iter,
            "exploration_type": None if exploration_type is None else InteractionType(exploration_type),
        }
        self._given_weights: Weights | None = None
        self._ids = TrajectoryIds()
        self._is_shut_down = False

    def __iter__(self) -> Iterator[Any]:
        while self.total_frames < 0 or self.frames < self.total_frames:
            self._require_running()
            yield self._finish(*self._collect())

    def __len__(self) -> int:
        """The number of batches in all."""
        if self.total_frames < 0:
            raise TypeError("A collector without total_frames has no length.")
        return int(-(-self.total_frames // self.frames_per_batch))

    def __bool__(self) -> bool:
        return True

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the envs and the policy's draws, begin new episodes, and return a seed for the next env."""
        self._require_running()
        following = self._set_seed(checked_seed(seed), static_seed)
        self._ids.restart()
        return following

    def update_policy_weights_(self, policy_or_weights: Any = None) -> None:
        """Publish weights and buffers for every batch that begins from now on.

        Without an argument they are the policy's, which are then followed as they change. Those of another
        module, a TensorDict or a `state_dict` are copied, and stay in force until the next call.
        """
        follow = policy_or_weights is None or policy_or_weights is self.policy
        self._given_weights = None if follow else given_weights(policy_or_weights, self.policy)

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that is needed to go on exactly from here, in tensors and plain Python."""
        self._require_running()
        return {
            "version": _STATE_VERSION,
            "kind": self._kind(),
            "sources": self._save_sources(),
            "frames": self.frames,
            "trajectory_ids": self._ids.state_dict(),
            "policy": copy_weights(weights_of(self.policy)),
            "given_weights": self._given_weights and copy_weights(self._given_weights),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`. The policy gets the saved weights."""
        self._require_running()
        if state_dict.get("version") != _STATE_VERSION:
            raise UsageError(f"This is no collector's state_dict of version {_STATE_VERSION}.")
        if state_dict["kind"] != self._kind():
            raise UsageError(f"The state is that of {state_dict['kind']}, but this is {self._kind()}.")
        load_weights(self.policy, state_dict["policy"])
        self._given_weights = state_dict["given_weights"] and copy_weights(state_dict["given_weights"])
        self.frames = state_dict["frames"]
        self._ids.load_state_dict(state_dict["trajectory_ids"])
        self._load_sources(state_dict["sources"])

    def shutdown(self, timeout: float | None = None) -> None:
        """Close the envs. Workers that have not stopped after `timeout` seconds in all are killed."""
        if not self._is_shut_down:
            self._is_shut_down = True
            self._close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()

    @abstractmethod
    def _collect(self) -> tuple[Record, int]:
        """The following `[rows, time, ...]` steps, and the number of the source whose rows they are."""

    @abstractmethod
    def _set_seed(self, seed: int, static_seed: bool) -> int: ...

    @abstractmethod
    def _save_sources(self) -> Any: ...

    @abstractmethod
    def _load_sources(self, state: Any) -> None: ...

    @abstractmethod
    def _close(self, timeout: float | None) -> None: ...

    def _kind(self) -> str:
        """Collectors of one kind can load each other's state."""
        return f"a {type(self).__name__} of envs {list(self._form.batch_size)}"

    def _fit_batch(self, form: BatchForm) -> None:
        """Learn the envs of one batch, and from them how many steps each takes."""
        self._form = form
        self._steps, extra = -(-self.frames_per_batch // form.rows), -self.frames_per_batch % form.rows
        if extra:
            warnings.warn(
                f"frames_per_batch={self.frames_per_batch} is no multiple of the {form.rows} envs, "
                f"so a batch has {self.frames_per_batch + extra} frames.",
                stacklevel=3,
            )
        self.frames_per_batch += extra

    def _published_weights(self) -> Weights:
        return self._given_weights or weights_of(self.policy)

    def _pack(self, record: Record) -> TensorDictBase:
        return self._form.pack(record, self._storing_device)

    def _finish(self, record: Record, source: int) -> TensorDictBase | None:
        if self._rollout_options["reset_at_each_iter"]:
            self._ids.restart()
        record[TRAJECTORY_IDS] = self._ids.label(record, source)
        self.frames += self.frames_per_batch
        if self._split_trajs:
            record = split_trajectories(record)
            batch: TensorDictBase = self._form.flat(len(record["done"])).pack(record, self._storing_device)
        else:
            batch = self._pack(record)
        if self._postproc is not None:
            batch = self._postproc(batch)
        if self._replay_buffer is None:
            return batch
        self._replay_buffer.extend(self._as_rows(batch))
        return None

    def _as_rows(self, batch: TensorDictBase) -> TensorDictBase:
        """`batch` with a step in each row of the replay buffer."""
        in_lanes = getattr(getattr(self._replay_buffer, "storage", None), "ndim", 1) == 2
        if batch.ndim != 1 + in_lanes:
            batch = batch.reshape(-1, batch.shape[-1]) if in_lanes else batch.reshape(-1)
        return batch

    def _require_running(self) -> None:
        if self._is_shut_down:
            raise UsageError("This collector has been shut down. Make a new one.")


def _first_device(*devices: Device) -> torch.device | None:
    return next((torch.device(device) for device in devices if device is not None), None)
