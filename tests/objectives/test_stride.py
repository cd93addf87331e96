"""stride's losses and bins, beside slow loops over the rows."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn

from canter.core.errors import UsageError
from canter.modules import MLP, ProbabilisticActor, TanhNormal, ValueBins, ValueOperator
from canter.objectives import DiscreteStrideLoss, SoftUpdate, StrideLoss

ROWS, BINS, GAMMA = 7, 12, 0.9


@given(st.floats(-0.3, 0.3), st.integers(32, 101), st.floats(0.1, 1e4), st.floats(0.5, 6))
def test_the_mean_of_a_values_probabilities_is_that_value(share, count, limit, curvature):
    bins, value = ValueBins(count, limit, curvature), torch.tensor(share * limit)
    chances = bins.probabilities(value)
    assert chances.sum().item() == pytest.approx(1)
    assert chances.min() > torch.finfo().tiny
    assert bins(chances.log()).item() == pytest.approx(value.item(), rel=2e-3, abs=1e-5 * limit)


def test_values_past_the_limit_count_as_the_limit_and_keep_their_order():
    bins = ValueBins(limit=2)
    means = bins(bins.probabilities(torch.tensor([-1e30, -2, -1.9, 0.5, 1.9, 2, math.inf])).log())
    assert (means.diff() > 0).tolist() == [False, True, True, True, True, False]
    assert 1.7 < means[-1] == pytest.approx(-means[0])
    assert means[-1] < 2


def batch_with(action):
    following = {
        "observation": torch.randn(ROWS, 3),
        "reward": 0.3 * torch.randn(ROWS, 1),
        "terminated": torch.arange(ROWS)[:, None] % 3 == 0,
        "done": torch.arange(ROWS)[:, None] % 3 < 2,
    }
    steps, weights = torch.arange(ROWS) % 2 + 1, torch.rand(ROWS)
    entries = {"observation": torch.randn(ROWS, 3), "action": action, "next": following}
    return TensorDict(entries | {"steps_to_next_obs": steps, "priority_weight": weights}, [ROWS])


def backup(row, value):
    discount = 0 if row["next", "terminated"] else GAMMA ** row["steps_to_next_obs"]
    return row["next", "reward"][0] + discount * value


def move_away_from_the_targets(loss):
    with torch.no_grad():
        for weight in loss.parameters():
            weight += 0.3 * torch.randn_like(weight)


def continuous_loss(outputs=BINS, **options):
    layers = nn.Sequential(MLP(3, 4, num_cells=[8]), NormalParamExtractor())
    parameters = TensorDictModule(layers, ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(parameters, ["loc", "scale"], distribution_class=TanhNormal)
    critics = [ValueOperator(MLP(5, outputs, num_cells=[8]), ["observation", "action"]) for _ in range(3)]
    return StrideLoss(actor, critics, bins=ValueBins(BINS), **options).make_value_estimator(gamma=GAMMA)


@pytest.mark.parametrize("pessimism", [0, 0.3, 1])
def test_the_continuous_loss_is_its_formula(pessimism):
    loss, batch = continuous_loss(pessimism=pessimism, alpha_init=0.2), batch_with(torch.rand(ROWS, 2))
    move_away_from_the_targets(loss)
    torch.manual_seed(1)
    terms = loss(batch)
    torch.manual_seed(1)
    policies = [loss.actor_network.get_dist(step.copy()) for step in (batch["next"], batch)]
    then, now = actions = [policy.rsample() for policy in policies]
    log_then, log_now = (policy.log_prob(each) for policy, each in zip(policies, actions, strict=True))

    def logits(critics, step, action):
        return [critic.module(step["observation"], action) for critic in critics.members]

    def q(*arguments):
        values = [each.softmax(0) @ loss.bins.centres for each in logits(*arguments)]
        return pessimism * min(values) + (1 - pessimism) * sum(values) / 3

    of_critics = of_actor = 0
    for i, row in enumerate(batch):
        wanted = loss.bins.probabilities(backup(row, q(loss.target_qvalue_network, row["next"], then[i])))
        weight = row["priority_weight"] / ROWS
        for each in logits(loss.qvalue_network, row, row["action"]):
            of_critics += weight * nn.functional.cross_entropy(each, wanted)
        of_actor += weight * (loss.alpha * log_now[i] - q(loss.qvalue_network, row, now[i]))
    goal = torch.distributions.Normal(0, 0.15).entropy() * 2
    torch.testing.assert_close(loss.target_entropy, goal)
    expected = [of_critics, of_actor, -loss.log_alpha * (log_then.mean() + goal)]
    torch.testing.assert_close([terms[f"loss_{name}"] for name in ("qvalue", "actor", "alpha")], expected)


def test_each_term_trains_its_own_network_and_the_targets_follow():
    loss = continuous_loss()
    terms = loss(batch_with(torch.rand(ROWS, 2)))
    owners = {"actor": "actor_network", "qvalue": "qvalue_network", "alpha": "log_alpha"}
    names, weights = zip(*loss.named_parameters(), strict=True)
    for term, owner in owners.items():
        found = torch.autograd.grad(terms[f"loss_{term}"], weights, allow_unused=True, retain_graph=True)
        assert [each is not None for each in found] == [name.startswith(owner) for name in names]
    move_away_from_the_targets(loss)
    SoftUpdate(loss, tau=1).step()
    torch.testing.assert_close(loss.target_qvalue_network.state_dict(), loss.qvalue_network.state_dict())


@pytest.mark.parametrize("masked", [False, True])
def test_the_discrete_loss_is_double_q_learning_among_legal_actions(masked):
    network = TensorDictModule(MLP(3, (4, BINS), num_cells=[8]), ["observation"], ["action_logits"])
    loss = DiscreteStrideLoss(network, bins=ValueBins(BINS)).make_value_estimator(gamma=GAMMA)
    batch, legal = batch_with(torch.randint(4, (ROWS,))), torch.eye(4, dtype=bool)[torch.arange(ROWS) % 4]
    if masked:
        batch["next", "action_mask"] = ~legal
    move_away_from_the_targets(loss)
    terms, expected = loss(batch), 0
    for i, row in enumerate(batch):
        online, delayed = (
            each.module(row["next", "observation"]).softmax(1) @ loss.bins.centres
            for each in (network, loss.target_value_network)
        )
        best = max((a for a in range(4) if not (masked and legal[i, a])), key=online.__getitem__)
        target, logits = backup(row, delayed[best]), network.module(row["observation"])[row["action"]]
        expected += row["priority_weight"] * nn.functional.cross_entropy(
            logits, loss.bins.probabilities(target)
        )
        torch.testing.assert_close(row["td_error"], (logits.softmax(0) @ loss.bins.centres - target).abs())
    torch.testing.assert_close(terms["loss"], expected / ROWS)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"logits have shape \[7, 1\], .* call for \[7, 12\]"):
        continuous_loss(outputs=1)(batch_with(torch.rand(ROWS, 2)))
    with pytest.raises(UsageError, match="no loss_function"):
        continuous_loss(loss_function="l2")
    with pytest.raises(UsageError, match="between 0 and 1"):
        continuous_loss(pessimism=2)
    with pytest.raises(UsageError, match="a limit above 0"):
        ValueBins(limit=0)
