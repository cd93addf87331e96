"""The routine that collects for a run is held to the one rollout loop, which `env.rollout` and the collectors use."""

import numpy as np
import pytest
import torch

from canter.envs import GymEnv, SerialEnv
from canter.envs.twins import CartPole, Pendulum
from canter.training import Actor, CategoricalHead, Envs, EnvSettings, GaussianHead, QValueHead, TanhHead
from canter.training.spaces.interface import Interface


def gym(name):
    return SerialEnv(3, lambda: GymEnv(name, categorical_action_encoding=True))


CASES = {
    "compiled": (lambda: CartPole().batched(3), CartPole, CategoricalHead, {}),
    "compiled, with options": (
        lambda: CartPole().batched(3),
        CartPole,
        lambda: QValueHead(0.0),
        {"epsilon": 0.5},
    ),
    "compiled, stretched": (lambda: Pendulum().batched(3), Pendulum, GaussianHead, {}),
    "carried noise": (
        lambda: gym("Pendulum-v1"),
        lambda: GymEnv("Pendulum-v1"),
        lambda: TanhHead(0.3, 0.2),
        {},
    ),
    "one-hots": (lambda: gym("FrozenLake-v1"), lambda: GymEnv("FrozenLake-v1"), CategoricalHead, {}),
}


def make_envs(case, normalizes, is_tight):
    make, single, head, _ = CASES[case]
    settings = EnvSettings(seed=3, hidden=(8,), device="cpu", normalize_observations=normalizes)
    interface = Interface(single().observation_space, single().action_space)
    envs = Envs(make(), interface, settings)
    torch.manual_seed(0)
    envs.follow(actor := Actor(settings, interface, head()), 70)
    envs._loop = envs._loop if is_tight else None
    return envs, actor


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_array_equal(found[key], array, strict=True, err_msg=str(key))


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_batches_equal_the_rollout_loops_and_either_goes_on_from_the_other(case, normalizes):
    pair, options = [make_envs(case, normalizes, is_tight) for is_tight in (True, False)], CASES[case][3]
    for turn in range(5):
        batches = [envs.collect(**options) for envs, _ in pair]
        assert_same(*batches)
        assert pair[0][0]._drain_figures() == pair[1][0]._drain_figures()
        for _, actor in pair if turn == 1 else ():
            actor.head[0].weight.data = actor.head[0].weight.data * 2
        if turn == 2:
            states = [envs._state() for envs, _ in pair]
            for (envs, _), state in zip(pair, reversed(states), strict=True):
                envs._restore(state)
    assert pair[0][0]._loop._pinned.plan.as_call()
