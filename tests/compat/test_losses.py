"""With the same weights, the further losses and modules give TorchRL's values and gradients."""

import dataclasses

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, NormalParamExtractor, TensorDictModule
from torch import nn
from torch.testing import assert_close

import canter
from canter.torchrl import modules, objectives
from tests.compat.oracle import agrees, ours
from tests.objectives.cases import ACTIONS, OBSERVATIONS, FixedNoise, batch_for, build, gradients


def network(inputs, outputs, *between):
    return nn.Sequential(nn.Linear(inputs, 8), *between, nn.Tanh(), nn.Linear(8, outputs))


def gaussian_actor(rl):
    body = nn.Sequential(network(OBSERVATIONS, 2 * ACTIONS), NormalParamExtractor())
    head = TensorDictModule(body, ["observation"], ["loc", "scale"])
    spec = rl.data.Bounded(-1, 1, (ACTIONS,))
    return rl.modules.ProbabilisticActor(head, ["loc", "scale"], spec=spec, distribution_class=FixedNoise)


def critic(rl, outputs, *between):
    body = rl.modules.MLP(OBSERVATIONS + ACTIONS, 8)
    head = TensorDictModule(
        nn.Sequential(*between, nn.Tanh(), nn.Linear(8, outputs)), ["h"], ["state_action_value"]
    )
    return rl.modules.SafeSequential(TensorDictModule(body, ["observation", "action"], ["h"]), head)


def state_critic(rl):
    return rl.modules.ValueOperator(network(OBSERVATIONS, 1))


def outcome(loss, batch):
    """Every term, the priorities, and the size of each term's gradient in each network."""
    terms, sizes = loss(batch), []
    names = [name for name in ("actor", "qvalue", "value") if hasattr(loss, f"{name}_network")]
    for key in sorted(key for key in terms.keys() if key.startswith("loss")):  # noqa: SIM118
        for name in names:
            weights = [
                w for w in getattr(loss, f"{name}_network_params").values(True, True) if w.requires_grad
            ]
            found = torch.autograd.grad(terms[key], weights, retain_graph=True, materialize_grads=True)
            sizes.append(sum(each.square().sum() for each in found))
    return terms.exclude("explained_variance"), batch.get("td_error", None), sizes


@agrees
def test_crossq(rl):
    batch, norm = batch_for("SACLoss", (9,)), rl.modules.models.batchrenorm.BatchRenorm1d
    critics = [critic(rl, 1, norm(8, warmup_steps=2, momentum=0.3)) for _ in range(2)]
    loss = rl.objectives.CrossQLoss(gaussian_actor(rl), critics, alpha_init=0.4)
    results = [outcome(loss, batch.clone()) for _ in range(3)]
    (of_critics, errors), (of_actor, drawn) = loss.qvalue_loss(batch), loss.actor_loss(batch)
    return results, of_critics, errors, of_actor, loss.alpha_loss(drawn["log_prob"])


@agrees
def test_tqc(rl):
    batch, critics = batch_for("SACLoss"), [critic(rl, 5) for _ in range(3)]
    batch["next", "reward"] *= 3
    options = {"num_qvalue_nets": 3, "top_quantiles_to_drop_per_net": 1, "alpha_init": 0.4}
    return outcome(rl.objectives.TQCLoss(gaussian_actor(rl), critics, **options), batch)


@agrees
def test_discrete_iql(rl):
    batch = batch_for("DQNLoss", (9,))
    batch["action"] = batch["action"].argmax(-1)
    logits = rl.modules.SafeModule(network(OBSERVATIONS, ACTIONS), ["observation"], ["logits"])
    actor = rl.modules.ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical
    )
    critics = [
        TensorDictModule(network(OBSERVATIONS, ACTIONS), ["observation"], ["state_action_value"])
        for _ in range(2)
    ]
    options = {"action_space": "categorical", "expectile": 0.8, "temperature": 2.0}
    loss = rl.objectives.DiscreteIQLLoss(actor, critics, state_critic(rl), **options)
    return outcome(loss, batch), loss.actor_loss(batch)[0], loss.value_loss(batch)[0], loss.qvalue_loss(batch)


@agrees
def test_ppo_plain_and_with_an_annealed_clip(rl):
    batch, parts = batch_for("ClipPPOLoss"), (gaussian_actor(rl), state_critic(rl))
    clipped = rl.objectives.ClipPPOLoss(*parts)
    clipped.clip_epsilon.copy_(torch.tensor(0.05))
    clipped.entropy_coeff = 0.3
    terms = clipped(batch.clone()).select("loss_objective", "loss_entropy")
    return outcome(rl.objectives.PPOLoss(*parts), batch), terms


