"""Known values, and transcriptions of the papers for the terms that draw noise."""

import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, TensorDictModule
from torch import nn, tensor
from torch.distributions import Categorical, Normal, kl_divergence
from torch.testing import assert_close

from canter.core.errors import UsageError
from canter.data import Bounded, Composite, MultiStep
from canter.modules import (
    Actor,
    MaskedCategorical,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)
from canter.objectives import (
    A2CLoss,
    ClipPPOLoss,
    DiscreteCQLLoss,
    DiscreteSACLoss,
    DQNLoss,
    IQLLoss,
    KLPENPPOLoss,
    ReinforceLoss,
    SACLoss,
    TD3Loss,
)
from tests.objectives.cases import batch_for, build, gradients, networks, perturb, terms


class Constant(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = nn.Parameter(tensor(value, dtype=torch.float32))

    def forward(self, observation, *_):
        return self.value.expand(len(observation), *self.value.shape)


def transitions(reward, action, terminated=None, **extra):
    rows = len(reward)
    terminated = tensor(terminated or [False] * rows)[:, None]
    following = {"reward": tensor(reward)[:, None], "done": terminated, "terminated": terminated}
    entries = {"observation": torch.zeros(rows, 1), "action": torch.as_tensor(action), **extra}
    return TensorDict({**entries, "next": {"observation": torch.zeros(rows, 1), **following}}, [rows])


def constant_q(values, **options):
    return QValueActor(Constant(values), action_space="categorical", **options)


def categorical_actor(logits, masked=False):
    module = TensorDictModule(Constant(logits), ["observation"], ["logits"])
    keys = {"logits": "logits", "mask": "action_mask"} if masked else ["logits"]
    return ProbabilisticActor(module, keys, distribution_class=MaskedCategorical if masked else Categorical)


def test_three_step_returns_stop_at_the_termination():
    batch = MultiStep(0.9, 3)(transitions([0.0, 0, 1], [0, 0, 0], [False, False, True]))
    loss = DQNLoss(constant_q([100.0, 100]), loss_function="l1", reduction="none")
    assert_close(100 - loss.make_value_estimator(gamma=0.9)(batch)["loss"], tensor([0.81, 0.9, 1]))


def test_the_loss_is_the_mean_of_weighted_errors_and_priorities_are_unweighted():
    batch = transitions([1.0, 2], [0, 0], priority_weight=tensor([1, 0.25]))
    assert DQNLoss(constant_q([0.0, 0]))(batch)["loss"] == 1
    assert batch["td_error"].tolist() == [[1], [4]]


@pytest.mark.parametrize(
    ("double", "legal", "target"),
    [(False, [1, 1, 1], 6), (True, [1, 1, 1], 2.5), (False, [0, 1, 1], 4.5), (True, [1, 0, 1], 4.5)],
)
def test_dqn_targets(double, legal, target):
    network = constant_q([10.0, 3, 7], action_mask_key="action_mask")
    loss = DQNLoss(network, double_dqn=double, loss_function="l1").make_value_estimator(gamma=0.5)
    network[0].module.value.data = tensor([1.0, 5, 2])
    batch = transitions([1.0], [0], action_mask=torch.ones(1, 3, dtype=torch.bool))
    batch["next", "action_mask"] = tensor([legal]).bool()
    assert loss(batch)["loss"] + 1 == target


@pytest.mark.parametrize("action", [[1, 0], [[1], [0]], [[0, 1], [1, 0]], [[False, True], [True, False]]])
def test_dqn_takes_a_plain_module_and_either_encoding(action):
    batch = transitions([0.0, 0], action, [True, True])
    assert DQNLoss(Constant([2.0, 3]), reduction="none")(batch)["loss"].tolist() == [9, 4]


def test_dqn_refuses_actions_in_another_encoding_than_it_was_told():
    with pytest.raises(UsageError, match="action_space"):
        DQNLoss(constant_q([0.0, 0]))(transitions([0.0, 0], [[0, 1], [1, 0]]))


def test_discrete_cql_penalty():
    loss = DiscreteCQLLoss(constant_q([0, math.log(3), 50], action_mask_key="legal"), reduction="none")
    batch = transitions([0.0, 0], [0, 1], legal=tensor([[True, True, False]] * 2))
    batch["next", "legal"] = batch["legal"]
    assert_close(loss(batch)["loss_cql"], tensor([1.3863, 0.2877]), atol=1e-4, rtol=0)


def test_td3_smooths_each_row_with_its_own_clipped_noise():
    critic = ValueOperator(lambda _, action: action, ["observation", "action"])
    loss = TD3Loss(Actor(Constant([0.0])), critic, bounds=(-1, 1))
    noise = loss(transitions([0.0] * 10_000, torch.zeros(10_000, 1)))["next_state_value"]
    assert noise.std().item() == pytest.approx(0.198, abs=0.004)
    assert noise.abs().max() == 0.5


def test_td3_keeps_smoothed_actions_inside_the_bounds_of_a_batch_of_envs():
    critic = ValueOperator(lambda _, action: action[..., 1:], ["observation", "action"])
    spec = Bounded(tensor([-1, 0.0]), tensor([1, 0.1]), (2,)).expand(8, 2)
    loss = TD3Loss(Actor(Constant([0.0, 0]), spec=spec), critic)
    values = loss(transitions([0.0] * 100, torch.zeros(100, 2)))["next_state_value"]
    assert_close(torch.stack(values.aminmax()), tensor([0, 0.1]))


def test_iql_fits_the_value_to_the_target_critics():
    critics = [ValueOperator(Constant([q]), ["observation", "action"]) for q in (2.0, 3.0)]
    loss = IQLLoss(categorical_actor([0.0, 0]), critics, ValueOperator(Constant([1.0])), expectile=0.7)
    critics[1].module.value.data.fill_(-5)
    result = loss(transitions([0.0], [1]))
    result["loss_value"].backward()
    assert_close((result["loss_value"], result["loss_actor"]), (tensor(0.7), tensor(math.e * math.log(2))))
    assert all(weight.grad is None for weight in loss.qvalue_network.parameters())


@pytest.mark.parametrize("loss_class", [A2CLoss, ClipPPOLoss])
def test_entropy_bonus_of_two_equally_likely_actions(loss_class):
    batch = transitions([0.0], [0], advantage=torch.zeros(1, 1), action_log_prob=tensor([-0.7]))
    batch["action_mask"] = tensor([[True, True, False]])
    loss = loss_class(categorical_actor([0.0, 0, 9], masked=True), entropy_coeff=0.1)
    term = loss(batch)["loss_entropy"]
    assert term.item() == pytest.approx(-0.0693, abs=1e-4)
    assert_close(gradients(term, loss.parameters())[0], torch.zeros(3))


def test_a_huge_ratio_is_clipped_without_nan():
    loss = ClipPPOLoss(categorical_actor([0.0, 0]), normalize_advantage=True)
    result = loss(transitions([0.0], [0], advantage=torch.ones(1, 1), action_log_prob=tensor([-200.0])))
    assert_close(result["loss_objective"], tensor(-1.2))
    assert not gradients(result["loss_objective"], loss.parameters())[0].any()
    assert all(value.isfinite() for value in result.values())


def test_ppo_standardises_advantages_without_the_padding():
    loss, batch = (
        build("ClipPPOLoss", normalize_advantage=True, entropy_bonus=False),
        batch_for("ClipPPOLoss"),
    )
    batch.update({key: torch.randn(5, 6, 1) for key in ("advantage", "value_target")})
    mask = torch.rand(5, 6) < 0.6
    assert_close(dict(loss(batch.clone().set(("collector", "mask"), mask))), dict(loss(batch[mask])))


def test_ppo_adds_up_the_parts_of_a_composite_action():
    keys = [("params", "move", "logits"), ("params", "fire", "logits")]
    layer = nn.Linear(1, 4)
    actor = ProbabilisticActor(
        TensorDictModule(lambda x: layer(x).chunk(2, -1), ["observation"], keys),
        ["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={"distribution_map": {"move": Categorical, "fire": Categorical}},
        return_log_prob=True,
    )
    batch = actor(TensorDict({"observation": torch.randn(5, 1), "advantage": torch.ones(5, 1)}, [5])).detach()
    loss = ClipPPOLoss(actor).set_keys(
        action=["move", "fire"], sample_log_prob=["move_log_prob", "fire_log_prob"]
    )
    batch["fire_log_prob"] = batch["fire_log_prob"] - 0.1
    result = loss(batch)
    assert_close(result["loss_objective"], -tensor(0.1).exp())
    assert_close(result["entropy"], sum(Categorical(logits=batch[key]).entropy() for key in keys).mean())


@pytest.mark.parametrize(("old_logits", "beta"), [([0.0, 0], 0.5), ([0.3, 0], 1), ([2.0, 0], 2)])
def test_the_kl_penalty_uses_beta_and_then_adapts_it(old_logits, beta):
    actor, old = categorical_actor([0.0, 0]), Categorical(logits=tensor([old_logits]))
    batch = transitions(
        [0.0], [0], advantage=torch.zeros(1, 1), logits=old.logits, action_log_prob=old.logits[:, 0]
    )
    loss = KLPENPPOLoss(actor)
    term, kl = loss(batch)["loss_objective"], kl_divergence(old, actor.get_dist(batch.clone())).mean()
    assert_close((term, gradients(term, actor.parameters())), (kl, gradients(kl, actor.parameters())))
    assert loss.beta == beta


def test_reinforce_without_a_critic():
    loss = ReinforceLoss(categorical_actor([0.0, 0]))
    assert_close(
        dict(loss(transitions([0.0], [0], advantage=tensor([[3.0]])))), {"loss_actor": 3 * tensor(2.0).log()}
    )
    with pytest.raises(KeyError, match="advantage"):
        loss(transitions([0.0], [0]))


@pytest.mark.parametrize(("envs", "shape", "expected"), [((), (3,), -3), ((), (2, 3), -6), ((8,), (3,), -3)])
def test_the_automatic_entropy_target_counts_one_rows_action(envs, shape, expected):
    spec = Bounded(-1, 1, (*envs, *shape))
    module = TensorDictModule(lambda x: (torch.ones(len(x), *shape),) * 2, ["observation"], ["loc", "scale"])
    options = {"distribution_class": TanhNormal, "distribution_kwargs": {"event_dims": len(shape)}}
    parts = (
        ProbabilisticActor(module, ["loc", "scale"], **options),
        ValueOperator(Constant([0.0]), ["observation", "action"]),
    )
    assert SACLoss(*parts, action_spec=Composite(action=spec, shape=envs)).target_entropy == expected
    loss = SACLoss(*parts, action_spec=spec)
    result = loss(transitions([0.0] * 5, torch.zeros(5, *shape)))
    assert_close(gradients(result["loss_alpha"], [loss.log_alpha])[0], result["entropy"] - expected)
    assert loss.target_entropy == expected


def test_alpha_stays_within_its_limits_or_fixed():
    loss, batch = build("SACLoss", min_alpha=0.5), batch_for("SACLoss")
    loss.log_alpha.data.fill_(-9)
    assert_close((loss(batch)["alpha"], loss.log_alpha.exp()), (tensor(0.5), tensor(0.5)))
    fixed = build("SACLoss", alpha_init=0.2, fixed_alpha=True)
    assert not fixed(batch)["loss_alpha"].requires_grad
    assert_close(fixed.state_dict()["log_alpha"], tensor(0.2).log())


def test_discrete_sac_with_a_masked_action_is_discrete_sac_without_that_action():
    def result(extra, batch):
        critic = TensorDictModule(Constant([1.0, 2, *extra]), ["observation"], ["action_value"])
        loss = DiscreteSACLoss(
            categorical_actor([0.3, 0, *extra], masked=bool(extra)), [critic], alpha_init=0.5
        )
        found = terms(loss, batch)
        return found, [gradient.flatten() for gradient in gradients(sum(found.values()), loss.parameters())]

    batch = transitions([1.0], [1], action_mask=tensor([[True, True, False]]))
    batch["next", "action_mask"] = batch["action_mask"]
    (masked, masked_gradients), (plain, plain_gradients) = result([50.0], batch), result([], batch)
    assert_close((masked, [gradient[:2] for gradient in masked_gradients]), (plain, plain_gradients))
    assert not any(gradient[2:].any() for gradient in masked_gradients)


def squashed(actor, observation, *times):
    """An action and its log-probability, as in appendix C of the SAC paper."""
    loc, scale = actor[0].module(observation)
    x = loc + scale * torch.randn(*times, *loc.shape, dtype=loc.dtype)
    return x.tanh(), (Normal(loc, scale).log_prob(x) - (1 - x.tanh() ** 2).log()).sum(-1)


def q_values(critics, observation, action):
    observation = observation.expand(*action.shape[:-1], -1)
    return torch.stack([critic.module(observation, action).squeeze(-1) for critic in critics.members])


def soft_case(name, critics, **options):
    loss = build(
        name, networks(name, critics=critics), alpha_init=0.3, loss_function="l2", **options
    ).double()
    perturb(loss.target_qvalue_network)
    batch = batch_for(name, (7,)).apply(lambda x: x.double() if x.is_floating_point() else x)
    found = terms(loss, batch)
    torch.manual_seed(1)
    return loss, batch, found


def assert_transcribed(found, expected, trained):
    assert_close(
        (found, gradients(found, trained)), (expected, gradients(expected, trained)), atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize(("name", "critics"), [("SACLoss", 2), ("REDQLoss", 5)])
def test_sac_and_redq_with_seeded_noise(name, critics):
    loss, batch, found = soft_case(name, critics)
    actor, q, state, following = loss.actor_network, loss.qvalue_network, batch["observation"], batch["next"]
    action, log_pi = squashed(actor, state)
    next_action, next_log_pi = squashed(actor, following["observation"])
    next_q = q_values(loss.target_qvalue_network, following["observation"], next_action)
    next_value = next_q[torch.randperm(critics)[:2]].amin(0) - 0.3 * next_log_pi
    target = following["reward"][:, 0] + 0.99 * next_value.detach() * ~following["terminated"][:, 0]
    errors, policy_q = (q_values(q, state, batch["action"]) - target).square(), q_values(q, state, action)
    errors, policy_q = (errors.sum(0), policy_q.amin(0)) if name == "SACLoss" else (errors, policy_q)
    assert_transcribed(found["loss_qvalue"], errors.mean(), list(loss.parameters()))
    assert_transcribed(found["loss_actor"], (0.3 * log_pi - policy_q).mean(), list(actor.parameters()))
    assert_transcribed(found["loss_alpha"], -(loss.log_alpha * (log_pi - 3)).mean(), [loss.log_alpha])


@pytest.mark.parametrize("lagrange", [False, True])
def test_continuous_cql_penalty_with_seeded_noise(lagrange):
    options = {"temperature": 2.0, "min_q_weight": 3.0, "num_random": 4, "lagrange_thresh": 5.0}
    loss, batch, found = soft_case(
        "CQLLoss", 2, action_spec=Bounded(-1, 3, (3,)), with_lagrange=lagrange, **options
    )
    actor, q, states = (
        loss.actor_network,
        loss.qvalue_network,
        (batch["observation"], batch["next", "observation"]),
    )
    for state in states:  # The draws of the actor's term and of the backup.
        squashed(actor, state)
    uniform = torch.rand(4, 7, 3, dtype=torch.float64) * 4 - 1, torch.full((4, 7), math.log(1 / 4**3))
    proposals = [uniform, *(squashed(actor, state, 4) for state in states)]
    corrected = torch.cat(
        [q_values(q, states[0], action.detach()) - log_p.detach() for action, log_p in proposals], 1
    )
    penalty = 3 * (2 * (corrected / 2).logsumexp(1) - q_values(q, states[0], batch["action"])).mean(1)
    assert_transcribed(found["loss_cql"], (penalty - 5 * lagrange).sum(), list(loss.parameters()))
    if lagrange:
        expected = -loss.log_alpha_prime.exp() * (penalty.detach() - 5).mean()
        assert_transcribed(found["loss_alpha_prime"], expected, list(loss.parameters()))


def test_cql_without_a_spec_draws_within_the_bounds_of_the_policy():
    actor, critic = networks("CQLLoss")
    actor[-1].distribution_kwargs = {"low": -2.0, "high": 3.0}
    loss = build("CQLLoss", [actor, critic])
    assert (loss.min_action, loss.max_action) == (-2, 3)


@pytest.mark.parametrize(
    ("name", "method", "key"),
    [
        ("DDPGLoss", "loss_actor", "loss_actor"),
        ("DDPGLoss", "loss_value", "loss_value"),
        ("TD3Loss", "actor_loss", "loss_actor"),
        ("TD3Loss", "value_loss", "loss_qvalue"),
    ],
)
def test_a_term_alone_equals_that_of_the_whole(name, method, key):
    loss, batch = build(name), batch_for(name)
    expected = terms(loss, batch)[key]
    torch.manual_seed(1)
    assert_close(getattr(loss, method)(batch)[0], expected)


def test_redq_critics_alone():
    loss, batch = build("REDQLoss"), batch_for("REDQLoss")
    expected = terms(loss, batch)["loss_qvalue"]
    torch.manual_seed(1)
    torch.randn(5, 6, 3)  # The actor's draw.
    assert_close(loss.qvalue_loss(batch)[0], expected)
