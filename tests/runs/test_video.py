import os
import sys
import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import canter
from canter.core.errors import UsageError
from canter.core.video import write_video

ffmpeg = pytest.importorskip("imageio_ffmpeg")
BRIEF = {"threads": 1, "frames": 8, "num_envs": 1, "rollout_steps": 8, "eval_episodes": 1, "backend": "torch"}


class Lamp(gymnasium.Env):
    """Gets brighter at each of a random number of steps, which is its return. Its sides are odd."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.length = 0, self.np_random.integers(3, 12)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(1, np.float32), 1.0, self.time == self.length, False, {}

    def render(self):
        return np.full((257, 259, 3), 20 * self.time, np.uint8) if self.render_mode == "rgb_array" else None


def read(path):
    reader = ffmpeg.read_frames(str(path), output_params=["-fps_mode", "passthrough"])
    width, height = next(reader)["size"]
    return np.array([np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader])


@pytest.mark.parametrize("suffix", ["mp4", "gif"])
def test_the_video_is_the_first_evaluated_episode_from_start_to_end(train, tmp_path, suffix):
    agent, path = train("a2c", Lamp, **BRIEF), tmp_path / "new" / f"lamp.{suffix}"
    result = canter.evaluate(agent, episodes=1, seed=3, video=path)
    assert result == canter.evaluate(agent, episodes=1, seed=3)
    assert read(path)[:, 100, 100, 0] == pytest.approx(20 * np.arange(result["return"] + 1), abs=3)


@pytest.mark.parametrize("suffix", ["mp4", "gif"])
def test_frames_are_not_kept_in_memory(tmp_path, suffix):
    tracemalloc.start()
    write_video((np.full((256, 256, 3), time, np.uint8) for time in range(100)), tmp_path / f"v.{suffix}", 30)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * 256 * 256 * 3


@pytest.mark.parametrize("env", ["tests.toy_tasks:Match", "tests.toy_tasks:ArrayMatch"])
def test_an_env_that_cannot_render_says_so(train, tmp_path, env):
    with pytest.raises(UsageError, match="cannot render"):
        canter.evaluate(train("a2c", env, **BRIEF), video=tmp_path / "v.gif")
    assert not (tmp_path / "v.gif").exists()


def test_mistakes_are_named_before_the_run_is_read(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match=r"\.mp4 or \.gif"):
        canter.evaluate("no such run", video=tmp_path / "v.avi")
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(UsageError, match="'video' extra"):
        canter.evaluate("no such run", video=tmp_path / "v.mp4")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "needs", "env_args"),
    [("CartPole-v1", "pygame", {}), ("ALE/Breakout-v5", "ale_py", {"max_num_frames_per_episode": 200})],
)
def test_real_envs_are_filmed_without_a_display(train, tmp_path, monkeypatch, env, needs, env_args):
    pytest.importorskip(needs)
    monkeypatch.delenv("DISPLAY", raising=False)
    agent, before = train("a2c", env, env_args=env_args, **BRIEF), os.environ.get("SDL_VIDEODRIVER")
    canter.evaluate(agent, episodes=1, video=tmp_path / "v.mp4")
    frames = read(tmp_path / "v.mp4")
    assert len(frames) > 5
    assert (frames[0] != frames[-1]).any()
    assert os.environ.get("SDL_VIDEODRIVER") == before


class Thrifty(Lamp):
    """Like highway-env, it draws nothing for SDL's dummy driver."""

    def render(self):
        return super().render() * (os.environ.get("SDL_VIDEODRIVER") != "dummy")


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere there is always a display.")
def test_a_film_is_black_only_by_the_users_choice_and_with_a_warning(train, tmp_path, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    agent, path = train("a2c", Thrifty, **BRIEF), tmp_path / "road.gif"
    canter.evaluate(agent, episodes=1, video=path)
    assert read(path)[-1].min() > 30
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with pytest.warns(UserWarning, match="nothing but black"):
        canter.evaluate(agent, episodes=1, video=path)
