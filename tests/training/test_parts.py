"""Actions of several parts have a head and a mask for each."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensordict import TensorDict
from torch.distributions import Categorical, Normal

import canter
from canter.algorithms import PPO
from canter.core.errors import UsageError
from canter.training import Actor, CategoricalHead, OnPolicySettings, policy_head
from canter.training.networks.acting import Acting
from canter.training.spaces.interface import Interface
from tests.runs.test_drawn_spaces import run_file
from tests.runs.test_spaces import REPLAY, Slots, sampler
from tests.runs.test_training import resume, rows, stop_at_frame, weights
from tests.runs.test_users_envs import TINY
from tests.toy_tasks import Match, play

MIXED = spaces.Tuple([spaces.MultiDiscrete([3, 3, 2]), spaces.Box(-1, 1, (2,)), spaces.Discrete(4)])


@torch.no_grad()
def test_each_part_is_drawn_by_its_own_distribution_which_the_loss_sees_too():
    settings = OnPolicySettings(hidden=(16,), device="cpu", initial_log_std=-0.5)
    interface = Interface(spaces.Box(-9, 9, (4,)), MIXED, "action_mask", in_parts=True)
    actor, count = Actor(settings, interface, policy_head(settings, interface)), 20_000
    legal = torch.tensor([1, 0, 1, 1, 1, 1, 0, 0, 0, 1, 1, 1], dtype=bool)  # The third choice allows nothing.
    step = {"observation": torch.randn(4).expand(count, -1), "action_mask": legal.expand(count, -1)}
    drawn = Acting(actor, np.random.default_rng(0))(
        {key: value.numpy().copy() for key, value in step.items()}
    )
    action, seen = torch.from_numpy(drawn["action"]), actor.module().get_dist(TensorDict(step, [count]))

    *logits, mean = actor.head(step["observation"][0]).split([3, 3, 2, 4, 2])
    masks = [mask | ~mask.any() for mask in legal.split([3, 3, 2, 4])]
    choices = [
        Categorical(logits=own.where(mask, -torch.inf)) for own, mask in zip(logits, masks, strict=True)
    ]
    normal = Normal(mean, np.exp(-0.5))
    for sample in (action, seen.sample()):
        for choice, indices in zip(choices, sample.T.long(), strict=False):
            np.testing.assert_allclose(indices.bincount() / count, choice.probs, rtol=0.08)
        np.testing.assert_allclose(sample[:, 4:].std(0), normal.scale, rtol=0.03)
        np.testing.assert_allclose(sample.T.corrcoef(), np.eye(6), atol=0.03)
    expected = normal.log_prob(action[:, 4:]).sum(1)
    expected += sum(choice.log_prob(indices) for choice, indices in zip(choices, action.T, strict=False))
    for log_prob in (drawn["action_log_prob"], seen.log_prob(action)):
        np.testing.assert_allclose(log_prob, expected, atol=1e-4)
    entropy = sum(choice.entropy() for choice in choices) + normal.entropy().sum()
    np.testing.assert_allclose(seen.entropy(), entropy, rtol=1e-5)
    np.testing.assert_allclose(seen.mode[0], [*(choice.mode for choice in choices), *mean], atol=1e-6)


def test_the_policy_grows_with_the_sum_of_the_options_and_other_algorithms_say_so(train):
    env = sampler(acted=spaces.MultiDiscrete([10] * 20))
    assert canter.load(train("a2c", env, **TINY).run).policy.actor.head[-1].out_features == 200
    with pytest.raises(UsageError, match=r"10\^20 combinations.*Use ppo"):
        train("dqn", env, **REPLAY)
    with pytest.raises(UsageError, match=r"mixes discrete and continuous.*Use ppo"):
        train("sac", sampler(acted=MIXED), **REPLAY)


def test_a_head_that_cannot_give_parts_is_refused(train):
    class Joint(PPO):
        @classmethod
        def make_actor(cls, settings, interface):
            return Actor(settings, interface, CategoricalHead())

    with pytest.raises(UsageError, match="policy_head"):
        train(Joint, sampler(acted=spaces.MultiBinary(3)), **TINY)


class Order(gymnasium.Env):
    """One step: name the digit in each of twenty slots, and aim at it. One wrong digit is illegal in each slot."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Dict(aim=spaces.Box(10, 14, (1,)), slots=spaces.MultiDiscrete([10] * 20))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.digit = int(self.np_random.integers(3))
        self.legal = np.arange(10) != self.np_random.integers(3, 10, (20, 1))
        return self.digit, {"action_mask": {"slots": tuple(self.legal.astype(np.int8))}}

    def step(self, action):
        assert self.legal[range(20), action["slots"]].all()
        reward = (action["slots"] == self.digit).mean() - abs(action["aim"].item() - 11 - self.digit) / 4
        observation, info = self.reset()
        return observation, reward, True, False, info


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"recurrent": True, "memory_size": 4}, marks=pytest.mark.slow)]
)
def test_a_run_in_parts_starts_at_a_ratio_of_one_and_resumes_exactly(train, options):
    settings = TINY | options | {"lr": 1e-12, "epochs": 1}
    whole = train("ppo", Order, **settings).run
    assert [(row["clip_fraction"], round(row["kl_approx"], 4)) for row in rows(whole)] == [(0, 0)] * 2
    broken = train("ppo", Order, **settings, callback=stop_at_frame(16)).run
    resume(broken, env=Order)
    assert weights(broken) == weights(whole)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_twenty_choices_and_a_number_are_learned_by_captured_updates_and_exported(train, tmp_path, suffix):
    agent = train("ppo", Order, frames=30_000, rollout_steps=32, epochs=4, lr=3e-3)
    assert play(agent, Order()) > 0.9
    canter.export(agent, path := tmp_path / f"policy{suffix}")
    mask = np.ones((3, 200), bool)
    mask[:, :10] = np.arange(10) == 7
    aim, slots = run_file(path, [np.arange(3), mask])
    np.testing.assert_array_equal(slots, agent.act(np.arange(3), mask=mask)["slots"])
    np.testing.assert_allclose(aim[:, 0], [11, 12, 13], atol=0.3)
    assert slots[:, 0].tolist() == [7] * 3


