import copy
import math
import pickle

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    NormalParamExtractor,
    TensorDictModule,
    TensorDictSequential,
    set_interaction_type,
)
from torch import distributions as dist
from torch import nn

import canter.modules
from canter.core import specs
from canter.core.errors import UsageError
from canter.modules import Actor, ProbabilisticActor, QValueActor, QValueModule, TanhModule, TanhNormal
from tests.modules.oracle import assert_same_batch, compiled, torchrl


def batch(*shape):
    mask = torch.tensor([True, False, True]).expand(*shape, 3)
    return TensorDict(observation=torch.randn(*shape, 3), mask=mask, batch_size=shape)


def gaussian_actor(library, family="TanhNormal", in_key="observation", **options):
    network = nn.Sequential(nn.Linear(3, 4), NormalParamExtractor())
    module = TensorDictModule(network, [in_key], ["loc", "scale"])
    options |= {"distribution_class": getattr(library, family), "return_log_prob": True}
    return library.ProbabilisticActor(module, ["loc", "scale"], **options)


def discrete_actor(library, family, in_keys=("logits",), **options):
    module = TensorDictModule(nn.Linear(3, 3), ["observation"], ["logits"])
    return library.ProbabilisticActor(
        module, in_keys, distribution_class=family, return_log_prob=True, **options
    )


def shared_trunk(library):
    trunk = TensorDictModule(nn.Linear(3, 3), ["observation"], ["hidden"])
    critic = library.ValueOperator(nn.Linear(3, 1), ["hidden"])
    return library.ActorValueOperator(trunk, gaussian_actor(library, in_key="hidden"), critic)


# Each takes a library's modules and its specs.
BUILDERS = {
    "actor": lambda m, s: m.Actor(nn.Linear(3, 2)),
    "safe actor": lambda m, s: m.Actor(nn.Linear(3, 2), spec=s.Bounded(-0.1, 0.1, (2,)), safe=True),
    "value": lambda m, s: m.ValueOperator(nn.Linear(3, 1)),
    "action value": lambda m, s: TensorDictSequential(
        m.Actor(nn.Linear(3, 2)), m.ValueOperator(m.MLP(5, 1), ["observation", "action"])
    ),
    "tanh normal": lambda m, s: gaussian_actor(m, distribution_kwargs={"low": torch.zeros(2), "high": 3}),
    "normal": lambda m, s: gaussian_actor(m, "IndependentNormal", out_keys=[("agent", "move")]),
    "random by default": lambda m, s: gaussian_actor(m, default_interaction_type="random"),
    "one-hot": lambda m, s: discrete_actor(m, m.OneHotCategorical, ["logits"], log_prob_key="score"),
    "masked": lambda m, s: discrete_actor(m, m.MaskedCategorical, {"logits": "logits", "mask": "mask"}),
    "torch's": lambda m, s: discrete_actor(m, dist.Categorical, ["logits"]),
    "shared": lambda m, s: shared_trunk(m),
    "shared policy": lambda m, s: shared_trunk(m).get_policy_operator(),
    "shared value": lambda m, s: shared_trunk(m).get_value_operator(),
    "q one-hot": lambda m, s: m.QValueActor(nn.Linear(3, 3), spec=s.OneHot(3)),
    "q index": lambda m, s: m.QValueActor(nn.Linear(3, 3), spec=s.Composite(action=s.Categorical(3))),
    "q masked": lambda m, s: m.QValueActor(nn.Linear(3, 3), action_space="one-hot", action_mask_key="mask"),
    "q keys": lambda m, s: m.QValueActor(
        nn.Linear(3, 3), action_space="categorical", chosen_action_value_key=("a", "b"), action_value_key="q"
    ),
    "tanh": lambda m, s: m.TanhModule(["observation"]),
    "tanh numbers": lambda m, s: m.TanhModule(["observation"], ["action"], low=0, high=4, clamp=True),
    "tanh spec": lambda m, s: m.TanhModule(["observation"], ["action"], spec=s.Bounded([0, 1, 2], 5, (3,))),
}


def act(module, data, mode="random"):
    torch.manual_seed(1)
    with set_interaction_type(mode):
        return module(data.clone())


