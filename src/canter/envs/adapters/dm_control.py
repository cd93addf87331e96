"""The DeepMind Control Suite, as a Gymnasium env and as a canter env."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from canter.core.errors import UsageError, import_extra, suggest
from canter.core.seeding import derive_seed
from canter.core.specs.base import Device
from canter.envs.adapters.dm_rewards import quick_reward
from canter.envs.adapters.gym_env import GymWrapper


class DMControlEnv(GymWrapper):
    """A task of the DeepMind Control Suite, with its own observation keys and in float64.

    The time limit truncates, and a zero discount terminates.

    Args:
        env_name: the domain, such as `"cheetah"`.
        task_name: its task, such as `"run"`.
        frame_skip: repeat each action this often, and sum the rewards.
        device: where steps are handed out. The simulator stays on the CPU.
        **kwargs: `from_pixels=True` adds the rendered image under `pixels`, `pixels_only=True` drops the
            rest, and `camera_id` and `render_kwargs` choose the view. Others, such as `time_limit`, go to the task.
    """

    _reward_dtype = np.float64

    def __init__(
        self, env_name: str, task_name: str, *, frame_skip: int = 1, device: Device = None, **kwargs: Any
    ) -> None:
        super().__init__(make_dm_control(env_name, task_name, **kwargs), frame_skip=frame_skip, device=device)
        self.env_name, self.task_name = env_name, task_name


def make_dm_control(
    domain: str,
    task: str,
    *,
    from_pixels: bool = False,
    pixels_only: bool = False,
    camera_id: int | str = 0,
    render_kwargs: Mapping[str, Any] | None = None,
    render_mode: str | None = None,
    **task_kwargs: Any,
) -> gymnasium.Env:
    """A task of the Control Suite with a Dict observation. The time limit truncates; a zero discount terminates.

    Args:
        from_pixels: observe the rendered image under `pixels` too; with `pixels_only`, nothing else.
        render_kwargs: for `physics.render`, such as `height` and `width`.
        **task_kwargs: for the task, such as `time_limit` in seconds.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="glfw")  # It asks for a display, though we may never render.
        suite = import_extra("dm_control.suite", "dm-control")
    tasks = suite.TASKS_BY_DOMAIN
    if domain not in tasks:
        hint = suggest(domain, tasks) or f" The domains are {', '.join(tasks)}."
        raise UsageError(f"dm_control has no domain {domain!r}.{hint}")
    if task not in tasks[domain]:
        hint = f"{suggest(task, tasks[domain])} Its tasks are {', '.join(tasks[domain])}."
        raise UsageError(f"dm_control's {domain} has no task {task!r}.{hint}")
    if render_mode not in (None, "rgb_array"):
        raise UsageError(f'dm_control renders with render_mode="rgb_array" only: got {render_mode!r}.')
    known = inspect.signature(getattr(suite, domain).SUITE[task]).parameters
    if unknown := [name for name in task_kwargs if name not in known]:
        raise TypeError(f"{domain}/{task} takes no argument {unknown[0]!r}, only {', '.join(known)}.")
    view = {"camera_id": camera_id, **(render_kwargs or {})}
    return ControlSuite(suite.load(domain, task, task_kwargs), view, from_pixels, from_pixels and pixels_only)


class ControlSuite(gymnasium.Env):
    """Does what `dm_control.rl.control.Environment.step` does, without the layers that outweigh the physics."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, env: Any, view: dict[str, Any], from_pixels: bool, pixels_only: bool) -> None:
        self.dm_env, self.physics, self.task = env, env.physics, env.task
        self.random_state = env.task.random
        self.metadata = {**self.metadata, "render_fps": round(1 / env.control_timestep())}
        self._view, self._from_pixels, self._pixels_only = view, from_pixels, pixels_only
        self._substeps = round(env.control_timestep() / env.physics.timestep())
        self._steps: int | None = None
        self._engine: _Engine | None = None
        observed = {} if pixels_only else {key: _box(spec) for key, spec in env.observation_spec().items()}
        if from_pixels:
            observed["pixels"] = spaces.Box(0, 255, self.render().shape, np.uint8)
        self.observation_space = spaces.Dict(list(observed.items()))
        self.action_space = _box(env.action_spec())

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self.random_state.seed(seed if seed < 2**32 else derive_seed(seed, "dm_control"))
        self._steps, self._engine = 0, None
        observation = self.dm_env.reset().observation
        return self._with_pixels(observation) if self._from_pixels else observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._steps is None:
            raise gymnasium.error.ResetNeeded("Reset the env before its first step.")
        task, physics = self.task, self.physics
        self._engine = engine = self._engine or _Engine(physics, self._substeps)
        task.before_step(action, physics)
        engine.step()
        task.after_step(physics)
        reward = quick_reward(task.__class__)(task, physics)
        observation = task.get_observation(physics)
        if self.dm_env._flat_observation:
            observation = import_extra("dm_control.rl.control", "dm-control").flatten_observation(observation)
        self._steps += 1
        discount = task.get_termination(physics)  # None while the episode goes on.
        truncated = self._steps >= self.dm_env._step_limit or bool(discount)
        if self._from_pixels:
            observation = self._with_pixels(observation)
        return observation, reward, bool(discount == 0), truncated, {}

    def render(self) -> Any:
        try:
            return self.physics.render(**self._view)
        except (import_extra("mujoco", "dm-control").FatalError, RuntimeError) as error:
            raise UsageError(
                f"dm_control cannot render: {error}. Without a display, set MUJOCO_GL=egl or MUJOCO_GL=osmesa."
            ) from error

    def close(self) -> None:
        self.dm_env.close()

    def _with_pixels(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        return {**({} if self._pixels_only else observation), "pixels": self.render()}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engine": None}  # It points into this copy's memory.


class _Engine:
    """`Physics.step` on MuJoCo's own structures."""

    def __init__(self, physics: Any, substeps: int) -> None:
        self._mujoco = mujoco = import_extra("mujoco", "dm-control")
        self._physics, self._substeps = physics, substeps
        self._model, self._data = physics.model.ptr, physics.data.ptr
        self._plain = type(physics).step.__module__ == "dm_control.mujoco.engine" and physics.legacy_step
        self._split = self._model.opt.integrator != mujoco.mjtIntegrator.mjINT_RK4.value
        self._warnings = self._data.warning.number

    def step(self) -> None:
        if not self._plain:
            self._physics.step(self._substeps)
            return
        mujoco, model, data, before = self._mujoco, self._model, self._data, self._warnings.tobytes()
        if self._split:  # The first half of this step ran at the end of the last one.
            mujoco.mj_step2(model, data)
        if whole_steps := self._substeps - self._split:
            mujoco.mj_step(model, data, whole_steps)
        mujoco.mj_step1(model, data)
        if self._warnings.tobytes() != before:
            self._report(np.frombuffer(before, self._warnings.dtype))

    def _report(self, before: np.ndarray) -> None:
        """Show the new warnings to dm_control's own check, which words and raises the error."""
        after, self._warnings[:] = self._warnings.copy(), before
        with self._physics.check_invalid_state():
            self._warnings[:] = after


def _box(spec: Any) -> spaces.Box:
    low, high = (
        np.broadcast_to(getattr(spec, name, default), spec.shape).astype(spec.dtype)
        for name, default in (("minimum", -np.inf), ("maximum", np.inf))
    )
    return spaces.Box(low, high, spec.shape, spec.dtype)
