"""A batch of envs on tensors, which trains without leaving its device.

canter train ppo examples.torch_pendulum:TorchPendulum --env-args device=cuda --num-envs 1024 --rollout-steps 16
"""

import math

import gymnasium
import torch
from gymnasium import spaces

import canter


class TorchPendulum(gymnasium.Env):
    """Pendulum-v1. As in Isaac Lab and ManiSkill, a row that ends is reset within the same step."""

    single_observation_space, single_action_space = spaces.Box(-8, 8, (3,)), spaces.Box(-2, 2, (1,))
    max_episode_steps = 200

    def __init__(self, num_envs=1, device="cpu"):
        self.num_envs, self.device = num_envs, device

    def reset(self, *, seed=None, options=None):
        # It draws from torch's global generator, which a run seeds and saves.
        self.angle, self.speed = self._start()
        self.steps = torch.zeros(self.num_envs, device=self.device)
        return self._observe(), {}

    def step(self, action):
        torque, angle = action[:, 0].clamp(-2, 2), (self.angle + math.pi) % (2 * math.pi) - math.pi
        reward = -(angle**2 + 0.1 * self.speed**2 + 0.001 * torque**2)
        self.speed = (self.speed + (15 * angle.sin() + 3 * torque) * 0.05).clamp(-8, 8)
        self.angle, self.steps = angle + self.speed * 0.05, self.steps + 1
        truncated = self.steps >= self.max_episode_steps
        info = {"final_observation": self._observe(), "final_info": {"is_success": angle.abs() < 0.2}}
        # Every row draws a start and few take it, since asking which rows have ended would wait for the device.
        angle, speed = self._start()
        self.angle, self.speed = angle.where(truncated, self.angle), speed.where(truncated, self.speed)
        self.steps = self.steps * ~truncated
        return self._observe(), reward, torch.zeros_like(truncated), truncated, info

    def state_dict(self):
        """With this and `load_state_dict`, a resumed run goes on in mid-episode."""
        return {"angle": self.angle, "speed": self.speed, "steps": self.steps}

    def load_state_dict(self, state):
        vars(self).update({name: tensor.to(self.device) for name, tensor in state.items()})

    def _start(self):
        uniform = 2 * torch.rand(2, self.num_envs, device=self.device) - 1
        return math.pi * uniform[0], uniform[1]

    def _observe(self):
        return torch.stack([self.angle.cos(), self.angle.sin(), self.speed], 1)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(
        canter.train(
            "ppo", TorchPendulum, env_args={"device": device}, frames=300_000, num_envs=64, gamma=0.95
        )
    )
