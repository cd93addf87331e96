"""A lone Gymnasium env's observation is not copied, so it may be any kind of view."""

import gymnasium
import numpy as np
import pytest

from canter.collectors import Collector
from canter.envs import CatFrames, GrayScale, GymWrapper, Resize, ToTensorImage, TransformedEnv, VecNorm
from tests.collectors.common import gaussian_actor, take
from tests.toy_envs import assert_same

IMAGE = gymnasium.spaces.Box(0, 255, (6, 6, 3), np.uint8)
VECTOR = gymnasium.spaces.Box(0, 255, (3,), np.float32)


class Flipped(gymnasium.Env):
    """Refills one array and gives it upside down, as renderers do."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, space, copies):
        self.observation_space, self.copies = space, copies
        self.frame = np.zeros(space.shape, space.dtype)

    def observe(self):
        self.frame[:] = self.np_random.integers(256, size=self.frame.shape)
        return self.frame[::-1].copy() if self.copies else self.frame[::-1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), self.np_random.random(), self.np_random.random() < 0.3, False, {}


@pytest.mark.parametrize(
    ("space", "transforms"),
    [
        (VECTOR, []),
        (VECTOR, [VecNorm()]),
        (IMAGE, []),
        (IMAGE, [Resize(3, 2)]),
        (IMAGE, [CatFrames(2, -1)]),
        (IMAGE, [ToTensorImage(), GrayScale(), Resize(3, 3)]),
    ],
)
def test_a_flipped_and_refilled_observation_gives_what_a_copy_does(space, transforms):
    policy, batches = gaussian_actor() if space is VECTOR else None, []
    for copies in (True, False):
        env = TransformedEnv(GymWrapper(Flipped(space, copies)))
        for transform in transforms:
            env.append_transform(transform.clone())
        collector = Collector(env, policy, frames_per_batch=10)
        collector.set_seed(0)
        take(collector)
        collector.load_state_dict(collector.state_dict())
        batches.append(take(collector))
    assert_same(*batches)
