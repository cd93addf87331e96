"""How each kind of vector env is seeded, and how single rows of it are reset."""

import contextlib
import copy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector as vector_wrappers

from canter.core.errors import UsageError
from canter.core.seeding import derive_seed
from canter.envs.adapters.stacks import layers

USE_SYNC = (
    'Use gymnasium.make_vec(..., vectorization_mode="sync"), or SerialEnv or ParallelEnv over single envs.'
)

# Where a `reset` honours `reset_mask`, or is made to below. Gymnasium's envs in JAX do not.
_KNOWN_MODULES = (
    "gymnasium.vector.",
    "gymnasium.wrappers.",
    "gymnasium.envs.classic_control.",
    "ale_py.",
    "envpool.",
    "canter.",
)

# These wrappers clear all their rows on a masked reset.
_ROW_STATE = {
    vector_wrappers.NormalizeReward: ("accumulated_reward",),
    vector_wrappers.RecordEpisodeStatistics: ("episode_start_times", "episode_returns", "episode_lengths"),
}


class VectorKind:
    """Any vector env, perhaps inside vector wrappers, that takes one seed and honours `reset_mask`."""

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        *self._wrappers, self._base = layers(env)
        self.mode = _autoreset_mode(self._base)
        # Whether some `reset` in the stack may not know of `reset_mask`.
        self.unproven = not all(
            type(layer).reset.__module__.startswith(_KNOWN_MODULES) for layer in layers(env)
        )
        if env.num_envs > 1 and any(
            isinstance(wrapper, vector_wrappers.NormalizeObservation) for wrapper in self._wrappers
        ):
            raise UsageError(
                "Gymnasium's vector NormalizeObservation cannot reset single rows. "
                "Leave it out, and append canter.envs.VecNorm to the wrapped env."
            )

    def seed(self, seeds: list[int]) -> None:
        # Such an env may give row i the seed s + i, which the run with seed s + 1 would share.
        self.env.reset(seed=derive_seed(seeds[0], "vector env"))

    def reset_all(self, options: dict[str, Any]) -> Any:
        return self.env.reset(options=options or None)[0]

    def reset_some(self, mask: np.ndarray, options: dict[str, Any]) -> Any:
        kept = [
            (wrapper, name, getattr(wrapper, name)[~mask])
            for wrapper in self._wrappers
            for name in _ROW_STATE.get(type(wrapper), ())
        ]
        observation = self.env.reset(options={**options, "reset_mask": mask.copy()})[0]
        for wrapper, name, values in kept:
            getattr(wrapper, name)[~mask] = values
        return observation

    def step(self, actions: Any) -> tuple[Any, ...]:
        return self.env.step(actions)


class _Sync(VectorKind):
    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        if self.mode is AutoresetMode.SAME_STEP:
            self._base.envs = [_CopyLastObservation(single) for single in self._base.envs]

    def seed(self, seeds: list[int]) -> None:
        self.env.reset(seed=seeds)  # type: ignore[arg-type]


class _CopyLastObservation(gymnasium.Wrapper):
    """The sync env keeps `final_obs` without a copy, and a reset may refill that array."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info


class _Async(VectorKind):
    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self._armed = np.zeros(env.num_envs, bool)
        if self.mode is AutoresetMode.SAME_STEP and _reset_overwrites_observation(self._base.env_fns[0]):
            raise UsageError(
                "This env's reset overwrites the array that its step returned, so with same-step autoreset "
                "the workers lose each last observation. Return a new array, or use another autoreset_mode."
            )

    def seed(self, seeds: list[int]) -> None:
        self._disarm(self._armed)
        self.env.reset(seed=seeds)  # type: ignore[arg-type]

    def reset_all(self, options: dict[str, Any]) -> Any:
        self._disarm(self._armed)
        return super().reset_all(options)

    def reset_some(self, mask: np.ndarray, options: dict[str, Any]) -> Any:
        self._disarm(self._armed & mask)
        return super().reset_some(mask, options)

    def step(self, actions: Any) -> tuple[Any, ...]:
        result = self.env.step(actions)
        if self.mode is AutoresetMode.NEXT_STEP and not self._base.shared_memory:
            self._armed = np.logical_or(result[2], result[3])
        return result

    def _disarm(self, mask: np.ndarray) -> None:
        """Spend these workers' autoresets. Without shared memory one outlives a reset, and swallows an action."""
        pipes = [self._base.parent_pipes[row] for row in mask.nonzero()[0]]
        for pipe in pipes:
            pipe.send(("step", None))
        if not all([pipe.recv()[1] for pipe in pipes]):  # noqa: C419
            _, _, error, trace = self._base.error_queue.get()
            raise RuntimeError(f"A worker of {self._base} failed to reset:\n{trace}") from error
        self._armed = self._armed & ~mask


