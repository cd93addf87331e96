"""Each fused update against autograd on the public loss, with the optimisers and the targets."""

import numpy as np
import pytest
import torch

from canter.core.errors import UsageError
from canter.modules.kernels.draws import epsilon_greedy
from canter.fused.temporal import TemporalDifference
from tests.algorithms.off_policy_tasks import Delayed, built

ROWS = 24
CASES = [
    ("dqn", True, {"double": False, "dueling": False, "loss_function": "l2", "tau": 1.0, "target_every": 3}),
    (
        "dqn",
        True,
        {"double": True, "dueling": True, "loss_function": "smooth_l1", "tau": 0.3, "target_every": 1},
    ),
    ("sac", True, {}),
    ("sac", True, {"target_entropy": 0.2, "num_critics": 3, "activation": "tanh"}),
    ("sac", False, {"alpha": 0.7}),
    ("sac", False, {"fixed_alpha": True, "num_critics": 1, "loss_function": "smooth_l1", "hidden": ()}),
    ("sac", False, {"threads": 2, "target_entropy": 0.5, "num_critics": 3, "max_grad_norm": 0.1}),
    ("ddpg", False, {"actor_lr": 0.003}),
    ("td3", False, {"policy_noise": 2.0, "noise_clip": 1.5}),
    ("td3", False, {"threads": 2}),
    ("redq", False, {"num_critics": 4, "policy_delay": 3}),
    ("redq", False, {"num_critics": 3, "policy_delay": 2, "threads": 2}),
]


def random_batch(rng, discrete, extras):
    batch = {
        "observation": rng.standard_normal((ROWS, 2), np.float32),
        "action": rng.integers(3, size=ROWS) if discrete else rng.uniform(-1, 1, (ROWS, 2)).astype("f"),
        ("next", "observation"): rng.standard_normal((ROWS, 2), np.float32),
        ("next", "reward"): rng.standard_normal((ROWS, 1), np.float32),
        ("next", "terminated"): rng.random((ROWS, 1)) < 0.3,
    }
    if discrete:  # Some of the next masks allow nothing.
        batch["action_mask"] = (rng.random((ROWS, 3)) < 0.5) | (np.arange(3) == batch["action"][:, None])
        batch["next", "action_mask"] = rng.random((ROWS, 3)) < 0.5
    if extras:
        batch |= {
            "priority_weight": rng.random(ROWS, np.float32),
            "steps_to_next_obs": rng.integers(1, 4, ROWS),
        }
    return batch


@pytest.mark.parametrize(("name", "discrete", "settings"), CASES)
def test_updates_equal_autograd(name, discrete, settings):
    # A large epsilon lets the size of a gradient show in the weights.
    settings = {"lr": 0.03, "adam_eps": 0.01, "tau": 0.2, "gamma": 0.8} | settings
    results = []
    for backend in ("fused", "torch"):
        with built(
            name, lambda: Delayed(discrete, masked=discrete), backend=backend, **settings
        ) as algorithm:
            rng, steps = np.random.default_rng(0), []
            first = {key: value.clone() for key, value in algorithm.networks.state_dict().items()}
            for update in range(7):
                errors = algorithm.learn(random_batch(rng, discrete, extras=update > 2))
                steps.append({"errors": torch.as_tensor(errors), **algorithm.latest_figures()})
            results.append((steps, algorithm.networks.state_dict()))
    torch.testing.assert_close(*results, rtol=2e-4, atol=2e-5)
    unmoved = [key for key, value in results[0][1].items() if torch.equal(value, first[key])]
    assert unmoved == ["log_alpha.0"] * ("fixed_alpha" in settings)
    assert any(key.startswith("targets") for key in first)


def test_a_second_thread_changes_no_bit():
    weights = []
    for threads in (1, 2):
        with built("redq", lambda: Delayed(False), threads=threads, policy_delay=2) as algorithm:
            rng = np.random.default_rng(0)
            for _ in range(20):
                algorithm.learn(random_batch(rng, False, True))
            weights.append(algorithm.networks.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_terminated_row_ignores_its_next_value_and_others_discount_by_their_steps():
    batch = {
        ("next", "reward"): np.ones((2, 1), "f"),
        ("next", "terminated"): np.array([[True], [False]]),
        "steps_to_next_obs": np.array([1, 2]),
        "priority_weight": np.array([1, 0.25], "f"),
    }
    difference = TemporalDifference(0.5, "l2")
    difference.aim(batch, np.array([np.nan, 4], "f"))
    loss, _, errors = difference.fit(np.zeros((2, 1), "f"), None)
    assert (loss, errors.tolist()) == (1.0, [1, 2])
    with pytest.raises(UsageError, match="action 3 is not one"):
        difference.fit(np.zeros((2, 3), "f"), np.array([0, 3]))


@pytest.mark.parametrize(
    ("mask", "epsilon", "expected"),
    [
        (None, 0.0, [0, 0, 1, 0]),
        (None, 0.4, [0.1, 0.1, 0.7, 0.1]),
        ([1, 1, 0, 1], 0.3, [0.1, 0.8, 0, 0.1]),
        ([0, 1, 0, 1], 1.0, [0, 0.5, 0, 0.5]),
        ([0, 0, 0, 0], 1.0, [0.25] * 4),
    ],
)
def test_epsilon_greedy_spreads_over_the_legal_actions(mask, epsilon, expected):
    scores = np.tile(np.array([0, 2, 3, 1], "f"), (20_000, 1))
    mask = None if mask is None else np.tile(np.array(mask, bool), (20_000, 1))
    shares = (
        np.bincount(epsilon_greedy(scores, mask, epsilon, np.random.default_rng(0)), minlength=4) / 20_000
    )
    np.testing.assert_allclose(shares, expected, rtol=0.06)
