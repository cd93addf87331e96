import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from canter.core.errors import UsageError
from canter.modules import ValueOperator
from canter.objectives import value as ours
from canter.objectives.value.functional import vtrace_advantage_estimate
from tests.objectives.cases import batch_for, networks

ESTIMATORS = [
    ("GAE", {"lmbda": 0.8}),
    ("GAE", {"lmbda": 0.8, "average_gae": True}),
    ("GAE", {"lmbda": 0.8, "time_dim": 0}),
    ("TD0Estimator", {}),
    ("TD1Estimator", {}),
    ("TDLambdaEstimator", {"lmbda": torch.tensor(0.8)}),
]


@pytest.fixture
def critic():
    return ValueOperator(nn.Linear(4, 1))


@pytest.fixture
def batch():
    return batch_for("A2CLoss")


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(("name", "options"), ESTIMATORS)
def test_equal_to_torchrl(name, options, critic, batch):
    theirs = pytest.importorskip("torchrl.objectives.value")
    found, expected = (
        getattr(library, name)(gamma=0.9, value_network=critic, **options)(batch.clone())
        for library in (ours, theirs)
    )
    assert_close(dict(found.items(True, True)), dict(expected.items(True, True)))
    assert not found.requires_grad


@pytest.mark.parametrize(("name", "options"), ESTIMATORS)
def test_stored_values_and_value_estimate_give_the_same(name, options, critic, batch):
    estimator = getattr(ours, name)(gamma=0.9, value_network=critic, **options)
    target = estimator.value_estimate(batch)
    assert "state_value" not in batch
    assert_close(estimator(batch).pop("value_target"), target)
    assert_close(getattr(ours, name)(gamma=0.9, value_network=None, **options)(batch)["value_target"], target)


def test_truncation_bootstraps_from_the_true_last_observation():
    following = {"observation": [[2.0], [3.0]], "reward": [[1.0], [1.0]], "done": [[False], [True]]}
    following = {
        key: torch.tensor(value) for key, value in {**following, "terminated": [[False]] * 2}.items()
    }
    batch = TensorDict({"observation": torch.tensor([[1.0], [2.0]]), "next": following}, [2])
    estimator = ours.TD0Estimator(gamma=0.5, value_network=ValueOperator(nn.Identity()))
    assert estimator(batch)["value_target"].flatten().tolist() == [2, 2.5]


def test_shifted_runs_the_network_on_few_next_observations_and_changes_nothing(critic, batch):
    done = batch["next", "done"]
    batch["next", "observation"][:, :-1] = batch["next", "observation"].where(
        done, batch["observation"].roll(-1, 1)
    )[:, :-1]
    expected = ours.GAE(gamma=0.9, lmbda=0.8, value_network=critic)(batch.clone())
    rows = []
    critic.module.register_forward_hook(lambda _, inputs, output: rows.append(output.numel()))
    found = ours.GAE(gamma=0.9, lmbda=0.8, value_network=critic, shifted=True)(batch)
    assert_close(dict(found.items(True, True)), dict(expected.items(True, True)))
    assert rows == [30, done[:, :-1].sum() + 5]


def test_n_step_rows_are_not_shifted(critic, batch):
    batch["steps_to_next_obs"] = torch.full((5, 6), 2)
    estimators = (ours.TD0Estimator(gamma=0.9, value_network=critic, shifted=each) for each in (True, False))
    assert_close(*(estimator.value_estimate(batch) for estimator in estimators))


@pytest.mark.parametrize("options", [{}, {"shifted": True}, {"average_gae": True}])
def test_padding_reaches_no_step_of_an_unfinished_trajectory(options, critic, batch):
    gae, padded = ours.GAE(gamma=0.9, lmbda=0.8, value_network=critic, **options), batch.clone()
    padded["collector", "mask"] = (torch.arange(6) < 4).expand(5, 6)
    assert_close(gae(padded)["advantage"][:, :4], gae(batch[:, :4])["advantage"])


def test_the_dimension_named_time_is_time(critic, batch):
    gae = ours.GAE(gamma=0.9, lmbda=0.8, value_network=critic)
    time_first = batch.permute(1, 0).refine_names("time", None)
    assert_close(gae(time_first)["advantage"].transpose(0, 1), gae(batch)["advantage"])


def test_differentiable_keeps_the_gradient_of_the_current_value(critic, batch):
    ours.TD0Estimator(gamma=0.9, value_network=critic, differentiable=True)(batch)[
        "advantage"
    ].sum().backward()
    assert critic.module.bias.grad == -30


def test_vtrace_weighs_the_stored_actions(batch):
    actor, critic = networks("A2CLoss")
    ours.VTrace(gamma=0.9, actor_network=actor, value_network=critic, rho_thresh=2.0)(batch)
    log_pi = actor.get_dist(batch.clone()).log_prob(batch["action"])
    values = (
        batch["state_value"],
        *(batch["next", key] for key in ("state_value", "reward", "done", "terminated")),
    )
    expected = vtrace_advantage_estimate(
        0.9, log_pi[..., None], batch["action_log_prob"][..., None], *values, 2.0
    )
    assert_close((batch["advantage"], batch["value_target"]), expected)


def test_nested_keys_with_a_dimension_of_agents():
    flat = batch_for("A2CLoss", (3, 6, 2))
    agents = TensorDict({"agents": flat.exclude("next"), ("next", "agents"): flat["next"]}, [3, 6])
    layer = nn.Linear(4, 1)
    gae = ours.GAE(
        gamma=0.9,
        lmbda=0.8,
        value_network=ValueOperator(layer, [("agents", "observation")], [("agents", "v")]),
    )
    gae.set_keys(
        value=("agents", "v"),
        **{key: ("agents", key) for key in ("reward", "done", "terminated", "advantage")},
    )
    expected = ours.GAE(gamma=0.9, lmbda=0.8, value_network=ValueOperator(layer), time_dim=1)(flat)
    assert_close(gae(agents)["agents", "advantage"], expected["advantage"])


def test_mistakes_are_named(critic, batch):
    gae = ours.GAE(gamma=0.9, lmbda=0.8, value_network=critic)
    with pytest.raises(UsageError, match="n-step"):
        gae(batch.clone().set("steps_to_next_obs", torch.full((5, 6), 2)))
    with pytest.raises(UsageError, match="batch size"):
        gae(TensorDict(batch.to_dict(), []))
    with pytest.raises(KeyError, match="reward"):
        gae(batch.exclude(("next", "reward")))
    with pytest.raises(UsageError, match="Did you mean advantage"):
        gae.set_keys(advantages="a")
    with pytest.raises(UsageError, match="gamma"):
        ours.TD0Estimator(gamma=99, value_network=critic)
    with pytest.raises(TypeError, match=r"^GAE\(\).*vectorized"):
        ours.GAE(gamma=0.9, lmbda=0.8, value_network=critic, vectorized=True)
