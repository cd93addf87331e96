"""The collector that runs in the caller's process."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from canter.collectors.base import BaseCollector
from canter.collectors.flat import EpisodesRestartedWarning
from canter.collectors.rollouts import Rollouts
from canter.collectors.weights import load_weights, modes_of, require_initialised, set_modes
from canter.core.record import Record
from canter.envs.base import EnvBase
from canter.envs.batched import MakeEnv


class Collector(BaseCollector):
    """Collects from an env, or from the one that `create_env_fn(**create_env_kwargs)` makes.

    Batches are `[*env.batch_size, time]`. None is ever overwritten.

    Args:
        policy: None acts at random. Its current weights and buffers are used whenever a batch is asked for.
        frames_per_batch: steps of all envs together, rounded up to a whole number for each env.

    Keyword Args:
        policy_factory: makes the policy wherever it acts. `policy`, if also given, supplies the weights.
        total_frames: stop after the batch that reaches this many; -1 never stops.
        device: the default of `storing_device` and `policy_device`.
        storing_device: where batches are handed out.
        policy_device: where the policy acts; if it is elsewhere, a copy of it does.
        env_device: where the env's steps are wanted. No simulator is moved, so make a GPU env there.
        max_frames_per_traj: truncate episodes after this many steps.
        init_random_frames: act at random in the batches that begin before this many frames.
        exploration_type: whether the policy draws its actions, as by default, or takes the likeliest.
        postproc: maps each batch to what is handed out.
        split_trajs: give each piece of an episode a row, padded; `("collector", "mask")` marks true steps.
        replay_buffer: extend this with each batch, and yield None.
        reset_at_each_iter: begin new episodes with every batch. The last step of a batch is not marked as done.
    """

    env: EnvBase
    """The env that is stepped, with any transforms that the policy or `max_frames_per_traj` needed."""

    def __init__(
        self,
        create_env_fn: EnvBase | MakeEnv,
        policy: Callable[..., Any] | None = None,
        *,
        frames_per_batch: int,
        create_env_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(policy, frames_per_batch=frames_per_batch, **options)
        acting = self._policy_factory() if policy is not None and self._policy_factory else self.policy
        self._rollouts = Rollouts(create_env_fn, create_env_kwargs, acting, **self._rollout_options)
        if self._rollouts.policy is not self.policy:
            require_initialised(self.policy)
        self.env = self._rollouts.env
        self._token = object()  # Stands for this collector in the env, which must not keep it alive.
        self._fit_batch(self._rollouts.form)

    def _reclaim_env(self) -> None:
        """If another has run the env, the step that we hold is no longer where the simulator is."""
        if not self.env._hand_to(self._token) and self._rollouts.flat.state:
            self._rollouts.flat.restart()
            warnings.warn(
                "The collector's env was used elsewhere, so new episodes begin. Evaluate on a second env.",
                EpisodesRestartedWarning,
                stacklevel=4,
            )

    def _collect(self) -> tuple[Record, int]:
        self._reclaim_env()
        rollouts = self._rollouts
        if self._given_weights and rollouts.policy is self.policy:
            rollouts.policy = copy.deepcopy(self.policy)
        if rollouts.policy is not self.policy:
            load_weights(rollouts.policy, self._published_weights())
            set_modes(rollouts.policy, modes_of(self.policy))
        if not rollouts.flat.state:
            self._ids.restart()
        return rollouts.collect(self._steps, self.frames < self._init_random_frames), 0

    def _set_seed(self, seed: int, static_seed: bool) -> int:
        return self._rollouts.set_seed(seed, static_seed)

    def _save_sources(self) -> Any:
        self._reclaim_env()
        return self._rollouts.state_dict()

    def _load_sources(self, state: Any) -> None:
        self._rollouts.load_state_dict(state)
        self.env._hand_to(self._token)

    def _close(self, timeout: float | None) -> None:
        self.env.close()