@agrees
def test_ppo_with_a_composite_action_under_one_key(rl):
    batch = batch_for("ClipPPOLoss", (9,)).exclude("action", "action_log_prob")
    heads = [
        TensorDictModule(net, ["observation"], [("params", name, "logits")])
        for name, net in (("a", network(OBSERVATIONS, 3)), ("b", rl.modules.MLP(OBSERVATIONS, (2, 3))))
    ]
    actor = rl.modules.ProbabilisticActor(
        rl.modules.SafeSequential(*heads),
        ["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={
            "distribution_map": dict.fromkeys("ab", torch.distributions.Categorical),
            "name_map": {name: ("action", name) for name in "ab"},
        },
        return_log_prob=True,
    )
    with torch.no_grad():
        actor(batch)
        for weight in actor.parameters():
            weight.mul_(1.3)
    batch.update({key: torch.randn(9, 1) for key in ("advantage", "value_target")})
    terms = rl.objectives.ClipPPOLoss(actor, state_critic(rl))(batch)
    return terms.select("loss_objective", "loss_entropy", "loss_critic")


@agrees
def test_differentiable_gae_spares_the_critic(rl):
    value, batch = state_critic(rl), batch_for("A2CLoss")
    inputs = [
        batch[key].requires_grad_() for key in ("observation", ("next", "observation"), ("next", "reward"))
    ]
    estimate = rl.objectives.value.GAE(
        gamma=0.9, lmbda=0.8, value_network=value, differentiable=True, vectorized=False
    )
    advantage = estimate(batch)["advantage"]
    return advantage, gradients(advantage, [*inputs, *value.parameters()])


@agrees
def test_a_loss_of_ones_own(rl):
    class Consistency(rl.objectives.LossModule):
        @dataclasses.dataclass
        class _AcceptedKeys:
            value: str = "state_value"

        default_keys = _AcceptedKeys

        def __init__(self, value):
            super().__init__()
            self.convert_to_functional(value, "value", create_target_params=True)

        def _forward_value_estimator_keys(self, **keys):
            pass

        def forward(self, batch):
            with self.value_params.to_module(self.value):
                now = self.value(batch.copy())[self.tensor_keys.value]
            with self.target_value_params.to_module(self.value):
                then = self.value(batch["next"].copy())[self.tensor_keys.value]
            return TensorDict(loss=rl.objectives.distance_loss(now, then + 1, "smooth_l1").mean())

    batch = batch_for("A2CLoss")
    loss = Consistency(rl.modules.ValueOperator(network(OBSERVATIONS, 1), out_keys=["v"]))
    loss.set_keys(value="v")
    updater, seen = rl.objectives.SoftUpdate(loss, tau=0.3), []
    weights = list(loss.value_params.values(True, True))
    optimizer = rl.objectives.group_optimizers(
        torch.optim.Adam(weights[:1], lr=0.1), torch.optim.Adam(weights[1:], lr=0.01)
    )
    for _ in range(4):
        seen.append(loss(batch)["loss"])
        seen[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        updater.step()
    return seen, len(list(loss.parameters()))


def test_stacked_parameters_start_apart_and_have_a_target():
    loss = objectives.LossModule()
    loss.convert_to_functional(state_critic(ours), "q", expand_dim=3, create_target_params=True)
    key = ("module", "0", "weight")
    assert [len(weight) for weight in loss.parameters()] == [3] * 4
    assert not torch.equal(*loss.q_params[key][:2])
    before = loss.q_params[key].detach().clone()
    loss.q_params[key].data.add_(1)
    objectives.SoftUpdate(loss, tau=0.25).step()
    assert_close(loss.target_q_params[key], before + 0.25)


def test_canters_own_loss_module_needs_only_forward():
    class Own(canter.objectives.LossModule):
        def __init__(self):
            super().__init__()
            self.value = nn.Linear(1, 1)
            self.make_targets(value=True)

    loss = Own()
    nn.init.ones_(loss.value.bias)
    canter.objectives.HardUpdate(loss, value_network_update_interval=1).step()
    assert (loss.target_value.bias, len(list(loss.parameters()))) == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["CrossQLoss", "TQCLoss"])
def test_the_new_losses_can_be_captured(name):
    def losses(wrap):
        torch.manual_seed(0)
        critics = (
            critic(ours, 4)
            if name == "TQCLoss"
            else critic(ours, 1, modules.BatchRenorm1d(8, warmup_steps=2))
        )
        loss, batch = getattr(objectives, name)(gaussian_actor(ours), critics), batch_for("SACLoss", (9,))
        optimizer = torch.optim.SGD(loss.parameters(), 0.1)

        def update(batch):
            total = loss(batch).select("loss_actor", "loss_qvalue", "loss_alpha").sum(reduce=True)
            optimizer.zero_grad()
            total.backward()
            optimizer.step()
            return total.detach()

        update = wrap(update)
        return [update(batch.clone()) for _ in range(6)]

    assert_close(losses(lambda f: canter.capture(f, strict=True)), losses(lambda f: f), atol=1e-4, rtol=1e-4)


