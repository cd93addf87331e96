"""Films one episode of a policy."""

import contextlib
import ctypes.util
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from canter.collectors.flat import FlatCollector
from canter.core import arrays
from canter.core.environment import default_variables
from canter.core.errors import MissingExtraError, UsageError
from canter.core.outputs import checked_output
from canter.core.process_streams import private_streams
from canter.core.video import ffmpeg_program, write_video
from canter.envs.adapters.gym_env import make_gymnasium
from canter.sources.envs.adoption import adopt
from canter.sources.envs.atari_frames import AtariFrames
from canter.sources.envs.evaluation import (
    acting,
    collector_of,
    evaluation_env,
    gather_statistics,
    require_same_interface,
)
from canter.sources.envs.source import EnvSource
from canter.sources.instances import same_directory
from canter.sources.user_code import users_code
from canter.training.networks.policy import Policy

_DEFAULT_FPS = 30
_ALE_OPTIONS = ("repeat_action_probability", "full_action_space", "max_num_frames_per_episode")
_REMEDY = 'Its render() must return a uint8 [height, width, 3] image under render_mode="rgb_array".'


def checked_video(file: str | os.PathLike[str]) -> Path:
    ffmpeg_program()
    return checked_output(file, (".mp4", ".gif"))


def without_display() -> contextlib.AbstractContextManager[None]:
    """Renderers that start in this block need no screen and no sound card. The user's own choices stand."""
    wanted = {"SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        wanted["SDL_VIDEODRIVER"] = "offscreen"  # Some envs take "dummy" to mean that nothing need be drawn.
        if found := next(filter(ctypes.util.find_library, ("EGL", "OSMesa")), None):
            wanted["MUJOCO_GL"] = found.lower()
    return default_variables(wanted)


def film(policy: Policy, source: EnvSource, path: Path, seed: int, explore: bool = False) -> None:
    """Write the first episode of an evaluation with this seed."""
    require_same_interface(policy.interface, source)
    path = path.absolute()
    with private_streams(seed), same_directory():
        with users_code(f"Making {source.name} to render"):
            rendered = _AtariGame(source) if source.interface.atari else _rendering(source)
            base = adopt(rendered, source.interface)
        with base:
            gather_statistics(base, policy, source, seed)
            collector = collector_of(evaluation_env(base, policy, source, seed))
            fps = getattr(rendered, "metadata", {}).get("render_fps") or _DEFAULT_FPS
            write_video(_frames(acting(policy, explore), collector, rendered, source.name), path, fps)


def _frames(act: Any, collector: FlatCollector, rendered: Any, name: str) -> Iterator[np.ndarray]:
    ended = False
    collector.state = collector.env._reset_rows(np.ones(collector.env._batch_rows, bool), {})
    yield (frame := _picture(rendered, name))
    black = not frame.any()
    while not ended:
        ended = collector.collect(act, 1)["next", "done"].flat[0]
        yield (frame := _picture(rendered, name))
        black = black and not frame.any()
    if black:
        warnings.warn(
            f"{name} rendered nothing but black. It may need a display, or another SDL_VIDEODRIVER.",
            stacklevel=2,
        )


def _picture(env: Any, name: str) -> np.ndarray:
    with users_code(f"Rendering {name}"):
        try:
            frame = env.render() if hasattr(env, "render") else None
        except NotImplementedError:
            frame = None
        except gymnasium.error.DependencyNotInstalled as error:
            raise MissingExtraError(f"Rendering {name}", "video") from error
        except Exception as error:
            if "mujoco" not in type(getattr(env, "unwrapped", env)).__module__:
                raise
            raise UsageError(
                f"MuJoCo cannot render: {error}. Without a display it needs the EGL or OSMesa library."
            ) from error
    if isinstance(frame, tuple | list) and frame and np.ndim(frame[0]) == 3:  # One for each env of a batch.
        frame = frame[0]
    frame = arrays.to_host(frame) if hasattr(frame, "ndim") else np.empty((0, 0, 0))
    frame = frame[0] if frame.ndim == 4 else frame
    if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype != np.uint8:
        raise UsageError(f"{name} cannot render, so there can be no --video. {_REMEDY}")
    return frame[..., :3]


def _rendering(source: EnvSource) -> Any:
    """The env, set to render images if it says that it can."""
    env = source.make_raw()
    modes = getattr(env, "metadata", {}).get("render_modes", ())
    if "rgb_array" not in modes or getattr(env, "render_mode", None) == "rgb_array":
        return env
    env.close()  # First, since a simulator may allow only one open env.
    try:
        return source.make_raw(render_mode="rgb_array")
    except TypeError:  # The maker takes no mode. Most envs read theirs only when they render.
        env = source.make_raw()
        env.unwrapped.render_mode = "rgb_array"
        return env


class _AtariGame(gymnasium.Wrapper):
    """One game, preprocessed as ALE's vector env does it, which shows no screens itself."""

    def __init__(self, source: EnvSource) -> None:
        options = {name: source.env_args[name] for name in _ALE_OPTIONS if name in source.env_args}
        super().__init__(make_gymnasium(source.preset_name, frameskip=1, render_mode="rgb_array", **options))
        self.observation_space = source.interface.observation_space
        self._repeats = source.env_args.get("frameskip", 4)
        self.metadata = {**self.metadata, "render_fps": 60 / self._repeats}

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._stack = AtariFrames(self.observation_space)
        self._screen, info = self.env.reset(**options)
        if "FIRE" in (meanings := self.env.get_wrapper_attr("get_action_meanings")()):
            self._screen, *_, info = self.env.step(meanings.index("FIRE"))
        return self._stack.stacked(self._screen), info

    def step(self, action: Any) -> Any:
        total, screens = 0.0, []
        for _ in range(self._repeats):
            screen, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            screens.append(screen)
            if terminated or truncated:
                break
        self._screen = screens[-1]
        return self._stack.stacked(np.max(screens[-2:], 0)), total, terminated, truncated, info
