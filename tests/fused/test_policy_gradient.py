import copy
import math

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.distributions import Categorical, Independent, Normal

from canter.core.errors import UsageError
from canter.fused.adam import FusedAdam
from canter.fused.policy_gradient import FusedPolicyGradient
from canter.modules import MLP, IndependentNormal, MaskedCategorical, ProbabilisticActor, ValueOperator
from canter.objectives import ClipPPOLoss

SETTINGS = {"clip_epsilon": 0.15, "entropy_coeff": 0.05, "critic_coeff": 0.7}


class Networks(nn.Module):
    def __init__(self, kind, activation=nn.Tanh, inputs=5, actions=3, hidden=(19, 33)):
        super().__init__()
        self.actor = MLP(inputs, actions, num_cells=hidden, activation_class=activation)
        self.critic = MLP(inputs, 1, num_cells=hidden[::-1], activation_class=activation)
        self.log_std = nn.Parameter(torch.randn(actions) * 0.3) if kind == "gaussian" else None

    def distribution(self, observation, mask=None):
        out = self.actor(observation)
        if self.log_std is not None:
            return Independent(Normal(out, self.log_std.exp()), 1)
        if mask is not None:
            out = out.masked_fill(~mask & mask.any(-1, keepdim=True), -math.inf)
        return Categorical(logits=out)


def make_batch(networks, kind, size=200):
    batch = {"observation": torch.randn(size, networks.actor.in_features) * 2}
    if kind == "masked":
        batch["action_mask"] = torch.rand(size, networks.actor.out_features) < 0.5
    with torch.no_grad():
        distribution = networks.distribution(batch["observation"], batch.get("action_mask"))
        batch["action"] = distribution.sample()
        batch["action_log_prob"] = distribution.log_prob(batch["action"]) + 0.2 * torch.randn(size)
    batch["advantage"] = torch.randn(size) * 3 + 1
    batch["value_target"] = torch.randn(size)
    return {key: value.numpy() for key, value in batch.items()}


def make_learner(networks, **settings):
    optimizer = FusedAdam(networks.parameters(), 3e-3, eps=1e-5, max_grad_norm=0.5)
    return FusedPolicyGradient(
        networks.actor, networks.critic, networks.log_std, optimizer, **SETTINGS | settings
    )


def paper_loss(networks, batch, normalize_advantage):
    distribution = networks.distribution(batch["observation"], batch.get("action_mask"))
    log_ratio = distribution.log_prob(batch["action"]) - batch["action_log_prob"]
    ratio, advantage, epsilon = log_ratio.exp(), batch["advantage"], SETTINGS["clip_epsilon"]
    if normalize_advantage and len(advantage) > 1:
        advantage = (advantage - advantage.mean()) / advantage.std().clamp_min(1e-6)
    entropy = distribution.entropy().mean()
    error = networks.critic(batch["observation"])[:, 0] - batch["value_target"]
    return {
        "loss_objective": -torch.min(
            ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage
        ).mean(),
        "loss_critic": SETTINGS["critic_coeff"] * error.square().mean(),
        "loss_entropy": -SETTINGS["entropy_coeff"] * entropy,
        "entropy": entropy,
        "kl_approx": -log_ratio.mean(),
        "clip_fraction": ((ratio - 1).abs() > epsilon).float().mean(),
    }


def clip_ppo_loss(networks, batch, normalize_advantage):
    if networks.log_std is not None:
        family, keys = IndependentNormal, ["loc", "scale"]
        module = TensorDictModule(
            lambda x: (networks.actor(x), networks.log_std.exp().expand(len(x), -1)), ["observation"], keys
        )
    else:
        family, keys = Categorical, {"logits": "logits"}
        if "action_mask" in batch:
            family, keys["mask"] = MaskedCategorical, "action_mask"
        module = TensorDictModule(networks.actor, ["observation"], ["logits"])
    actor = ProbabilisticActor(module, keys, distribution_class=family, return_log_prob=True)
    options = SETTINGS | {"loss_critic_type": "l2", "normalize_advantage": normalize_advantage}
    columns = {key: batch[key][:, None] for key in ("advantage", "value_target")}
    data = TensorDict(batch | columns, [len(batch["action"])])
    return ClipPPOLoss(actor, ValueOperator(networks.critic), **options)(data)