def test_a_wide_ensemble_gives_what_its_rows_give_alone():
    wide = canter.modules.ValueOperator(canter.modules.MLP(7, 1, num_cells=[256]), ["observation", "action"])
    critics, batch = (
        build("SACLoss", [gaussian_actor(ours), wide]).qvalue_network,
        batch_for("SACLoss", (128,)),
    )
    assert_close(critics(batch), torch.cat([critics(part) for part in batch.split(16)], 1))


@agrees
def test_batch_renorm(rl):
    results = []
    for smooth, steps in ((False, 4), (True, 3)):  # After these, TorchRL's correction grows without bound.
        norm = rl.modules.models.batchrenorm.BatchRenorm1d(
            3, warmup_steps=2, momentum=0.4, max_d=0.5, smooth=smooth
        )
        for step in range(steps):
            x = (torch.randn(6, 3) * (1 + 4 * step) + step).requires_grad_()
            y = norm(x)
            results.append([y, torch.autograd.grad((y**3).sum(), [x, norm.weight, norm.bias])])
        results.append([norm.eval()(x), dict(norm.state_dict())])
    return results


def test_after_its_warm_up_batch_renorm_trains_on_the_running_statistics():
    norm, x = modules.BatchRenorm1d(3, warmup_steps=1), torch.randn(20, 3)
    norm(x)
    for _ in range(4):
        assert_close(norm.eval()(x), norm.train()(x))


@agrees
def test_ready_made_networks(rl):
    results, images, vectors = [], torch.rand(2, 1, 36, 36), torch.rand(2, 3)
    for net, inputs in (
        (rl.modules.DuelingCnnDQNet(3), [images]),
        (rl.modules.ConvNet.default_atari_dqn(3), [images]),
        (rl.modules.DdpgMlpActor(2), [vectors]),
        (rl.modules.DdpgMlpQNet(), [vectors, vectors]),
    ):
        net(*inputs)
        for _, weight in sorted(net.named_parameters()):
            weight.data.copy_(torch.arange(weight.numel()).sin().view_as(weight) / 20)
        results.append(net(*inputs))
    return results


@agrees
def test_tanh_delta_and_safe_modules(rl):
    point = rl.modules.TanhDelta(torch.randn(4, 2), low=-2.0, high=2.0)
    safe = rl.modules.SafeModule(nn.Identity(), ["x"], ["y"], spec=rl.data.Bounded(0, 1, (2,)), safe=True)
    sequence = rl.modules.SafeSequential(safe)
    draws = (
        point.rsample((3,)),
        point.deterministic_sample,
        point.log_prob(point.mode),
        point.log_prob(point.mode / 2),
    )
    return draws, sequence(TensorDict(x=torch.tensor([-1.0, 3.0]))), sequence.spec["y"].space.high


@agrees
def test_primers_are_found_in_a_module(rl):
    memory = rl.modules.GRUModule(input_size=3, hidden_size=5, in_key="observation", out_key="h")
    primer = rl.modules.utils.get_primers_from_module(nn.ModuleList([memory]))
    return primer.primers.zero()


@agrees
def test_tqc_draws_in_torchrls_order(rl):
    actor, critics = gaussian_actor(rl), [critic(rl, 5) for _ in range(5)]
    head = actor.module[0]
    actor = rl.modules.ProbabilisticActor(
        head,
        ["loc", "scale"],
        spec=rl.data.Bounded(-1, 1, (ACTIONS,)),
        distribution_class=rl.modules.TanhNormal,
    )
    loss, batch = rl.objectives.TQCLoss(actor, critics), batch_for("SACLoss")
    torch.manual_seed(1)
    return loss(batch)


def test_bad_settings_are_refused():
    with pytest.raises(canter.UsageError, match="whole number"):
        objectives.TQCLoss(gaussian_actor(ours), critic(ours, 5), top_quantiles_to_drop_per_net=1.5)
    with pytest.raises(canter.UsageError, match="below high"):
        modules.TanhDelta(torch.zeros(2), 1.0, -1.0, safe=False)
    for name, value in {"momentum": 3, "eps": -1, "max_r": 0.5, "max_d": -1, "warmup_steps": -1}.items():
        with pytest.raises(canter.UsageError, match=name):
            modules.BatchRenorm1d(2, **{name: value})


def test_batch_renorm_trains_under_autocast():
    net, inputs = nn.Sequential(nn.Linear(2, 2), modules.BatchRenorm1d(2)), torch.randn(64, 2)
    with torch.autocast("cpu"):
        outputs = net(inputs)
    assert_close(outputs, net(inputs), atol=0.1, rtol=0.1)


@agrees
def test_actor_critic_wrapper_by_keyword(rl):
    parts = {"policy_operator": rl.modules.Actor(nn.Identity()), "value_operator": state_critic(rl)}
    return rl.modules.ActorCriticWrapper(**parts)(TensorDict(observation=torch.ones(OBSERVATIONS)))
