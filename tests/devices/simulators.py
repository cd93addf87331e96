"""Imitations of what Isaac Lab and ManiSkill document of their envs, on a task whose every step can be checked."""

import gymnasium
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv


class Counting:
    """Observes its row, its episode and its step. Even rows terminate at step 3, and odd ones are cut at step 5.

    The reward is the step. Like a real simulator, it refills the same tensors, and scales its action in place.
    """

    single_action_space = spaces.Box(-2, 2, (2,))
    space = spaces.Box(0, 1000, (3,))

    def __init__(self, num_envs=4, device="cpu", discrete=False):
        self.num_envs, self.device = num_envs, device
        self.now, self.reward = torch.zeros(num_envs, 3, device=device), torch.zeros(num_envs, device=device)
        self.now[:, 0] = torch.arange(num_envs, device=device)
        if discrete:
            self.single_action_space = spaces.Discrete(3)

    def start(self):
        self.now[:, 1:].zero_()
        return self.now

    def advance(self, action):
        assert action.device == self.now.device
        assert action.shape == (self.num_envs, *self.single_action_space.shape)
        action *= 100
        self.now[:, 2] += 1
        step, last = self.reward.copy_(self.now[:, 2]), self.now.clone()
        terminated, truncated = (self.now[:, 0] % 2 == 0) & (step == 3), step == 5
        done = terminated | truncated
        self.now[:, 1] += done
        self.now[:, 2] *= ~done
        return last, terminated, truncated


class LikeIsaacLab(Counting, gymnasium.Env):
    """Its observations come in groups, and it does not tell an episode's last one."""

    single_observation_space = spaces.Dict(policy=Counting.space, critic=Counting.space)
    max_episode_length = 5

    def reset(self, *, seed=None, options=None):
        return {"policy": self.start(), "critic": -self.now}, {}

    def step(self, action):
        _, *flags = self.advance(action)
        return {"policy": self.now, "critic": -self.now}, self.reward, *flags, {"log": {"rate": 0.5}}


class LikeManiSkill(Counting, VectorEnv):
    """Its info holds the last observations of all rows."""

    single_observation_space = Counting.space
    max_episode_steps = 5

    def reset(self, *, seed=None, options=None):
        return self.start(), {}

    def step(self, action):
        last, terminated, truncated = self.advance(action)
        info = {"final_observation": last, "final_info": {"success": terminated, "steps": last[:, 2]}}
        return self.now, self.reward, terminated, truncated, info
