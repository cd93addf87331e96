import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal

from canter.core.errors import UsageError
from canter.modules.kernels.draws import CategoricalActing, GaussianActing, choose
from canter.fused.adam import FusedAdam
from canter.modules.mlp import MLP


def observations(rows, same=False):
    observation = np.random.randn(rows, 4).astype(np.float32)
    return {"observation": observation[:1].repeat(rows, 0) if same else observation}


def output(actor, record):
    return actor(torch.from_numpy(record["observation"])).detach()


def make_acting(kind, actor, seed=0, **options):
    rng = np.random.default_rng(seed)
    if kind == "categorical":
        return CategoricalActing(actor, rng, **options)
    return GaussianActing(actor, nn.Parameter(torch.linspace(-1, 0.5, 5)), rng, **options)


@pytest.fixture
def actor():
    return MLP(4, 5, num_cells=[16])


@pytest.mark.parametrize("legal", [None, [False, True, True, False, True]])
def test_categorical_draws_follow_the_softmax(actor, legal):
    record = observations(40_000, same=True)
    logits = output(actor, record)[0]
    if legal:
        record["action_mask"] = np.broadcast_to(legal, (40_000, 5))
        logits[~torch.tensor(legal)] = -math.inf
    result = make_acting("categorical", actor)(record)
    shares = np.bincount(result["action"], minlength=5) / 40_000
    np.testing.assert_allclose(shares, logits.softmax(0), rtol=0.06)
    np.testing.assert_allclose(result["action_log_prob"], logits.log_softmax(0)[result["action"]], atol=1e-5)
    assert (result["action"].dtype, result["action_log_prob"].dtype) == (np.int64, np.float32)


def test_extreme_draws_never_choose_an_impossible_action():
    logits = np.tile(np.float32([5, -np.inf, 0.1, 0.3, -1e30, 9]), (2, 1))
    mask = np.tile([False, True, True, True, True, False], (2, 1))
    action, _ = choose(logits, mask, np.array([0, np.nextafter(1, 0)]))
    assert action.tolist() == [2, 3]


def test_gaussian_draws_are_independent_with_the_right_spread(actor):
    record, acting = observations(20_000), make_acting("gaussian", actor)
    result = acting(record)
    normal = Normal(output(actor, record), acting._log_std.parameter.detach().exp())
    action = torch.from_numpy(result["action"])
    noise = (action - normal.mean) / normal.stddev
    np.testing.assert_allclose(noise.mean(0), 0, atol=0.03)
    np.testing.assert_allclose(noise.T.cov(), np.eye(5), atol=0.04)
    np.testing.assert_allclose(result["action_log_prob"], normal.log_prob(action).sum(1), atol=1e-4)
    assert action.dtype == torch.float32


@pytest.mark.parametrize("kind", ["categorical", "gaussian"])
def test_the_mode_draws_nothing(actor, kind):
    record, acting = observations(30), make_acting(kind, actor, deterministic=True)
    state, out = acting.rng.bit_generator.state, output(actor, record)
    expected = out.argmax(1) if kind == "categorical" else out
    np.testing.assert_allclose(acting(record)["action"], expected, atol=1e-5)
    assert acting.rng.bit_generator.state == state


@pytest.mark.parametrize("kind", ["categorical", "gaussian"])
def test_the_generator_state_is_all_the_state(actor, kind):
    record, first, second = observations(30), make_acting(kind, actor), make_acting(kind, actor, seed=1)
    first(record)
    second.rng.bit_generator.state = first.rng.bit_generator.state
    np.testing.assert_equal(first(record), second(record))


def test_acting_sees_weights_that_an_optimiser_moved_later(actor):
    record, acting = observations(3), make_acting("gaussian", actor, deterministic=True)
    acting(record)
    FusedAdam([*actor.parameters(), acting._log_std.parameter], lr=1).weights.fill_(0.25)
    result = acting(record)
    np.testing.assert_allclose(result["action"], output(actor, record), atol=1e-5)
    np.testing.assert_allclose(result["action_log_prob"], -5 * (0.25 + math.log(2 * math.pi) / 2), rtol=1e-6)


def test_a_row_that_allows_nothing_is_left_unmasked(actor):
    record = observations(50)
    masked = record | {"action_mask": np.zeros((50, 5), bool)}
    np.testing.assert_equal(
        make_acting("categorical", actor)(masked), make_acting("categorical", actor)(record)
    )


def test_bad_inputs_are_named(actor):
    acting, record = make_acting("categorical", actor), observations(3)
    mask = np.ones((3, 5), bool)
    with pytest.raises(UsageError, match=r"bool of shape \[3, 5\]"):
        acting(record | {"action_mask": mask[:2]})
    with pytest.raises(UsageError, match="log_std must hold 5"):
        GaussianActing(actor, torch.zeros(4), acting.rng)(record)
    record["observation"][2, 0] = np.nan
    with pytest.raises(UsageError, match="logits in row 2"):
        acting(record)
