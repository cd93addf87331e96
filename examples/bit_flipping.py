"""A goal env: `canter train dqn examples.bit_flipping:BitFlipping --her`."""

import gymnasium
from gymnasium import spaces

import canter


class BitFlipping(gymnasium.Env):
    """Flip one bit a step until all match the goal (Andrychowicz et al., 2017). Chance alone hardly ever gets there."""

    def __init__(self, bits=16):
        pattern = spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(achieved_goal=pattern, desired_goal=pattern)
        self.action_space, self.max_episode_steps = spaces.Discrete(bits), 2 * bits

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype="int8")
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.bits[action] ^= 1
        self.steps += 1
        arrived = bool((self.bits == self.goal).all())
        is_late = self.steps >= self.max_episode_steps
        return self._observe(), arrived - 1.0, arrived, is_late, {"is_success": arrived}

    def _observe(self):
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal.copy()}


if __name__ == "__main__":
    print(canter.train("dqn", BitFlipping, her=True, frames=30_000, hidden=[128, 128], num_envs=4))
