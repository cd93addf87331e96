import copy
import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torchrl.envs

from canter.core.errors import UsageError
from canter.envs import DMControlEnv, SerialEnv, check_env_specs
from canter.envs.adapters.dm_control import make_dm_control
from tests.envs.adapters.helpers import assert_equals_torchrl, assert_resumes_exactly

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("dm_control"), reason="needs dm_control"),
    pytest.mark.filterwarnings("ignore:::glfw"),
]


@pytest.mark.parametrize(
    ("domain", "task", "frame_skip"),
    [("cheetah", "run", 1), ("walker", "walk", 2), ("cartpole", "swingup", 150)],
)
def test_rollouts_equal_torchrl(domain, task, frame_skip):
    envs = (kind(domain, task, frame_skip=frame_skip) for kind in (DMControlEnv, torchrl.envs.DMControlEnv))
    data = assert_equals_torchrl(*envs, 10)
    assert data["next", "truncated"].any() == (frame_skip == 150)
    assert not data["next", "terminated"].any()


def test_every_task_steps_as_dm_control_does_to_the_last_bit():
    from dm_control import suite

    rng = np.random.default_rng(0)
    for domain, task in suite.ALL_TASKS:
        if domain == "dog" or task == "escape":  # The dog takes seconds to load; escape needs OpenGL.
            continue
        env, reference = make_dm_control(domain, task, random=5), suite.load(domain, task, {"random": 5})
        np.testing.assert_equal(env.reset()[0], reference.reset().observation)
        for _ in range(12):
            action = rng.uniform(-1, 1, env.action_space.shape)
            observation, reward, *_ = env.step(action)
            expected = reference.step(action)
            np.testing.assert_equal((observation, reward), (expected.observation, expected.reward), task)


def test_our_tolerance_is_dm_controls():
    from dm_control.utils import rewards

    from canter.envs.adapters.dm_rewards import _quick_tolerance

    ours, rng = _quick_tolerance(rewards.tolerance), np.random.default_rng(0)
    for value in (*rng.normal(0, 3, 200), 0.0, 1.0, np.inf, -np.inf, np.nan, np.ones(2)):
        for sigmoid in ("gaussian", "linear", "quadratic"):
            for arguments in (((0, 1), 2, sigmoid, 0.3), ((0, 1), 0, sigmoid), ((1, np.inf), 0.5, sigmoid)):
                with np.errstate(invalid="ignore"):
                    np.testing.assert_equal(ours(value, *arguments), rewards.tolerance(value, *arguments))


def test_the_time_limit_truncates_and_a_zero_discount_terminates():
    env = DMControlEnv("cartpole", "balance", time_limit=0.05)
    check_env_specs(env, steps=12)
    data = env.rollout(99)
    assert (len(data), data["next", "truncated"][-1], data["next", "terminated"].any()) == (5, True, False)
    env.task.get_termination = lambda physics: 0.0 if physics.time() > 0.025 else None
    data = env.rollout(99)
    assert (len(data), data["next", "terminated"][-1], data["next", "truncated"].any()) == (3, True, False)


@pytest.mark.parametrize(("domain", "task"), [("cheetah", "run"), ("point_mass", "hard"), ("fish", "swim")])
def test_a_saved_episode_goes_on_exactly(domain, task):
    assert_resumes_exactly(lambda: DMControlEnv(domain, task, time_limit=0.4), 47, 50)


def test_a_batch_has_its_own_streams_and_keeps_float64():
    make = lambda: SerialEnv(2, lambda: DMControlEnv("pendulum", "swingup", time_limit=0.2))  # noqa: E731
    env = make()
    env.set_seed(2**40)
    data = env.rollout(2)
    assert data["next", "reward"].dtype == torch.float64
    assert not torch.equal(*data["orientation"])
    assert_resumes_exactly(make, 13, 20)


def test_a_copy_has_its_own_physics():
    env = make_dm_control("pendulum", "swingup")
    env.reset(seed=0)
    env.step(np.ones(1))
    twin = copy.deepcopy(env)
    np.testing.assert_equal(twin.step(np.ones(1)), env.step(np.ones(1)))


def test_unstable_physics_raises_as_in_dm_control(tmp_path, monkeypatch):
    from dm_control.rl.control import PhysicsError

    monkeypatch.chdir(tmp_path)  # MuJoCo may write a log file.
    env = DMControlEnv("pendulum", "swingup")
    with pytest.raises(PhysicsError, match="BADCTRL"):
        env.step(env.reset().set("action", torch.tensor([np.nan])))


def test_mistakes_are_named():
    with pytest.raises(UsageError, match="Did you mean cheetah"):
        DMControlEnv("cheeta", "run")
    with pytest.raises(UsageError, match="Its tasks are stand, walk, run"):
        DMControlEnv("walker", "fly")
    with pytest.raises(TypeError, match="takes no argument 'speed'"):
        DMControlEnv("cheetah", "run", speed=2)
    with pytest.raises(UsageError, match="Reset the env"):
        DMControlEnv("pendulum", "swingup").rand_step()


PIXELS = """
import sys
import torchrl.envs  # Before EGL, whose LLVM would clash with that of triton.
try:
    from dm_control import suite
    suite.load("cartpole", "balance").physics.render()
except Exception:
    sys.exit(77)
from canter.envs import DMControlEnv
from tests.envs.adapters.helpers import assert_equals_torchrl
for arguments in ({}, {"pixels_only": True}):
    kinds = (DMControlEnv, torchrl.envs.DMControlEnv)
    assert_equals_torchrl(*(kind("cartpole", "balance", from_pixels=True, **arguments) for kind in kinds), 2)
"""


def test_pixels_equal_torchrl(pytestconfig):
    # dm_control chooses its renderer when it is first imported.
    variables = {**os.environ, "MUJOCO_GL": "egl"}
    command = [sys.executable, "-c", PIXELS]
    result = subprocess.run(command, env=variables, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    if result.returncode == 77:
        pytest.skip("needs EGL")
    assert result.returncode == 0, result.stderr
