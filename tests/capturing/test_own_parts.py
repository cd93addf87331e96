"""Every loss, distribution and network of canter's is captured whole, and trains as it does in eager torch."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, TensorDictModule, TensorDictSequential, set_interaction_type
from torch import nn

from canter import modules, objectives
from canter.data import Bounded, OneHot
from canter.objectives.grpo import group_advantages, grpo_sums
from tests.capturing.twins import check, left_to_torch, recordings, run_twins, with_gradients
from tests.objectives import cases


def training(build, batch_for, updater=None, calls=5):
    def make(wrap):
        loss = build()
        optimizer, targets = torch.optim.SGD(loss.parameters(), 0.1), updater and updater(loss)

        @wrap
        def update(batch):
            terms = loss(batch)
            optimizer.zero_grad()
            sum(term for key, term in terms.items() if key.startswith("loss")).backward()
            nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
            optimizer.step()
            if targets:
                targets.step()
            return terms.detach()

        def call(i):
            batch = batch_for()
            if hasattr(loss, "clip_epsilon"):
                loss.clip_epsilon = 0.2 / (1 + i)
            return update(batch), batch, loss.state_dict(), targets and targets.state_dict()

        return update, call

    captured = run_twins(make, calls, rtol=1e-3, atol=1e-4)
    assert not left_to_torch(captured)
    return captured


def soft(loss):
    return objectives.SoftUpdate(loss, tau=0.1)


@pytest.mark.parametrize("name", cases.LOSSES)
def test_a_loss(name):
    updater = soft if name in cases.OFF_POLICY else None
    assert recordings(training(lambda: cases.build(name), lambda: cases.batch_for(name), updater, 6)) <= 5


@pytest.mark.parametrize(
    ("name", "options", "estimator"),
    [
        ("ClipPPOLoss", {"normalize_advantage": True, "clip_value": 0.1, "loss_critic_type": "l2"}, "VTrace"),
        ("DQNLoss", {"double_dqn": True}, "TDLambda"),
        ("CQLLoss", {"with_lagrange": True, "max_q_backup": True, "max_alpha": 0.5}, "TD1"),
    ],
)
def test_a_loss_with_options_a_normed_trunk_and_padding(name, options, estimator):
    def build():
        trunk = TensorDictModule(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), ["observation"], ["hidden"])
        loss = cases.build(name, cases.networks(name, trunk=trunk, critics=2), **options)
        return loss.make_value_estimator(objectives.ValueEstimators[estimator])

    def batch():
        extras = {
            ("collector", "mask"): torch.rand(5, 6) < 0.8,
            "priority_weight": torch.rand(5, 6),
            "state_value": torch.randn(5, 6, 1),
        }
        return cases.batch_for(name).update(extras)

    training(build, batch, calls=3)


def test_hard_updates_come_on_time():
    def hard(loss):
        return objectives.HardUpdate(loss, value_network_update_interval=6)

    assert (
        recordings(training(lambda: cases.build("DQNLoss"), lambda: cases.batch_for("DQNLoss"), hard, 26))
        <= 6
    )


@pytest.mark.parametrize("kind", [modules.GRUModule, modules.LSTMModule])
def test_a_recurrent_loss(kind):
    def build():
        memory = kind(4, 4, in_key="observation", out_key="hidden")
        return cases.build("DQNLoss", cases.networks("DQNLoss", trunk=memory))

    training(build, lambda: cases.batch_for("DQNLoss").set("is_init", torch.rand(5, 6, 1) < 0.2), soft, 3)


def test_grpo():
    def terms(new, old, reference, rewards, mask):
        return sum(
            grpo_sums(new, old, reference, group_advantages(rewards.detach()).flatten(), mask, 0.2).values()
        )

    makers = [lambda: -torch.rand(6, 4)] * 3 + [lambda: torch.rand(2, 3), lambda: torch.rand(6, 4) < 0.7]
    assert not left_to_torch(check(with_gradients(terms), *makers))


@pytest.mark.parametrize(
    "family",
    [
        lambda a, b: modules.TanhNormal(
            a, b.exp(), low=-torch.ones(4), high=torch.full((4,), 2.0), tanh_loc=True
        ),
        lambda a, b: modules.IndependentNormal(a, b.exp()),
        lambda a, b: modules.OneHotCategorical(a, mask=b > 0),
        lambda a, b: modules.MaskedCategorical(probs=a.exp(), mask=b > 0),
    ],
)
def test_a_distribution(family):
    def terms(a, b):
        policy = family(a, b)
        total = policy.log_prob(policy.sample()) + torch.distributions.kl_divergence(policy, family(a / 2, b))
        return (
            total
            + policy.deterministic_sample.sum()
            + (0 if isinstance(policy, modules.TanhNormal) else policy.entropy())
        )

    assert not left_to_torch(check(with_gradients(terms), *[lambda: torch.randn(6, 4) / 2] * 2))


@pytest.mark.parametrize(
    ("build", "shape", "in_torch"),
    [
        (
            lambda: modules.MLP(
                4,
                (2, 3),
                num_cells=[8],
                norm_class=nn.LayerNorm,
                norm_kwargs={"normalized_shape": 8},
                dropout=0.1,
            ),
            (5, 4),
            [],
        ),
        (lambda: modules.MultiAgentMLP(4, 2, 3, centralized=True, share_params=False), (5, 3, 4), []),
        (lambda: modules.MultiAgentMLP(4, 2, 3, centralized=False, share_params=True), (5, 3, 4), []),
        (lambda: modules.ConvNet(2, num_cells=[3, 3]), (2, 2, 7, 7), ["convolution", "convolution_backward"]),
    ],
)
def test_a_network(build, shape, in_torch):
    def make(wrap):
        net = build()
        gradients = wrap(lambda x: torch.autograd.grad(net(x).square().sum(), list(net.parameters())))
        return gradients, lambda _: gradients(torch.randn(shape))

    assert sorted(name.split()[0] for name in left_to_torch(run_twins(make, 2))) == in_torch


@pytest.mark.parametrize("name", ["greedy", "gaussian", "ornstein"])
def test_exploration_follows_its_schedule_and_the_type_of_interaction(name):
    def make(wrap):
        spec = Bounded(-1, 2, (3,))
        actor = TensorDictSequential(
            modules.Actor(nn.Linear(4, 3)), modules.TanhModule(["action"], spec=spec)
        )
        if name == "greedy":
            actor, noise = (
                modules.QValueActor(nn.Linear(4, 3), spec=OneHot(3)),
                modules.EGreedyModule(OneHot(3), 1, 0, 20),
            )
        else:
            kind = (
                modules.AdditiveGaussianModule
                if name == "gaussian"
                else modules.OrnsteinUhlenbeckProcessModule
            )
            noise = kind(spec, annealing_num_steps=20)

        @wrap
        @torch.no_grad()
        def act(data):
            noise.step(2)
            return noise(actor(data))

        def call(i):
            data = TensorDict({"observation": torch.randn(9, 4), "is_init": torch.rand(9, 1) < 0.5}, [9])
            with set_interaction_type(InteractionType.DETERMINISTIC if i == 7 else InteractionType.RANDOM):
                return act(data), noise.state_dict()

        return act, call

    assert not left_to_torch(run_twins(make, 12))
