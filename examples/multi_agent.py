"""MAPPO from canter's parts, on a small PettingZoo env. Run it as `python examples/multi_agent.py`."""

from typing import ClassVar

import numpy as np
import pettingzoo
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule

from canter.collectors import Collector
from canter.envs import PettingZooWrapper, SerialEnv
from canter.modules import MultiAgentMLP, ProbabilisticActor
from canter.objectives import ClipPPOLoss
from canter.objectives.value import GAE


class Meet(pettingzoo.ParallelEnv):
    """Three walkers on a line see only their own place. All pay for the distance between the outer two."""

    metadata: ClassVar = {}
    possible_agents: ClassVar = ["walker_0", "walker_1", "walker_2"]
    rng = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Box(-2, 2, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3)  # Left, stay or right.

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.time, self.places = self.possible_agents, 0, self.rng.uniform(-1, 1, (3, 1))
        return dict(zip(self.agents, self.places, strict=True)), self.each({})

    def step(self, actions):
        self.places = (self.places + [[0.3 * (actions[agent] - 1)] for agent in self.agents]).clip(-2, 2)
        self.time += 1
        observations, over = dict(zip(self.agents, self.places, strict=True)), self.time == 10
        self.agents = [] if over else self.agents
        return observations, self.each(-np.ptp(self.places)), self.each(False), self.each(over), self.each({})

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)


def main(frames: int = 8_000) -> float:
    """Train, and return the mean score of 100 deterministic episodes. Standing still gets about -10."""
    torch.manual_seed(0)
    observation, action, value = (("walker", name) for name in ("observation", "action", "state_value"))
    logits, log_prob = ("walker", "logits"), ("walker", "action_log_prob")

    def network(outputs: int, centralized: bool) -> MultiAgentMLP:
        return MultiAgentMLP(1, outputs, 3, centralized=centralized, share_params=True, num_cells=[32, 32])

    policy = ProbabilisticActor(
        TensorDictModule(network(3, centralized=False), [observation], [logits]),
        {"logits": logits},
        out_keys=[action],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
        log_prob_key=log_prob,
    )
    critic = TensorDictModule(network(1, centralized=True), [observation], [value])

    keys = {name: ("walker", name) for name in ("reward", "done", "terminated", "advantage", "value_target")}
    advantage = GAE(gamma=0.8, lmbda=0.8, value_network=critic)
    advantage.set_keys(value=value, **keys)
    loss = ClipPPOLoss(policy, critic)
    loss.set_keys(value=value, action=action, sample_log_prob=log_prob, **keys)
    optimizer = torch.optim.Adam(loss.parameters(), lr=3e-3)

    envs = SerialEnv(10, lambda: PettingZooWrapper(Meet()))
    with Collector(envs, policy, frames_per_batch=400, total_frames=frames) as collector:
        collector.set_seed(0)
        for batch in collector:
            steps = advantage(batch).reshape(-1)
            for _ in range(4):
                for rows in torch.randperm(len(steps)).split(100):
                    terms = loss(steps[rows])
                    optimizer.zero_grad()
                    (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                    optimizer.step()

    with SerialEnv(100, lambda: PettingZooWrapper(Meet())) as envs:
        envs.set_seed(1)
        return envs.rollout(10, policy)["next", "walker", "reward"].sum(1).mean().item()


if __name__ == "__main__":
    print(f"return: {main():.1f}")