def assert_follows_autograd(
    networks, kind, loss, normalize_advantage, row_counts=(64, 37, 1, 2, 64), change=None
):
    reference, batch = copy.deepcopy(networks), make_batch(networks, kind) | (change or {})
    learner = make_learner(networks, normalize_advantage=normalize_advantage)
    optimizer = torch.optim.Adam(reference.parameters(), 3e-3, eps=1e-5)
    pairs = list(zip(networks.parameters(), reference.parameters(), strict=True))
    untouched = copy.deepcopy(batch)
    for count in row_counts:
        rows = np.random.permutation(200)[:count]
        figures = learner.update(batch, rows)

        minibatch = {key: torch.from_numpy(value[rows]) for key, value in batch.items()}
        expected = dict(loss(reference, minibatch, normalize_advantage).items())
        optimizer.zero_grad()
        sum(value for key, value in expected.items() if key.startswith("loss")).backward()
        for ours, theirs in pairs:
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=2e-5)
        expected["grad_norm"] = nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        optimizer.step()

        assert len(figures) == 7
        assert figures == pytest.approx({key: expected[key].item() for key in figures}, rel=1e-4, abs=1e-5)
        for ours, theirs in pairs:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    np.testing.assert_equal(batch, untouched)


@pytest.mark.parametrize("normalize_advantage", [False, True])
@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
@pytest.mark.parametrize("kind", ["categorical", "masked", "gaussian"])
@pytest.mark.parametrize("loss", [paper_loss, clip_ppo_loss])
def test_updates_follow_autograd(loss, kind, activation, normalize_advantage):
    assert_follows_autograd(Networks(kind, activation), kind, loss, normalize_advantage)


@pytest.mark.parametrize("kind", ["categorical", "gaussian"])
def test_a_ratio_that_would_overflow_is_capped_as_in_the_loss(kind):
    change = {"action_log_prob": np.tile(np.float32([-1, -1000]), 100)}
    assert_follows_autograd(Networks(kind), kind, clip_ppo_loss, False, (64,), change)


@pytest.mark.parametrize("kind", ["categorical", "masked", "gaussian"])
@pytest.mark.parametrize(
    ("inputs", "actions", "hidden"), [(1, 1, (1,)), (4, 2, (64, 64)), (17, 18, ()), (3, 6, (7, 1, 9))]
)
def test_updates_follow_autograd_at_any_size(kind, inputs, actions, hidden):
    assert_follows_autograd(Networks(kind, nn.Tanh, inputs, actions, hidden), kind, paper_loss, True)


def test_entropy_loss_of_two_equally_likely_actions():
    networks = Networks("categorical", actions=2)
    nn.init.zeros_(networks.actor[-1].weight), nn.init.zeros_(networks.actor[-1].bias)
    batch = make_batch(networks, "categorical") | {"advantage": np.zeros(200, np.float32)}
    learner = make_learner(networks, normalize_advantage=True)
    learner.entropy_coeff = 0.1
    figures = learner.update(batch, np.arange(200))
    assert figures["loss_entropy"] == pytest.approx(-0.0693, abs=1e-4)
    assert figures["loss_objective"] == 0


def test_settings_can_be_changed_between_updates():
    networks = Networks("categorical")
    learner, batch = make_learner(networks), make_batch(networks, "categorical")
    assert learner.update(batch, np.arange(200))["clip_fraction"] > 0.2
    learner.clip_epsilon, learner.critic_coeff, learner.entropy_coeff = 100, 0, 0
    figures = learner.update(batch, np.arange(200))
    assert figures["clip_fraction"] == figures["loss_critic"] == figures["loss_entropy"] == 0


