import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from canter.core.errors import UsageError
from canter.objectives.value import functional as ours


def column(*values):
    return torch.tensor(values).reshape(1, -1, 1)


def trajectories(shape=(3, 17, 1), dtype=torch.float32):
    done = torch.rand(shape) < 0.2
    value, next_value, reward, log_pi, log_mu = (torch.randn(shape).to(dtype) for _ in range(5))
    flags = {"done": done, "terminated": done & (torch.rand(shape) < 0.5)}
    values = {"state_value": value, "next_state_value": next_value, "reward": reward}
    return {"gamma": 0.9, "lmbda": 0.8, "log_pi": log_pi, "log_mu": log_mu, **values, **flags}


def estimates(module, data, **options):
    def call(name, *keys, **extra):
        return getattr(module, name)(
            **{key: data[key] for key in ("gamma", "reward", "done", *keys)}, **extra
        )

    bootstrap = ("next_state_value", "terminated")
    gae = call("generalized_advantage_estimate", "lmbda", "state_value", *bootstrap, **options)
    vtrace = call("vtrace_advantage_estimate", "log_pi", "log_mu", "state_value", *bootstrap, **options)
    return {
        "gae": gae[0],
        "gae_target": gae[1],
        "td0": call("td0_return_estimate", *bootstrap),
        "td1": call("td1_return_estimate", *bootstrap, **options),
        "td_lambda": call("td_lambda_return_estimate", "lmbda", *bootstrap, **options),
        "vtrace": vtrace[0],
        "vtrace_target": vtrace[1],
        "reward2go": call("reward2go", **options),
    }


def mapped(change, data):
    return {key: change(value) if isinstance(value, torch.Tensor) else value for key, value in data.items()}


def with_gradients(data):
    return mapped(lambda tensor: tensor.clone().requires_grad_(tensor.is_floating_point()), data)


@pytest.mark.parametrize("last_value", [50.0, np.nan, -np.inf])
@pytest.mark.parametrize("path", [dict, with_gradients])
def test_truncation_bootstraps_and_termination_does_not(last_value, path):
    data = {
        **dict.fromkeys(("gamma", "lmbda"), 0.5),
        **dict.fromkeys(("log_pi", "log_mu"), column(0.0, 0, 0)),
        "reward": column(1.0, 1, 1),
        "state_value": column(2.0, 4, 100),
        "next_state_value": column(4.0, 8, last_value),
        "done": column(False, True, True),
        "terminated": column(False, False, True),
    }
    assert {name: result.flatten().tolist() for name, result in estimates(ours, path(data)).items()} == {
        "gae": [1.25, 1, -99],
        "gae_target": [3.25, 5, 1],
        "td0": [3, 5, 1],
        "td1": [3.5, 5, 1],
        "td_lambda": [3.25, 5, 1],
        "vtrace": [1.5, 1, -99],
        "vtrace_target": [3.5, 5, 1],
        "reward2go": [1.5, 1, 1],
    }


def test_a_terminal_nan_stays_out_of_gradients():
    data = {**trajectories(), "gamma": torch.tensor(0.9)}
    data["next_state_value"][data["terminated"]] = np.nan
    data = with_gradients(data)
    sum(result.sum() for result in estimates(ours, data).values()).backward()
    assert all(data[key].grad.isfinite().all() for key in ("gamma", "next_state_value", "reward", "log_pi"))


@pytest.mark.parametrize(("shape", "time_dim"), [((3, 17, 1), -2), ((2, 2, 9, 3), -2), ((9, 2, 1), 0)])
def test_equal_to_torchrl(shape, time_dim):
    theirs = pytest.importorskip("torchrl.objectives.value.functional")
    data = trajectories(shape)
    assert_close(estimates(ours, data, time_dim=time_dim), estimates(theirs, data, time_dim=time_dim))


@given(st.lists(st.integers(1, 6), min_size=2, max_size=4), st.integers(0, 1), st.booleans())
def test_kernel_torch_and_numpy_agree_on_any_layout(shape, time_dim, tensor_factors):
    torch.manual_seed(0)
    data = trajectories(shape[::-1], torch.float64)
    if tensor_factors:
        data |= {"gamma": torch.rand(shape[::-1]), "lmbda": torch.rand(shape[::-1])}
    data = mapped(lambda tensor: tensor.permute(*reversed(range(len(shape)))), data)
    expected = estimates(ours, with_gradients(data), time_dim=time_dim)
    assert_close(estimates(ours, data, time_dim=time_dim), expected)
    arrays = estimates(ours, mapped(torch.Tensor.numpy, data), time_dim=time_dim)
    assert_close({name: torch.from_numpy(array) for name, array in arrays.items()}, expected)