class Pair(ParallelEnv):
    """Two agents, each in an env of its own that ends after one step."""

    metadata = {}  # noqa: RUF012
    possible_agents = ("clerk_0", "clerk_1")

    def __init__(self, make):
        self.envs = {name: make() for name in self.possible_agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.envs)
        return self.by_agent(
            env.reset(seed=seed and seed + slot) for slot, env in enumerate(self.envs.values())
        )

    def step(self, actions):
        self.agents = []
        return self.by_agent(env.step(actions[name]) for name, env in self.envs.items())

    def by_agent(self, results):
        return tuple(dict(zip(self.envs, each, strict=True)) for each in zip(*results, strict=True))


@pytest.mark.parametrize("make", [lambda: Slots("flat"), lambda: Slots("observation"), Order])
def test_a_team_takes_no_masked_choice(train, make):
    agent, env = canter.load(train("mappo", lambda: Pair(make), **TINY).run), Pair(make)
    for seed in range(10):
        observations, infos = env.reset(seed)
        masks = {name: info["action_mask"] for name, info in infos.items() if info}
        assert all(env.step(agent.act(observations, mask=masks, deterministic=False))[2].values())


@pytest.mark.slow
def test_a_team_learns_parts(train):
    agent = train("mappo", lambda: Pair(Order), frames=15_000, rollout_steps=16, epochs=4, lr=3e-3)
    assert agent.summary["return"] > 0.85


def test_a_run_that_starts_from_a_joint_head_keeps_it(train):
    class Joint(PPO):
        actions = ("discrete",)

    earlier = train(Joint, Match, **TINY, env_args={"act": "multi"}).run
    later = train("ppo", Match, **TINY, env_args={"act": "multi"}, init_from=str(earlier))
    assert later.policy.actor.head[-1].out_features == 2 * 3
