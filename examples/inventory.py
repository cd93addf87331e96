"""A shop that orders stock against random demand, written once as a `KernelEnv`.

    canter train ppo examples.inventory:Inventory

canter compiles it for training. To any other library it is an ordinary Gymnasium env.
"""

import numpy as np
from gymnasium import spaces

import canter
from canter.envs import KernelEnv


class Inventory(KernelEnv):
    """Each day: order 0 to 10 units, which arrive after `lead_time` days. Demand that finds no stock is lost."""

    max_episode_steps = 100

    def __init__(self, demand=4.0, lead_time=3, capacity=40):
        self.observation_space = spaces.Box(0, 4, (1 + lead_time,))
        self.action_space = spaces.Discrete(11)
        self.demand, self.capacity = demand, capacity
        self.stock, self.on_order = 0, np.zeros(lead_time, np.int64)

    def reset(self):
        self.stock = self.np_random.integers(0, 15)
        self.on_order[:] = 0
        return self.observe()

    def step(self, action):
        self.stock = min(self.stock + self.on_order[0], self.capacity)
        for day in range(len(self.on_order) - 1):
            self.on_order[day] = self.on_order[day + 1]
        self.on_order[-1] = action
        sold = min(self.stock, self.np_random.poisson(self.demand))
        self.stock -= sold
        profit = 1.0 * sold - 0.5 * action - 0.05 * self.stock
        return self.observe(), profit, False

    def observe(self):
        return self.stock / 10, self.on_order / 10


def main(frames=200_000):
    return canter.train("ppo", Inventory, frames=frames).summary["return"]


if __name__ == "__main__":
    print(main())