@pytest.mark.parametrize("name", BUILDERS)
def test_equals_torchrl(name):
    ours, theirs = BUILDERS[name](canter.modules, specs), BUILDERS[name](torchrl(), torchrl("data"))
    if not isinstance(ours, TanhModule):
        ours.load_state_dict(theirs.state_dict())
    assert (list(ours.in_keys), ours.out_keys) == (list(theirs.in_keys), theirs.out_keys)
    for data in batch(), batch(4, 2):
        for mode in None, "random", "deterministic":
            assert_same_batch(act(ours, data, mode), act(theirs, data, mode), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", BUILDERS)
def test_copies_pickles_and_moves(name):
    module, data = BUILDERS[name](canter.modules, specs), batch(4)
    assert_same_batch(act(copy.deepcopy(module), data), act(module, data))
    assert_same_batch(act(pickle.loads(pickle.dumps(module)), data), act(module, data))
    if name != "torch's":
        assert all(x.is_meta for x in act(module.to("meta"), data.to("meta")).values(True, True))


@pytest.mark.parametrize("name", ["safe actor", "tanh normal", "masked", "shared", "q masked", "tanh spec"])
def test_traces_as_one_graph(name):
    module, data = BUILDERS[name](canter.modules, specs), batch(4)
    assert_same_batch(act(compiled(module), data), act(module, data))


@pytest.mark.parametrize("name", ["safe actor", "tanh normal", "q one-hot"])
def test_plain_tensors_in_and_out(name):
    module, data = BUILDERS[name](canter.modules, specs), batch(4)
    outputs = module(data["observation"])
    expected = [module(data)[key] for key in module.out_keys]
    torch.testing.assert_close(list(outputs) if isinstance(outputs, tuple) else [outputs], expected)


def test_a_collected_log_prob_is_that_of_the_stored_action_even_when_saturated():
    module = TensorDictModule(lambda x: (x * 6, torch.full_like(x, 3)), ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(module, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True)
    with torch.no_grad():
        data = act(actor, batch(100))
    assert (data["action"].abs() > 0.999998).any()
    torch.testing.assert_close(actor.get_dist(data).log_prob(data["action"]), data["action_log_prob"])


def test_a_random_action_carries_gradients():
    actor = gaussian_actor(canter.modules)
    act(actor, batch(4))["action"].sum().backward()
    assert all(parameter.grad.abs().min() > 0 for parameter in actor.parameters())


def test_the_mean_of_a_squashed_gaussian_is_estimated():
    actor, data = gaussian_actor(canter.modules), batch(4)
    expected = actor.get_dist(data).sample((20_000,)).mean(0)
    torch.testing.assert_close(act(actor, data, "mean")["action"], expected, atol=0.1, rtol=0)


def test_safe_projects_a_drawn_action():
    spec = specs.Bounded(-0.1, 0.1, (2,))
    actor = gaussian_actor(canter.modules, "IndependentNormal", spec=spec, safe=True)
    assert spec.is_in(act(actor, batch(50))["action"])
    assert actor.spec["action"] == spec


def test_composite_distributions():
    keys = [("params", "move", "logits"), ("params", "fire", "logits")]
    module = TensorDictModule(lambda x: (x, x[..., :2]), ["observation"], keys)
    families = {"distribution_map": {"move": dist.Categorical, "fire": canter.modules.OneHotCategorical}}
    actor = ProbabilisticActor(
        module, ["params"], distribution_class=CompositeDistribution, distribution_kwargs=families
    )
    data = act(actor, batch(4))
    assert (data["move"].shape, data["fire"].shape) == ((4,), (4, 2))


def test_operators_share_weights_and_slice():
    both = shared_trunk(canter.modules)
    policy, critic = both.get_policy_operator(), both.get_value_operator()
    assert {*policy.parameters(), *critic.parameters()} == set(both.parameters())
    assert isinstance(policy.get_dist(batch(2)), TanhNormal)
    assert both[:1].out_keys == policy[:1].out_keys == ["hidden"]
    assert both.get_policy_head()[:-1].out_keys == ["loc", "scale"]


def test_tied_values_give_one_action():
    data = QValueModule("one_hot")(TensorDict(action_value=torch.tensor([2.0, 2.0, 1.0])))
    assert (data["action"].tolist(), data["chosen_action_value"].tolist()) == ([1, 0, 0], [2])


def test_tanh_module_reaches_its_bounds_exactly_and_fits_any_batch():
    low = torch.randn(500)
    spec = specs.Bounded(low, low + torch.rand(500) + 0.1).expand(8, 500)
    data = TanhModule(["x"], spec=spec)(TensorDict(x=torch.tensor([[-50.0], [50.0]]).expand(2, 500)))
    assert torch.equal(data["x"], torch.stack([spec.low[0], spec.high[0]]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Actor(nn.Identity(), safe=True), "needs a spec"),
        (lambda: Actor(nn.Identity(), spec=3), "one of canter's specs"),
        (lambda: ProbabilisticActor(nn.Identity(), ["logits"]), "Wrap the Identity"),
        (
            lambda: gaussian_actor(canter.modules, distribution_kwargs={"high": torch.tensor([1, math.inf])}),
            "finite bounds",
        ),
        (lambda: QValueModule(), "both missing"),
        (lambda: QValueModule("one_hot", spec=specs.Categorical(2)), "disagree"),
        (lambda: QValueModule(spec=specs.Bounded(0, 1)), "not Bounded"),
        (lambda: QValueModule("categorical")(batch(2)), "needs 'action_value'"),
        (lambda: QValueActor(nn.Linear(3, 4), spec=specs.OneHot(3))(batch(2)), "4 action values for 3"),
        (lambda: QValueActor(Actor(nn.Identity()), spec=specs.OneHot(3)), "action_value_key"),
        (lambda: TanhModule(["x"], spec=specs.Unbounded()), "Bounded spec"),
        (lambda: TanhModule(["x"], spec=specs.Bounded(0, math.inf)), "finite bounds"),
        (lambda: TanhModule(["x"], spec=specs.Bounded(0, 1), low=-1), "only one of them"),
        (lambda: TanhModule(["x"], ["y", "z"]), "one out key"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(UsageError, match=message):
        build()


def test_unknown_arguments_are_refused():
    for name in "LSTMModule", "GRUModule", "OneHotCategorical":
        with pytest.raises(TypeError, match=f"^{name}.*colour"):
            getattr(canter.modules, name)(2, 2, colour=1)
    with pytest.raises(TypeError, match=r"^ProbabilisticActor.*colour"):
        gaussian_actor(canter.modules, colour=1)


def test_a_batched_envs_bounds_fit_any_batch():
    low, high = torch.tensor([0.0, 2]).expand(8, 2), torch.full((8, 2), 4.0)
    module = TensorDictModule(lambda x: (x, x + 1), ["observation"], ["loc", "scale"])
    options = {"distribution_class": TanhNormal, "distribution_kwargs": {"low": low, "high": high}}
    actor = ProbabilisticActor(module, ["loc", "scale"], **options)
    assert actor(TensorDict(observation=torch.zeros(5, 2), batch_size=[5]))["action"].tolist() == [[2, 3]] * 5
