"""A collector captures any torch policy. What it writes is held to the module itself."""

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
)
from torch import distributions, nn

from canter.collectors import Collector
from canter.collectors.captured import CapturedPolicy
from canter.core.errors import UsageError
from canter.core.record import flatten
from canter.core.specs import Bounded, Composite, OneHot
from canter.envs import EnvBase, GymEnv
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
from tests.collectors.common import take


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
OTHERS = {
    "function inside": lambda: wrapped(torch.tanh, "action"),
    "layer norm": lambda: Actor(nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.GELU(), nn.Linear(5, 2))),
    "safe": lambda: Actor(mlp(2), spec=Bounded(-0.1, 0.1, (2,)), safe=True),
    "torch normal": lambda: continuous(distributions.Normal),
}
POLICIES = DETERMINISTIC | DISCRETE | CONTINUOUS | OTHERS
QUICK = ("joined", "named sequence", "greedy one-hot", "masked", "boxed", "shared trunk", "layer norm")


def captured(policy, rows, action_key="action"):
    env = EnvBase(batch_size=[rows])
    env.observation_spec = Bounded(-9, 9, (rows, 4))
    env.action_spec = Composite({action_key: Bounded(-1, 1, (rows, 2))}, shape=[rows])
    return CapturedPolicy(policy, env)


def is_replayed(flat_policy):
    return all(pinned.plan for pinned in flat_policy._call._pinned.values())


@pytest.mark.parametrize("mode", [InteractionType.RANDOM, InteractionType.DETERMINISTIC])
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in POLICIES]
)
@torch.no_grad()
def test_writes_what_the_module_writes_on_one_seed(name, mode):
    policy = POLICIES[name]()
    flat_policy = captured(policy, 20, "action" if "action" in policy.out_keys else ("arm", "act"))
    for seed in range(4):
        data = make_data(20)
        record = flatten(data.clone())
        with set_interaction_type(mode):
            torch.manual_seed(seed)
            result = record | flat_policy(record)
            torch.manual_seed(seed)
            expected = flatten(policy(data.clone()))
        np.testing.assert_equal(record, flatten(data))
        assert result.keys() == expected.keys()
        for key, value in expected.items():
            np.testing.assert_allclose(
                result[key], value, rtol=1e-4, atol=1e-4, strict=True, err_msg=str(key)
            )
    assert is_replayed(flat_policy)


@torch.no_grad()
def test_a_bare_module_follows_its_weights_and_its_hooks():
    network, data = mlp(2), make_data(3)
    flat_policy, seen = captured(network, 3), []
    for _ in range(3):
        np.testing.assert_allclose(
            flat_policy(flatten(data))["action"], network(data["observation"]), atol=1e-5
        )
        network.load_state_dict(mlp(2).state_dict(), assign=True)
    network[1].register_forward_hook(lambda *_: seen.append(1))
    for _ in range(5):
        flat_policy(flatten(data))
    assert len(seen) == 5


@torch.no_grad()
def test_the_interaction_type_may_change_between_calls():
    policy, record = CONTINUOUS["normal"](), flatten(make_data(3))
    flat_policy = captured(policy, 3)
    for mode in [InteractionType.RANDOM] * 2 + [InteractionType.DETERMINISTIC, InteractionType.RANDOM] * 2:
        with set_interaction_type(mode):
            result = flat_policy(record)
        assert np.array_equal(result["action"], result["loc"]) == (mode is InteractionType.DETERMINISTIC)


def test_a_network_that_does_not_fit_the_observation_is_named():
    with pytest.raises(UsageError, match=r"'observation' is float32 of shape \[3\]"):
        take(Collector(GymEnv("Pendulum-v1"), mlp(1), frames_per_batch=2))
