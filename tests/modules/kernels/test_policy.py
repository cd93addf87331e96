import copy

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    InteractionType,
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
    set_interaction_type,
    set_skip_existing,
)
from torch import distributions, nn

from canter.core.errors import UsageError
from canter.core.record import flatten
from canter.core.specs import Bounded, OneHot
from canter.modules import (
    MLP,
    Actor,
    ActorValueOperator,
    IndependentNormal,
    MaskedCategorical,
    OneHotCategorical,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)
from canter.modules.kernels.policy import fuse_policy


def mlp(outputs, inputs=4):
    return MLP(inputs, outputs, num_cells=[9])


def wrapped(network, *out_keys, **options):
    return TensorDictModule(network, ["observation"], list(out_keys), **options)


def discrete(family, in_keys=("logits",), **options):
    in_keys = in_keys if isinstance(in_keys, dict) else list(in_keys)
    options = {"return_log_prob": True} | options
    return ProbabilisticActor(wrapped(mlp(3), "logits"), in_keys, distribution_class=family, **options)


def continuous(family, network=None, **options):
    module = wrapped(network or nn.Sequential(mlp(6), NormalParamExtractor()), "loc", "scale")
    return ProbabilisticActor(
        module, ["loc", "scale"], distribution_class=family, distribution_kwargs=options, return_log_prob=True
    )


def make_data(*shape):
    entries = {
        "observation": torch.randn(*shape, 4),
        "goal": {"place": torch.randn(*shape, 2), "kind": torch.randint(2, (*shape, 3))},
        "action_mask": torch.rand(*shape, 3) < 0.5,
    }
    return TensorDict(entries, shape[:1])


MASKED = {"logits": "logits", "mask": "action_mask"}
DETERMINISTIC = {
    "wrapper": lambda: wrapped(nn.Linear(4, 2), "action"),
    "actor": lambda: Actor(mlp(2)),
    "joined": lambda: Actor(
        mlp(2, 9), ["observation", ("goal", "place"), ("goal", "kind")], [("arm", "act")]
    ),
    "sequence": lambda: TensorDictSequential(wrapped(mlp(5), "h"), Actor(mlp(2, 9), ["h", "observation"])),
    "named sequence": lambda: TensorDictSequential({"a": wrapped(mlp(4), "observation"), "b": Actor(mlp(2))}),
    "one network twice": lambda: TensorDictSequential(wrapped(net := mlp(4), "h"), Actor(net, ["h"])),
    "dropped output": lambda: wrapped(nn.Sequential(mlp(4), NormalParamExtractor()), "action", "_"),
    "greedy": lambda: QValueActor(mlp(3), action_space="categorical"),
    "greedy one-hot": lambda: QValueActor(mlp(3), spec=OneHot(3), action_mask_key="action_mask"),
}
DISCRETE = {
    "torch categorical": lambda: discrete(distributions.Categorical),
    "torch one-hot": lambda: discrete(distributions.OneHotCategorical),
    "one-hot": lambda: discrete(OneHotCategorical, out_keys=[("arm", "act")]),
    "masked": lambda: discrete(MaskedCategorical, MASKED),
    "masked one-hot": lambda: discrete(OneHotCategorical, MASKED, log_prob_key="logp"),
    "tensordict's own": lambda: ProbabilisticTensorDictSequential(
        wrapped(mlp(3), "logits"),
        ProbabilisticTensorDictModule(
            ["logits"], ["action"], distribution_class=distributions.Categorical, return_log_prob=True
        ),
    ),
}
CONTINUOUS = {
    "normal": lambda: continuous(IndependentNormal),
    "tanh": lambda: continuous(
        TanhNormal, nn.Sequential(*mlp(6), NormalParamExtractor("biased_softplus_0.3", 0.25))
    ),
    "stretched": lambda: continuous(TanhNormal, low=-0.3, high=2, tanh_loc=False),
    "boxed": lambda: continuous(TanhNormal, low=torch.tensor([-1.0, 0, -3]), high=torch.tensor(2.0)),
    "separate extractor": lambda: ProbabilisticActor(
        TensorDictSequential(
            wrapped(mlp(6), "h"), TensorDictModule(NormalParamExtractor(), ["h"], ["m", "s"])
        ),
        {"loc": "m", "scale": "s"},
        distribution_class=TanhNormal,
    ),
    "shared trunk": lambda: ActorValueOperator(
        wrapped(mlp(4), "observation"), continuous(IndependentNormal), ValueOperator(mlp(1))
    ),
}
RECOGNISED = DETERMINISTIC | DISCRETE | CONTINUOUS