def test_each_step_has_its_own_discounts():
    data = {**trajectories((8, 1)), "gamma": torch.rand(8, 1), "lmbda": torch.rand(8, 1)}
    advantage, expected = 0, []
    for t in reversed(range(8)):
        row = {key: value[t] for key, value in data.items()}
        error = (
            row["reward"] + row["gamma"] * row["next_state_value"] * ~row["terminated"] - row["state_value"]
        )
        advantage = error + row["gamma"] * row["lmbda"] * ~row["done"] * advantage
        expected.insert(0, advantage)
    assert_close(estimates(ours, data)["gae"], torch.stack(expected))


def test_vtrace_is_the_sum_of_the_paper():
    """Equation 1 of Espeholt et al., on each stretch that ends in a `done` or with the batch."""
    data = trajectories((40, 1), torch.float64)
    reward, value, done = data["reward"], data["state_value"], data["done"]
    ratio, next_value = (
        (data["log_pi"] - data["log_mu"]).exp(),
        data["next_state_value"] * ~data["terminated"],
    )
    rho, c = ratio.clamp(max=1.5), ratio.clamp(max=0.8)
    error = rho * (reward + 0.9 * next_value - value)
    ends = [next(t for t in range(s, 40) if done[t] or t == 39) for s in range(40)]
    v = [
        value[s] + sum(0.9 ** (t - s) * c[s:t].prod() * error[t] for t in range(s, ends[s] + 1))
        for s in range(40)
    ]
    next_v = torch.stack([next_value[s] if ends[s] == s else v[s + 1] for s in range(40)])
    del data["lmbda"]
    found = ours.vtrace_advantage_estimate(**data, rho_thresh=1.5, c_thresh=0.8)
    assert_close(found, (rho * (reward + 0.9 * next_v - value), torch.stack(v)))


def test_identities_between_estimators():
    data = trajectories()
    following = data["state_value"].roll(-1, 1)
    data["next_state_value"] = data["next_state_value"].where(data["done"], following)
    data["log_mu"] = data["log_pi"]
    some, none, full = (estimates(ours, {**data, "lmbda": lmbda}) for lmbda in (0.8, 0, 1))
    assert_close(some["gae_target"], some["td_lambda"])
    assert_close(none["td_lambda"], some["td0"])
    assert_close(full["td_lambda"], some["td1"])
    assert_close(some["vtrace_target"], some["td1"])
    assert_close(some["vtrace"], full["gae"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64])
def test_any_dtype(dtype):
    data = trajectories(dtype=dtype)
    results = estimates(ours, {**data, "done": data["done"].to(dtype)})
    exact = estimates(ours, mapped(lambda x: x if x.dtype is torch.bool else x.double(), data))
    assert_close(results, mapped(lambda x: x.to(dtype if dtype.is_floating_point else torch.float32), exact))


def test_inputs_are_left_alone_and_devices_are_kept():
    data = trajectories()
    before = mapped(torch.clone, data)
    estimates(ours, data)
    assert_close(data, before, rtol=0, atol=0)
    on_meta = {**mapped(lambda tensor: tensor.to("meta"), data), "gamma": torch.tensor(0.9)}
    assert all(result.is_meta for result in estimates(ours, on_meta).values())


@pytest.mark.parametrize("key", ["state_value", "next_state_value", "done", "terminated", "gamma"])
def test_a_shape_that_would_broadcast_is_an_error(key):
    data = {**trajectories((4, 4, 1)), "gamma": torch.rand(4, 4, 1)}
    with pytest.raises(UsageError, match=rf"{key} has shape \[4, 4\]"):
        estimates(ours, {**data, key: data[key].squeeze(-1)})


def test_a_missing_time_dimension_is_an_error():
    with pytest.raises(UsageError, match="time_dim"):
        estimates(ours, trajectories((5,)))