class _CartPole(VectorKind):
    """Gymnasium's native CartPole ignores `reset_mask`, so the other rows are put back after a full reset."""

    def reset_some(self, mask: np.ndarray, options: dict[str, Any]) -> Any:
        base, kept = self._base, ~mask

        def reset(**arguments: Any) -> tuple[np.ndarray, dict[str, Any]]:
            state, steps, ended = base.state[:, kept], base.steps[kept], base.prev_done[kept]
            _, info = type(base).reset(base, **arguments)
            base.state[:, kept], base.steps[kept], base.prev_done[kept] = state, steps, ended
            return base.state.T.astype(np.float32), info

        base.reset = reset  # In place, so that wrappers see the result.
        try:
            return super().reset_some(mask, options)
        finally:
            del base.reset


class _Ale(VectorKind):
    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        _refuse_partial_batches(self._base.batch_size, env.num_envs)

    def seed(self, seeds: list[int]) -> None:
        self.env.reset(seed=np.array([derive_seed(seed, "ale") for seed in seeds]))  # type: ignore[arg-type]


class _EnvPool(VectorKind):
    """A pool's seeds and step limit are fixed when it is made, so changing them makes a new pool."""

    # Families whose step limit does nothing but end the episode.
    _PLAIN_LIMITS = ("classic_control", "box2d", "toy_text", "mujoco_gym")

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        config = self._base.config
        _refuse_partial_batches(config["batch_size"], env.num_envs)
        if config["max_num_players"] != 1:
            raise UsageError("A pool with several players has no fixed rows. Make it with max_num_players=1.")
        family, limit = type(self._base).__bases__[0].__module__, config["max_episode_steps"]
        self._limit = None
        if limit < 2**31 - 1 and any(name in family for name in self._PLAIN_LIMITS):
            # envpool reports a failure on the last allowed step as a truncation. So the limit is ours to apply.
            self._limit = limit
            self._remake(max_episode_steps=limit + 1)

    def seed(self, seeds: list[int]) -> None:
        self._remake(env_seed=[derive_seed(seed, "envpool") for seed in seeds])

    def step(self, actions: Any) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = self.env.step(actions)
        if self._limit is not None:
            truncated = truncated | (info["elapsed_step"] >= self._limit)
        return observation, reward, terminated, truncated, info

    def _remake(self, **changes: Any) -> None:
        old, spec = self._base, type(self._base.spec)
        self._base = type(old)(spec(spec.gen_config(**old.config | changes)))
        vars(self._base).update(
            {name: value for name, value in vars(old).items() if name.startswith("_render")}
        )
        if self._wrappers:
            self._wrappers[-1].env = self._base
        else:
            self.env = self._base


def kind_of(env: VectorEnv) -> VectorKind:
    base = layers(env)[-1]
    for known, kind in ((SyncVectorEnv, _Sync), (AsyncVectorEnv, _Async), (CartPoleVectorEnv, _CartPole)):
        if isinstance(base, known):
            return kind(env)
    packages = {_package(parent) for parent in type(base).__mro__}
    return _Ale(env) if "ale_py" in packages else _EnvPool(env) if "envpool" in packages else VectorKind(env)


def _package(defined: Any) -> str:
    return defined.__module__.partition(".")[0]


def _autoreset_mode(base: Any) -> AutoresetMode:
    # ALE writes its mode into the metadata of VectorEnv itself, which therefore says nothing of this env.
    declared = {} if base.metadata is VectorEnv.metadata else base.metadata
    mode = getattr(base, "autoreset_mode", declared.get("autoreset_mode"))
    if mode is None:
        raise UsageError(
            f"{type(base).__name__} does not say how it resets episodes that end. "
            'Give its class metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode...}.'
        )
    return AutoresetMode(mode)


def _refuse_partial_batches(batch_size: int, num_envs: int) -> None:
    if batch_size not in (0, num_envs):
        raise UsageError(
            f"This env returns {batch_size} of its {num_envs} rows at a time, but all rows must step together. "
            "Make it without batch_size."
        )


def _reset_overwrites_observation(make: Any) -> bool:
    with contextlib.closing(make()) as env:
        env.action_space.seed(0)
        env.reset(seed=0)
        for _ in range(4):
            observation = None
            with contextlib.suppress(Exception):  # A mask may forbid the action.
                observation = env.step(env.action_space.sample())[0]
            before = copy.deepcopy(observation)
            env.reset()
            if not data_equivalence(before, observation, exact=True):
                return True
    return False
