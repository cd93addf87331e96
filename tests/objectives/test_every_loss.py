"""What must hold for each loss alike."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

from canter.core.errors import UsageError
from canter.modules import ActorValueOperator, ProbabilisticActor
from canter.objectives import ValueEstimators
from tests.objectives.cases import (
    LOSSES,
    OFF_POLICY,
    ON_POLICY,
    FixedNoise,
    batch_for,
    build,
    gradients,
    networks,
    perturb,
    terms,
)

every_loss = pytest.mark.parametrize("name", LOSSES)
WITH_ACTOR = [name for name in LOSSES if name not in ("DQNLoss", "DiscreteCQLLoss")]
ACTOR_TERMS = ("loss_actor", "loss_actor_bc", "loss_objective", "loss_entropy")


def trained_by(key, loss):
    """The attribute of `loss` that the term `key` is there to train."""
    if key in ACTOR_TERMS:
        return "actor_network"
    if key.startswith("loss_alpha"):
        return key.replace("loss", "log")
    first = "value_network" if key == "loss_value" else "qvalue_network"
    return next(each for each in (first, "value_network", "critic_network") if hasattr(loss, each))


def reached(term, loss):
    names, weights = zip(*loss.named_parameters(), strict=True)
    return {name for name, gradient in zip(names, gradients(term, weights), strict=True) if gradient.any()}


def make_trunk():
    return TensorDictModule(nn.Linear(4, 4), ["observation"], ["hidden"])


@every_loss
def test_each_term_trains_all_of_its_network_and_nothing_else(name):
    loss = build(name, **({"with_lagrange": True} if name == "CQLLoss" else {}))
    if hasattr(loss, "log_alpha"):
        nn.init.constant_(loss.log_alpha, -0.5)
    everything = set()
    for key, term in terms(loss, batch_for(name)).items():
        own = {each for each, _ in loss.named_parameters() if each.split(".")[0] == trained_by(key, loss)}
        assert reached(term, loss) == own, key
        everything |= own
    assert everything == {each for each, _ in loss.named_parameters()}


@every_loss
def test_nothing_but_the_priority_is_written(name):
    batch = batch_for(name)
    before = batch.clone()
    build(name)(batch)
    assert ("td_error" in batch) == (name in OFF_POLICY)
    assert not batch.requires_grad
    assert_close(
        dict(batch.exclude("td_error").items(True, True)), dict(before.items(True, True)), atol=0, rtol=0
    )


@pytest.mark.parametrize("name", OFF_POLICY)
@pytest.mark.parametrize("shape", [(), (1,), (3, 1), (2, 3, 3)])
def test_any_batch_shape_gives_what_its_rows_give(name, shape):
    loss, batch = build(name), batch_for(name, shape)
    assert_close(terms(loss, batch.clone()), terms(loss, batch.reshape(-1)))


@pytest.mark.parametrize("name", ON_POLICY)
def test_trajectories_may_have_any_leading_shape(name):
    loss, batch = build(name), batch_for(name, (2, 3, 4))
    assert_close(terms(copy.deepcopy(loss), batch), terms(loss, batch.reshape(6, 4)))


@every_loss
def test_reductions_agree(name):
    loss, batch = build(name), batch_for(name)
    results = {}
    for reduction in ("mean", "sum", "none"):
        own = copy.deepcopy(loss)
        own.reduction = reduction
        results[reduction] = terms(own, batch)
    for key, rows in results["none"].items():
        assert rows.shape[-2:] == (5, 6)
        assert_close((rows.mean(), rows.sum()), (results["mean"][key], results["sum"][key]))


@every_loss
def test_nested_keys(name):
    losses = []
    for group in ((), ("agent",)):
        torch.manual_seed(0)
        losses.append(build(name, networks(name, group=group)))
    flat, nested = losses
    keys = {key: ("agent", default) for key, default in nested.default_keys.items()}
    nested.set_keys(**keys)
    batch = batch_for(name)
    moved = TensorDict({"agent": batch.exclude("next"), ("next", "agent"): batch["next"]}, batch.shape)
    assert_close(terms(nested, moved), terms(flat, batch))
    assert (("agent", "td_error") in moved) == (name in OFF_POLICY)


@pytest.mark.parametrize("name", OFF_POLICY)
def test_a_dimension_of_agents_is_more_rows(name):
    loss, batch = build(name), batch_for(name, (5, 2))
    weight = torch.rand(5)
    grouped = TensorDict({**batch.to_dict(), "priority_weight": weight}, [5])
    assert_close(
        terms(loss, grouped), terms(loss, batch.set("priority_weight", weight[:, None].expand(5, 2)))
    )


@pytest.mark.parametrize("name", OFF_POLICY)
def test_importance_weights_scale_rows_but_not_priorities(name):
    loss, plain = build(name, reduction="none"), batch_for(name)
    weighted = plain.clone().set("priority_weight", torch.rand(5, 6))
    expected = {key: term * weighted["priority_weight"] for key, term in terms(loss, plain).items()}
    found = terms(loss, weighted)
    for key in expected.keys() - {"loss_alpha"}:
        assert_close(found[key], expected[key])
    assert_close(weighted["td_error"], plain["td_error"])
    loss.use_prioritized_weights = False
    assert_close(terms(loss, weighted), terms(loss, plain))


@pytest.mark.parametrize("name", OFF_POLICY)
def test_n_step_returns_discount_by_gamma_to_the_n(name):
    loss, batch = build(name), batch_for(name)
    expected = terms(loss.make_value_estimator(gamma=0.5**3), batch)
    batch["steps_to_next_obs"] = torch.full((5, 6), 3)
    assert_close(terms(loss.make_value_estimator(gamma=0.5), batch), expected)


@every_loss
def test_what_follows_a_termination_may_be_nan(name):
    loss, batch = build(name), batch_for(name)
    expected = terms(copy.deepcopy(loss), batch)
    batch["next", "observation"][batch["next", "terminated"].squeeze(-1)] = torch.nan
    found = terms(loss, batch)
    assert all(gradient.isfinite().all() for gradient in gradients(sum(found.values()), loss.parameters()))
    for key in expected.keys() - {"loss_cql"}:
        assert_close(found[key], expected[key])


@every_loss
def test_every_fitting_estimator_works_and_the_others_are_refused(name):
    loss, batch = build(name), batch_for(name)
    totals = set()
    for estimator in ValueEstimators:
        if name in OFF_POLICY and estimator.name in ("GAE", "VTrace"):
            with pytest.raises(UsageError, match="TDLambda"):
                loss.make_value_estimator(estimator)
        else:
            totals.add(sum(terms(loss.make_value_estimator(estimator), batch).values()).item())
    assert len(totals) == (3 if name in OFF_POLICY else 5)


@pytest.mark.parametrize("name", WITH_ACTOR)
def test_a_shared_trunk_runs_once_on_each_side(name):
    trunk, batch, inputs = make_trunk(), batch_for(name), []
    loss = build(name, networks(name, trunk=trunk))
    trunk.module.register_forward_hook(lambda _, arguments, output: inputs.append(arguments[0]))
    loss(batch)
    assert [x is batch["observation"] for x in inputs] in ([True, False], [True])
    assert sum(weight.shape == (4, 4) for weight in loss.parameters()) == 1


@pytest.mark.parametrize("name", [name for name in WITH_ACTOR if name != "CQLLoss"])
@pytest.mark.parametrize("separate", [False, True])
def test_a_shared_trunk_gets_the_gradients_of_the_heads(name, separate):
    """The same heads, given the features as observations, show what the trunk should get."""
    trunk, batch = make_trunk(), batch_for(name)
    torch.manual_seed(0)
    loss = build(name, networks(name, trunk=trunk), separate_losses=separate)
    torch.manual_seed(0)
    heads = build(name, networks(name))
    on_features = batch.clone()
    on_features["next", "observation"] = trunk.module(batch["next", "observation"]).detach()
    on_features["observation"] = trunk.module(batch["observation"])
    expected = terms(heads, on_features)
    for key, term in terms(loss, batch).items():
        assert_close(term, expected[key])
        found, through_all = (gradients(each, [trunk.module.weight])[0] for each in (term, expected[key]))
        if key == "loss_actor" and name in ("DDPGLoss", "TD3Loss", "SACLoss", "REDQLoss"):
            assert found.any()
            assert not torch.allclose(found, through_all), "The actor's term reached it through the critic."
        else:
            assert_close(found, through_all * (key in ACTOR_TERMS or not separate))


@every_loss
def test_a_plain_function_in_a_sequence_is_not_skipped(name):
    def trunk(batch):
        return batch.set("hidden", batch["observation"] / 2)

    halving = TensorDictModule(lambda x: x / 2, ["observation"], ["hidden"])
    batch, results = batch_for(name).set("hidden", torch.zeros(5, 6, 4)), []
    for first in (TensorDictSequential(trunk), halving):
        torch.manual_seed(0)
        results.append(terms(build(name, networks(name, trunk=first, critics=2)), batch))
    assert_close(*results)


def test_the_parts_of_an_actor_value_operator_share_one_pass():
    actor, critic = networks("ClipPPOLoss", trunk=make_trunk())
    policy_head = ProbabilisticActor(actor[0][1], ["loc", "scale"], distribution_class=FixedNoise)
    both, calls = ActorValueOperator(critic[0], policy_head, critic[1]), []
    critic[0].register_forward_hook(lambda *_: calls.append(1))
    batch = batch_for("ClipPPOLoss").update(
        {key: torch.randn(5, 6, 1) for key in ("advantage", "value_target")}
    )
    build("ClipPPOLoss", [both.get_policy_operator(), both.get_value_operator()])(batch)
    assert len(calls) == 1


@pytest.mark.parametrize("name", ["ClipPPOLoss", "DDPGLoss", "SACLoss"])
def test_a_critic_that_is_only_a_head_gets_fresh_features(name):
    actor, critic = networks(name, trunk=make_trunk())
    batch = batch_for(name).set("hidden", torch.zeros(5, 6, 4))
    results = []
    for each in (critic, critic[1]):
        torch.manual_seed(0)
        results.append(terms(build(name, [actor, each]), batch))
    assert_close(*results)


@every_loss
@pytest.mark.parametrize("key", [("next", "reward"), ("next", "terminated"), "action"])
def test_a_shape_that_would_broadcast_is_an_error(name, key):
    batch = batch_for(name, (3,))
    batch[key] = batch[key].unsqueeze(1) if key == "action" else batch[key].expand(3, 3)
    with pytest.raises((UsageError, RuntimeError)):
        build(name)(batch)


@pytest.mark.parametrize("name", [*ON_POLICY, "SACLoss", "REDQLoss", "CQLLoss", "IQLLoss"])
def test_a_log_probability_for_each_element_is_an_error(name):
    loss = build(name, networks(name, distribution=torch.distributions.Normal))
    with pytest.raises(UsageError, match="add up the log-probabilities"):
        loss(batch_for(name, (3,)))


@every_loss
def test_the_state_holds_everything(name):
    loss, other, batch = build(name), build(name), batch_for(name)
    for module in (loss, *(target for _, target in loss._target_pairs())):
        perturb(module)
    loss(batch)
    other.load_state_dict(copy.deepcopy(loss.state_dict()))
    assert_close(terms(other, batch), terms(loss, batch), atol=0, rtol=0)


@every_loss
def test_nothing_is_read_back_from_or_left_off_the_device(name):
    """Meta tensors hold no values, and refuse to meet a tensor of the CPU."""
    batch = batch_for(name).update({"priority_weight": torch.rand(5, 6)}).to("meta")
    moved = build(name).to("meta")
    built_there = build(name, [part.to("meta") for part in networks(name)])
    for loss in (moved, built_there):
        assert all(tensor.is_meta for tensor in loss.state_dict().values())
        assert all(value.is_meta for value in loss(batch).values())


@every_loss
def test_float64_stays_float64(name):
    batch = batch_for(name).apply(lambda x: x.double() if x.is_floating_point() else x)
    assert {value.dtype for value in build(name).double()(batch).values()} == {torch.float64}


@every_loss
def test_an_argument_that_is_not_implemented_is_refused(name):
    with pytest.raises(TypeError, match=rf"^{name}\(\).*deactivate_vmap"):
        build(name, deactivate_vmap=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", [name for name in LOSSES if name not in ("TD3Loss", "REDQLoss", "CQLLoss")])
def test_cuda_equals_the_cpu(name):
    loss, batch = build(name, networks(name, distribution=FixedNoise)), batch_for(name)
    found = terms(copy.deepcopy(loss).cuda(), batch.cuda())
    assert_close(found, terms(loss, batch), check_device=False, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("change", ["a replaced forward", "a backward pre-hook"])
def test_whatever_was_added_to_a_layer_is_run(change):
    (network,), calls = networks("DQNLoss"), []
    layer = next(module for module in network.modules() if isinstance(module, torch.nn.Linear))
    if change == "a replaced forward":
        layer.forward = lambda x: calls.append(1) or torch.nn.Linear.forward(layer, x)
    else:
        layer.register_full_backward_pre_hook(lambda *_: calls.append(1))
    batch = batch_for("DQNLoss")
    batch["observation"].requires_grad_()
    build("DQNLoss", [network], delay_value=False)(batch)["loss"].backward()
    assert calls


def test_a_kl_from_no_samples_is_refused():
    with pytest.raises(ValueError, match="samples_mc_kl"):
        build("KLPENPPOLoss", samples_mc_kl=0)