@torch.no_grad()
def run_both(policy, data, mode):
    record = flatten(data.clone())
    with set_interaction_type(mode):
        torch.manual_seed(1)
        result = fuse_policy(policy)(record)
        torch.manual_seed(1)
        expected = flatten(policy(data.clone()))
    np.testing.assert_equal(record, flatten(data))
    result = record | result
    assert {k: (v.shape, v.dtype) for k, v in result.items()} == {
        k: (v.shape, v.dtype) for k, v in expected.items()
    }
    return result, expected


def assert_same_values(result, expected):
    for key, value in expected.items():
        np.testing.assert_allclose(result[key], value, rtol=1e-4, atol=1e-4, err_msg=str(key))


@pytest.mark.parametrize("shape", [(1,), (20,), (5, 2)])
@pytest.mark.parametrize("mode", [None, InteractionType.DETERMINISTIC])
@pytest.mark.parametrize("name", RECOGNISED)
def test_writes_what_the_module_writes(name, mode, shape):
    assert_same_values(*run_both(RECOGNISED[name](), make_data(*shape), mode))


@pytest.mark.parametrize("shape", [(20,), (5, 2)])
@pytest.mark.parametrize("name", CONTINUOUS)
def test_gaussian_draws_equal_the_modules_on_one_seed(name, shape):
    assert_same_values(*run_both(CONTINUOUS[name](), make_data(*shape), InteractionType.RANDOM))


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_draws_follow_the_modules_distribution(name):
    policy, data = DISCRETE[name](), make_data(1).expand(5000, 1).reshape(5000).clone()
    data["action_mask"][:] = torch.tensor([True, False, True])
    result, expected = run_both(policy, data, InteractionType.RANDOM)
    action_key, log_prob_key = policy.out_keys[-2:]
    action = torch.from_numpy(result[action_key])
    np.testing.assert_allclose(result[action_key].mean(0), expected[action_key].mean(0), atol=0.05)
    np.testing.assert_allclose(
        result[log_prob_key], policy.get_dist(data).log_prob(action).detach(), atol=1e-5
    )


def test_a_saturated_action_has_the_log_probability_that_a_loss_will_find():
    policy, data = CONTINUOUS["boxed"](), make_data(200)
    policy[0].module[0][-1].bias.data[:3] = torch.tensor([6.0, -9, 7])
    result, _ = run_both(policy, data, InteractionType.RANDOM)
    log_prob = policy.get_dist(data).log_prob(torch.from_numpy(result["action"])).detach()
    np.testing.assert_allclose(result["action_log_prob"], log_prob, atol=1e-3)


def test_the_modules_own_interaction_type_applies_when_none_is_set():
    policy = discrete(
        OneHotCategorical, default_interaction_type=InteractionType.RANDOM, return_log_prob=False
    )
    result, _ = run_both(policy, make_data(1).expand(200, 1).reshape(200), None)
    assert result["action"].any(0).all()


def test_bounds_of_a_batched_env():
    low = torch.tensor([-1.0, 0, -3]).expand(6, 3)
    policy = continuous(TanhNormal, low=low, high=low + 2)
    assert_same_values(*run_both(policy, make_data(6), InteractionType.RANDOM))


def test_a_bare_module_follows_its_weights_and_gives_way_to_hooks():
    network, data = mlp(2), make_data(3)
    fused = fuse_policy(network)
    for _ in range(2):
        result = fused(flatten(data))
        assert list(result) == ["action"]
        np.testing.assert_allclose(result["action"], network(data["observation"]).detach(), atol=1e-5)
        network.load_state_dict(mlp(2).state_dict(), assign=True)
    with network[1].register_forward_hook(print):
        assert fuse_policy(network) is None
    assert list(fuse_policy(network, action_key=("arm", "act"))(flatten(data))) == [("arm", "act")]


@pytest.mark.parametrize("name", RECOGNISED)
def test_a_hook_anywhere_stops_fusing(name):
    policy = RECOGNISED[name]()
    for module in policy.modules():
        if not isinstance(module, nn.ModuleList | nn.ModuleDict):
            with module.register_forward_hook(print):
                assert fuse_policy(policy) is None, module


