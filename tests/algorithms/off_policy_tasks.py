"""Toy tasks for the off-policy algorithms."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Delayed(gymnasium.Env):
    """Two steps. The second pays up to 1 for a first action that matched the cue, so values must bootstrap.

    Choices are 0, 1 and a 2 that a mask forbids; continuous actions lie in [10, 14].
    """

    def __init__(self, discrete=True, view="vector", masked=False):
        self.discrete, self.view = discrete, view
        self.action_space = spaces.Discrete(2 + masked) if discrete else spaces.Box(10, 14, (2,))
        self.observation_space = {
            "vector": spaces.Box(-np.inf, np.inf, (2,)),
            "index": spaces.Discrete(11),
            "image": spaces.Box(0, 255, (8, 8, 3), np.uint8),
            "dict": spaces.Dict(index=spaces.Discrete(11), image=spaces.Box(0, 255, (8, 8, 3), np.uint8)),
        }[view]
        if masked:
            self.action_masks = lambda: np.array([True, True, False])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.earned = int(self.np_random.integers(2)), None
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert not self.discrete or action < 2
        if self.earned is not None:
            return self.observe(), self.earned, True, False, {}
        if self.discrete:
            self.earned = float(action == self.cue)
        else:
            self.earned = max(1 - float(np.abs(action - (11 + 2 * self.cue)).mean()) / 3, 0.0)
        return self.observe(), 0.0, False, False, {}

    def observe(self):
        index = self.cue if self.earned is None else 2 + round(8 * self.earned)
        image = np.zeros((8, 8, 3), np.uint8)
        image[index % 8, :, index // 8] = 255
        # Far from 0, and on scales a million apart.
        vector = np.array([5000 + 1000 * self.cue, 1e-3 * (-1 if self.earned is None else self.earned)], "f")
        views = {"vector": vector, "index": index, "image": image}
        return views.get(self.view, {"index": index, "image": image})