def test_columns_may_be_strided_float64_or_end_in_a_dimension_of_one():
    networks = Networks("masked")
    twin, batch = copy.deepcopy(networks), make_batch(networks, "masked")
    other = {key: np.asfortranarray(value) for key, value in batch.items()}
    other["advantage"] = np.stack([batch["advantage"]] * 2, 1).astype(np.float64)[:, :1]
    other["action"] = batch["action"].astype(np.int32)[:, None]
    rows = np.arange(0, 200, 3)
    assert make_learner(networks).update(batch, rows) == make_learner(twin).update(other, rows)


@pytest.mark.parametrize("kind", ["categorical", "gaussian"])
@pytest.mark.parametrize("key", ["observation", "action_log_prob", "advantage", "value_target"])
def test_nan_reaches_the_figures(kind, key):
    networks = Networks(kind)
    batch = make_batch(networks, kind)
    batch[key][7] = np.nan
    figures = make_learner(networks, normalize_advantage=True).update(batch, np.arange(20))
    assert math.isnan(figures["loss_objective"] + figures["loss_critic"])
    assert math.isnan(figures["grad_norm"])


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("categorical", {"action": np.full(200, 3)}, "action 3"),
        ("categorical", {"action": np.full(200, -1)}, "action -1"),
        ("categorical", {"action": np.zeros((200, 3), np.int64)}, "one-hot"),
        ("categorical", {"action": np.zeros(200, np.float32)}, "integer"),
        (
            "categorical",
            {"action": np.full(200, 1), "action_mask": np.tile([True, False, True], (200, 1))},
            "forbids",
        ),
        ("categorical", {"action_mask": np.ones((200, 2), bool)}, "action_mask must"),
        ("categorical", {"advantage": np.zeros((200, 2), np.float32)}, "advantage"),
        ("categorical", {"advantage": torch.zeros(200)}, "NumPy"),
        ("categorical", {"value_target": np.zeros(100, np.float32)}, "value_target"),
        ("categorical", {"observation": np.zeros((200, 5))}, "float64"),
        ("gaussian", {"action": np.zeros((200, 2), np.float32)}, "Gaussian"),
        ("gaussian", {"action_mask": np.ones((200, 3), bool)}, "a mask"),
    ],
)
def test_a_bad_batch_is_named_and_changes_nothing(kind, change, message):
    networks = Networks(kind)
    learner = make_learner(networks)
    before = learner.optimizer.weights.clone()
    with pytest.raises(UsageError, match=message):
        learner.update(make_batch(networks, kind) | change, np.arange(8))
    assert torch.equal(learner.optimizer.weights, before)
    assert learner.optimizer.steps == 0


def test_missing_keys_and_bad_rows_are_refused():
    networks = Networks("categorical")
    learner, batch = make_learner(networks), make_batch(networks, "categorical")
    for rows in (np.arange(0), np.ones(200, bool), np.zeros((2, 2), int)):
        with pytest.raises(UsageError, match="rows"):
            learner.update(batch, rows)
    with pytest.raises(IndexError):
        learner.update(batch, np.array([200]))
    del batch["advantage"]
    with pytest.raises(UsageError, match=r"lacks \['advantage'\]"):
        learner.update(batch, np.arange(8))


def test_networks_that_would_train_wrongly_are_refused():
    networks = Networks("gaussian")
    with pytest.raises(UsageError, match="log_std"):
        FusedPolicyGradient(
            networks.actor, networks.critic, networks.log_std, FusedAdam(networks.actor.parameters(), 1)
        )
    with pytest.raises(UsageError, match="one value"):
        FusedPolicyGradient(
            networks.critic, networks.actor, networks.log_std, FusedAdam(networks.parameters(), 1)
        )
    networks.critic = nn.Sequential(networks.actor[0], nn.Linear(19, 1))
    with pytest.raises(UsageError, match="share"):
        make_learner(networks)
