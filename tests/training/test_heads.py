"""Each head's draws, held to the distribution that its loss sees."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

from canter.core.errors import UsageError
from canter.training import Actor, CategoricalHead, EnvSettings, GaussianHead, SquashedHead, TanhHead
from canter.training.networks.acting import Acting
from canter.training.networks.heads import QValueHead, gumbel_choice
from canter.training.networks.policy import Policy
from canter.training.spaces.interface import Interface


def make_actor(head, masked=False):
    actions = (
        spaces.Discrete(5) if isinstance(head, CategoricalHead | QValueHead) else spaces.Box(-1, 1, (5,))
    )
    interface = Interface(spaces.Box(-9, 9, (4,)), actions, "action_mask" if masked else None)
    return Actor(EnvSettings(hidden=(16,), device="cpu"), interface, head)


def observations(rows, same=False):
    observation = np.random.randn(rows, 4).astype(np.float32)
    return {"observation": observation[:1].repeat(rows, 0) if same else observation}


@torch.no_grad()
def draw(actor, record, seed=0):
    return Acting(actor, np.random.default_rng(seed))(record)


@torch.no_grad()
def distribution(actor, record):
    return actor.module().get_dist(TensorDict(record, [len(record["observation"])]))


@pytest.mark.parametrize("legal", [None, [False, True, True, False, True]])
def test_categorical_draws_follow_the_softmax(legal):
    actor, record = make_actor(CategoricalHead(), masked=bool(legal)), observations(40_000, same=True)
    logits = actor.head(torch.from_numpy(record["observation"][0])).detach()
    if legal:
        record["action_mask"] = np.tile(legal, (40_000, 1))
        logits[~torch.tensor(legal)] = -math.inf
    result = draw(actor, record)
    np.testing.assert_allclose(
        np.bincount(result["action"], minlength=5) / 40_000, logits.softmax(0), rtol=0.06
    )
    expected = distribution(actor, record).log_prob(torch.from_numpy(result["action"]))
    np.testing.assert_allclose(result["action_log_prob"], expected, atol=1e-5)
    assert (result["action"].dtype, result["action_log_prob"].dtype) == (np.int64, np.float32)


def test_extreme_draws_never_choose_an_impossible_action():
    logits = torch.tensor([-math.inf, 0.1, -1e30])
    highest = float(np.nextafter(np.float32(1), 0))
    assert gumbel_choice(logits, torch.tensor([highest, 0, highest])) == 1


@pytest.mark.parametrize("squashed", [False, True])
def test_gaussian_draws_are_independent_with_the_right_spread(squashed):
    actor, record = make_actor(SquashedHead() if squashed else GaussianHead(-0.5)), observations(20_000)
    result, normal = draw(actor, record), distribution(actor, record)
    action = torch.from_numpy(result["action"])
    noise = ((action.atanh() if squashed else action) - normal.loc) / normal.scale
    np.testing.assert_allclose(noise.mean(0), 0, atol=0.03)
    np.testing.assert_allclose(noise.T.cov(), np.eye(5), atol=0.04)
    np.testing.assert_allclose(result["action_log_prob"], normal.log_prob(action), atol=1e-4)
    assert action.dtype == torch.float32


@pytest.mark.parametrize("head", [CategoricalHead, GaussianHead, SquashedHead])
def test_the_mode_is_the_distributions_and_draws_nothing(head):
    actor, record = make_actor(head()), observations(30)
    state = torch.get_rng_state()
    action = Policy(actor._interface, actor, False)(torch.from_numpy(record["observation"]))
    torch.testing.assert_close(action, distribution(actor, record).deterministic_sample)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("head", [CategoricalHead, GaussianHead, SquashedHead, lambda: TanhHead(0.1)])
def test_the_generator_state_is_all_the_state(head):
    actor, record = make_actor(head()), observations(30)
    draw(actor, record, seed=1)
    np.testing.assert_equal(draw(actor, record), draw(actor, record))


@torch.no_grad()
def test_acting_sees_weights_that_were_replaced_later():
    actor, record = make_actor(GaussianHead()), observations(3)
    acting = Acting(actor, np.random.default_rng(0))
    acting(record)
    for weight in actor.parameters():
        weight.data = torch.full_like(weight, 0.25)
    with acting.begin({}):
        result = acting(record)
    expected = distribution(actor, record).log_prob(torch.from_numpy(result["action"]))
    np.testing.assert_allclose(result["action_log_prob"], expected, atol=1e-4)


def test_a_row_that_allows_nothing_is_left_unmasked():
    actor, record = make_actor(CategoricalHead()), observations(50)
    np.testing.assert_equal(
        draw(actor, record | {"action_mask": np.zeros((50, 5), bool)}), draw(actor, record)
    )


def test_a_head_of_the_wrong_kind_is_named():
    actor = make_actor(CategoricalHead())
    with pytest.raises(UsageError, match="GaussianHead cannot give this env's discrete"):
        Actor(EnvSettings(device="cpu"), actor._interface, GaussianHead())


def test_an_agent_explores_with_the_noise_that_it_trained_with(train):
    """Each step keeps 1 − θ of the last one's noise, which is then their correlation."""
    settings = {
        "frames": 2,
        "noise_theta": 0.2,
        "exploration_noise": 0.01,
        "backend": "torch",
        "eval_episodes": 1,
    }
    agent, still = train("ddpg", "Pendulum-v1", **settings), np.zeros((2000, 3))
    noise = np.array([agent.act(still, deterministic=False) for _ in range(30)])[..., 0] - agent.act(still[0])
    assert np.corrcoef(noise[-1], noise[-2])[0, 1] == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize(
    ("mask", "epsilon", "expected"),
    [
        (None, 0.0, [0, 0, 1, 0]),
        (None, 0.4, [0.1, 0.1, 0.7, 0.1]),
        ([1, 1, 0, 1], 0.3, [0.1, 0.8, 0, 0.1]),
        ([0, 1, 0, 1], 1.0, [0, 0.5, 0, 0.5]),
        ([0, 0, 0, 0], 1.0, [0.25] * 4),
    ],
)
def test_epsilon_greedy_spreads_over_the_legal_actions(mask, epsilon, expected):
    head, step = QValueHead(epsilon), {"random": torch.rand(20_000, 5)}
    head._actions = 4
    if mask is not None:
        step["action_mask"] = torch.tensor(mask, dtype=torch.bool).expand(20_000, 4)
    shares = (
        head._draw(torch.tensor([0.0, 2, 3, 1]).expand(20_000, 4), step)["action"].bincount(minlength=4)
        / 20_000
    )
    np.testing.assert_allclose(shares, expected, rtol=0.06)
