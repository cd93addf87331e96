"""Small PettingZoo envs whose right results are known."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Counters(ParallelEnv):
    """Each agent observes the time plus 1, and earns 1 a step until it ends or 4 steps are over.

    `ends` gives an agent's last step and how it ends, and `joins` the step after which it appears.
    """

    metadata: ClassVar = {}

    def __init__(self, agents=("red_0", "red_1", "blue"), ends=None, joins=None, mask=None, choice=False):
        self.possible_agents, self.ends, self.joins = list(agents), ends or {}, joins or {}
        self.mask, self.choice, self.taken = mask, choice, []

    def observation_space(self, agent):
        own = spaces.Discrete(9) if self.choice else spaces.Box(0, 9, (2,))
        return (
            spaces.Dict(observation=own, action_mask=spaces.MultiBinary(3)) if self.mask == "inside" else own
        )

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        own = self.time + 1 if self.choice else np.full(2, self.time + 1, np.float32)
        return {"observation": own, "action_mask": self.legal()} if self.mask == "inside" else own

    def legal(self):
        return (np.arange(3) != self.time % 3).astype(np.int8)

    def infos(self, agents):
        return {agent: {"action_mask": self.legal()} if self.mask == "info" else {} for agent in agents}

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, [agent for agent in self.possible_agents if agent not in self.joins]
        return {agent: self.observe(agent) for agent in self.agents}, self.infos(self.agents)

    def step(self, actions):
        assert list(actions) == self.agents
        assert not self.mask or all(self.legal()[action] for action in actions.values())
        self.taken.append(actions)
        self.time += 1
        agents = self.agents + [agent for agent, time in self.joins.items() if time == self.time]
        terminated = {agent: self.ends.get(agent) == (self.time, "terminated") for agent in agents}
        truncated = {
            agent: self.time == 4 or self.ends.get(agent) == (self.time, "truncated") for agent in agents
        }
        self.agents[:] = [agent for agent in agents if not (terminated[agent] or truncated[agent])]
        observations = {agent: self.observe(agent) for agent in agents}
        return observations, dict.fromkeys(agents, 1.0), terminated, truncated, self.infos(agents)


class Cues(ParallelEnv):
    """Two runners earn 1 for repeating their cue, and may die. A pilot joins late, and steers to its own cue.

    A runner's last observation is not finite: nothing may read it.
    """

    metadata: ClassVar = {}
    possible_agents: ClassVar = ["runner_0", "runner_1", "pilot"]

    def __init__(self, length=5):
        self.length, self.rng = length, np.random.default_rng()

    def observation_space(self, agent):
        if agent == "pilot":
            return spaces.Box(-1, 1, (1,))
        return spaces.Dict(
            cue=spaces.Discrete(3), noise=spaces.Box(0, 1, (1,)), action_mask=spaces.MultiBinary(4)
        )

    def action_space(self, agent):
        return spaces.Box(2, 4, (1,)) if agent == "pilot" else spaces.Discrete(4, start=1)

    def observe(self, agent, dead=False):
        if agent == "pilot":
            return self.rng.uniform(-1, 1, 1).astype(np.float32)
        noise = np.float32([np.nan if dead else self.rng.random()])
        return {
            "cue": self.rng.integers(3),
            "noise": noise,
            "action_mask": np.int8([1, 1, 1, 0]) * (not dead),
        }

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.time, self.agents = 0, self.possible_agents[:2]
        self.shown = {agent: self.observe(agent) for agent in self.agents}
        return self.shown, {agent: {} for agent in self.agents}

    def reward(self, agent, action):
        assert self.action_space(agent).contains(action)
        if agent == "pilot":
            return 1 - abs(action[0] - 3 - self.shown[agent][0])
        assert action != 4
        return float(action - 1 == self.shown[agent]["cue"])

    def step(self, actions):
        self.time += 1
        agents = self.agents + ["pilot"] * (self.time == 1)
        rewards = dict.fromkeys(agents, 0.0) | {
            agent: self.reward(agent, actions[agent]) for agent in self.agents
        }
        dead = {agent: agent == "runner_1" and self.rng.random() < 0.3 for agent in agents}
        self.shown = {agent: self.observe(agent, dead[agent]) for agent in agents}
        over = self.time == self.length
        self.agents = [agent for agent in agents if not (dead[agent] or over)]
        return self.shown, rewards, dead, dict.fromkeys(agents, over), {agent: {} for agent in agents}
