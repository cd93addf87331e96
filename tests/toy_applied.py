"""Envs as an applied team has them: with figures in `info`, a difficulty to set, and goals."""

import gymnasium
import numpy as np
from gymnasium import spaces

from canter.envs import KernelEnv


class Corridor(gymnasium.Env):
    """Walk right to the end at `length`. A new `wind` blows at once, and a new `length` counts from a reset."""

    observation_space, action_space = spaces.Box(-99, 99, (2,)), spaces.Discrete(2)

    def __init__(self, length=3, limit=8):
        self.length, self.limit, self.wind = length, limit, 0.0

    def lengthen(self, by=1):
        self.length += by
        return self.length

    def draw_limit(self):
        self.limit = int(self.np_random.integers(4, 12))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps, self.end = float(self.np_random.integers(2)), 0, self.length
        return np.float32([self.place, self.end]), {}

    def step(self, action):
        self.place, self.steps = self.place + 2 * action - 1 + self.wind, self.steps + 1
        arrived = bool(self.place >= self.end)
        info = {"is_success": arrived, "steps": self.steps, "costs": {"end": self.end}, "name": "hall"}
        return np.float32([self.place, self.end]), float(arrived), arrived, self.steps >= self.limit, info


class CompiledCorridor(KernelEnv):
    observation_space, action_space, max_episode_steps = spaces.Box(-99, 99, (1,)), spaces.Discrete(2), 4

    def __init__(self):
        self.pay, self.count = 0.0, 1

    def raise_pay(self, by):
        self.pay += by
        return self.pay

    def reset(self):
        return self.np_random.random()

    def step(self, action):
        return self.np_random.random(), self.pay * self.count, False


class Bonus(gymnasium.RewardWrapper):
    def __init__(self, env, amount=1.0, times=1, label=""):
        super().__init__(env)
        self.amount, self.times, self.label = amount, times, label

    def reward(self, reward):
        return reward * self.times + self.amount


class Echo(gymnasium.Env):
    """Pays for naming the sign that was shown two steps ago."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = []
        return self._show(), {}

    def step(self, action):
        reward = float(len(self.shown) > 2 and action == (self.shown[-3] > 0))
        return self._show(), reward, False, len(self.shown) > 12, {}

    def _show(self):
        self.shown.append(self.np_random.choice([-1, 1]))
        return np.float32(self.shown[-1:])


class BitFlipping(gymnasium.Env):
    """From Andrychowicz et al. (2017). Its rules judge one goal at a time unless `vectorized`."""

    def __init__(self, bits=6, vectorized=True, fixed_goal=False, as_choices=False):
        goal = spaces.MultiDiscrete([2] * bits) if as_choices else spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(observation=goal, achieved_goal=goal, desired_goal=goal)
        self.action_space, self.dtype = spaces.Discrete(bits), goal.dtype
        self.bits, self.axis, self.fixed_goal = bits, -1 if vectorized else None, fixed_goal

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(self.axis)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(self.axis) - 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits)).astype(self.dtype)
        self.goal, self.steps = np.ones_like(self.goal) if self.fixed_goal else self.goal, 0
        return self._observe(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        arrived = bool((self.state == self.goal).all())
        return self._observe(), arrived - 1.0, arrived, self.steps >= 2 * self.bits, {"is_success": arrived}

    def _observe(self):
        return {
            "observation": self.state.copy(),
            "achieved_goal": self.state.copy(),
            "desired_goal": self.goal.copy(),
        }