class Doubling(TensorDictModule):
    def _call_module(self, tensors, **kwargs):
        return 2 * super()._call_module(tensors, **kwargs)


UNRECOGNISED = {
    "none": lambda: None,
    "function": lambda: copy.copy,
    "wrapped function": lambda: wrapped(torch.tanh, "action"),
    "function in a sequence": lambda: TensorDictSequential(Actor(mlp(2)), lambda data: data),
    "subclass": lambda: Doubling(mlp(2), ["observation"], ["action"]),
    "other layer": lambda: Actor(MLP(4, 2, num_cells=[3], activation_class=nn.ELU)),
    "lazy": lambda: Actor(nn.LazyLinear(2)),
    "safe": lambda: Actor(mlp(2), spec=Bounded(-1, 1, (2,)), safe=True),
    "not in place": lambda: wrapped(mlp(2), "action", inplace=False),
    "other method": lambda: wrapped(mlp(2), "action", method="extra_repr"),
    "two inputs, not joined": lambda: Actor(nn.Linear(6, 2), ["observation", ("goal", "place")]),
    "selected keys": lambda: DETERMINISTIC["sequence"]().select_out_keys("action"),
    "tolerant": lambda: TensorDictSequential(Actor(mlp(2)), partial_tolerant=True),
    "probabilities": lambda: discrete(distributions.Categorical, {"probs": "logits"}),
    "mask left out": lambda: discrete(MaskedCategorical),
    "own generator": lambda: discrete(OneHotCategorical, generator=torch.Generator()),
    "several samples": lambda: discrete(OneHotCategorical, num_samples=2),
    "mean": lambda: discrete(OneHotCategorical, default_interaction_type=InteractionType.MEAN),
    "other family": lambda: continuous(distributions.Normal),
    "bounded mean": lambda: continuous(TanhNormal, tanh_loc=True),
    "other events": lambda: continuous(IndependentNormal, event_dim=0),
    "bounds by row": lambda: continuous(TanhNormal, low=-torch.rand(5, 3)),
    "other scale": lambda: continuous(TanhNormal, nn.Sequential(mlp(6), NormalParamExtractor("exp"))),
}


@pytest.mark.parametrize("name", UNRECOGNISED)
def test_anything_else_is_left_to_torch(name):
    assert fuse_policy(UNRECOGNISED[name]()) is None


def test_modes_that_change_the_result_are_left_to_torch():
    for context in (set_skip_existing(True), torch.autocast("cpu")):
        with context:
            assert fuse_policy(Actor(mlp(2))) is None


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("actor", {"observation": np.zeros((3, 4))}, "'observation' is float64"),
        ("actor", {"observation": np.zeros((3, 4), np.int64)}, "is int64"),
        ("actor", {"observation": np.zeros((3, 8), np.float32)}, r"takes 4 .* shape \[8\]"),
        ("actor", {"observation": np.zeros(4, np.float32)}, r"shape \[\]"),
        ("actor", {"observation": torch.zeros(3, 4, dtype=torch.bfloat16)}, "bfloat16"),
        ("actor", {"observation": None}, "reads 'observation'"),
        ("joined", {("goal", "place"): np.zeros((3, 2))}, "float64"),
        ("joined", {("goal", "place"): np.zeros((3, 1, 2), np.float32)}, r"\[1, 2\]"),
        ("masked", {"action_mask": np.ones((3, 2), bool)}, "action_mask must"),
        ("greedy one-hot", {"action_mask": np.ones((3, 3), int)}, "action_mask must"),
    ],
)
def test_a_wrong_input_is_named(name, change, message):
    with pytest.raises(UsageError, match=message):
        fuse_policy(RECOGNISED[name]())(flatten(make_data(3)) | change)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: continuous(TanhNormal, nn.Sequential(mlp(5), NormalParamExtractor())), "two outputs"),
        (lambda: continuous(TanhNormal, low=-torch.ones(2)), "2 bounds for 3"),
        (lambda: QValueActor(mlp(3), spec=OneHot(4)), "3 action values for 4"),
    ],
)
def test_a_network_of_the_wrong_size_is_named(make, message):
    with pytest.raises(UsageError, match=message):
        fuse_policy(make())(flatten(make_data(3)))
