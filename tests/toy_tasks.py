"""Tasks that are learned in seconds, and envs that misbehave. Commands reach them as `tests.toy_tasks:NAME`."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from canter.core.specs import Bounded, Categorical
from canter.envs import ArrayEnv


class Match(gymnasium.Env):
    """One step: name the hidden digit (0, 1 or 2) that the observation shows. The best return is 1."""

    def __init__(self, observe="vector", act="discrete"):
        self.observe, self.act = observe, act
        self.observation_space = {
            "vector": spaces.Box(0, 1, (3,)),
            "badly scaled": spaces.Box(-np.inf, np.inf, (2,), np.float64),
            "discrete": spaces.Discrete(3, start=-1),
            "tuple": spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3], start=[5, 1])]),
            "dict": spaces.Dict(noise=spaces.Box(0, 1, ()), inner=spaces.Dict(digit=spaces.Discrete(3))),
            "image": spaces.Box(0, 255, (12, 12, 3), np.uint8),
            "image and vector": spaces.Dict(
                image=spaces.Box(0, 255, (12, 12), np.uint8), noise=spaces.Box(0, 1, (2,))
            ),
        }[observe]
        self.action_space = {
            "discrete": spaces.Discrete(3, start=-1),
            "multi": spaces.MultiDiscrete([2, 3]),
            "box": spaces.Box(100, 300, (1, 1)),
            "dict": spaces.Dict(aim=spaces.Box(100, 300, (1,)), idle=spaces.Box(-1, 1, (2,))),
        }[act]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.digit = int(self.np_random.integers(3))
        return self.shown(), {}

    def step(self, action):
        assert action in self.action_space
        if self.act in ("box", "dict"):
            aim = (action["aim"] if self.act == "dict" else action).item()
            reward = 1 - abs(aim - (140 + 60 * self.digit)) / 100
        else:
            reward = float((action + 1 if self.act == "discrete" else action[1]) == self.digit)
        return self.shown(), reward, True, False, {}

    def shown(self):
        digit, noise = self.digit, self.np_random.random(2, np.float32)
        image = np.zeros((12, 12, 3), np.uint8)
        image[4 * digit : 4 * digit + 4] = 255
        return {
            "vector": np.eye(3, dtype=np.float32)[digit],
            "badly scaled": np.array([5000 + digit, 1e4 * noise[0]]),
            "discrete": digit - 1,
            "tuple": (np.int8([0, 1]), np.array([5, 1 + digit])),
            "dict": {"noise": np.array(noise[0]), "inner": {"digit": digit}},
            "image": image,
            "image and vector": {"image": image[..., 0], "noise": noise},
        }[self.observe]


class Recall(gymnasium.Env):
    """A cue is shown on the first step alone, and asked for on the fourth. Guessing returns 0.5."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.time += 1
        ended = self.time == 4
        return np.float32([0, self.time == 3]), float(ended and action == self.cue), ended, False, {}


class Forbidden(gymnasium.Env):
    """Higher actions pay more, but one at random is illegal, and raises. The best mean return is 11/4."""

    action_space = spaces.Discrete(4)

    def __init__(self, mask_in="info"):
        self.mask_in = mask_in
        self.observation_space = spaces.Box(0, 1, (1,))
        if mask_in == "observation":
            self.observation_space = spaces.Dict(
                observation=self.observation_space, action_mask=spaces.MultiBinary(4)
            )
        if mask_in == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = (np.arange(4) != self.np_random.integers(4)).astype(np.int8)
        observation = np.zeros(1, np.float32)
        if self.mask_in == "observation":
            observation = {"observation": observation, "action_mask": self.mask}
        return observation, {"action_mask": self.mask} if self.mask_in == "info" else {}

    def step(self, action):
        assert self.mask[action]
        observation, info = self.reset()
        return observation, float(action), True, False, info


class Faulty(gymnasium.Env):
    """Goes wrong on its 50th step."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Discrete(2)

    def __init__(self, fault):
        self.fault, self.steps = fault, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.steps += 1
        fault = self.fault if self.steps == 50 else None
        observation = {"nan": np.float32([0, np.nan, 0]), "shape": np.zeros(4), "scalar": 0.0}.get(
            fault, np.zeros(3)
        )
        return observation, np.inf if fault == "reward" else 0.0, self.steps % 7 == 0, False, {}


class Unrepeatable(gymnasium.Env):
    """Its state comes from outside any seed, so no episode can be replayed."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.random.default_rng().random(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.random.default_rng().random(1, np.float32), 1.0, self.time == 7, False, {}


class ArrayMatch(ArrayEnv):
    """`Match` as a fast env."""

    def __init__(self, num_envs):
        super().__init__(num_envs, observation_spec=Bounded(0, 2, (1,)), action_spec=Categorical(3))
        self.digit = np.zeros((num_envs, 1), np.float32)

    def reset_arrays(self, mask):
        self.digit[mask, 0] = self.rng.integers(3, size=mask.sum())
        return self.digit

    def step_arrays(self, action):
        return self.digit, action == self.digit[:, 0], np.ones(self.num_envs, bool)


def make_torso(in_features):
    return torch.nn.Sequential(
        torch.nn.Linear(in_features, 16), torch.nn.LayerNorm(16), torch.nn.Dropout(0.05)
    )


def play(agent, env, episodes=60, **options):
    """The mean return by the plain Gymnasium loop."""
    total = 0.0
    for seed in range(episodes):
        (observation, info), ended = env.reset(seed=seed), False
        agent.reset()
        while not ended:
            mask = {"mask": info["action_mask"]} if "action_mask" in info else {}
            observation, reward, terminated, truncated, info = env.step(
                agent.act(observation, **mask, **options)
            )
            total, ended = total + reward, terminated or truncated
    return total / episodes
