import functools

import gymnasium
import numpy as np
import pytest
import torch

import canter
from canter.envs import GymEnv, StepCounter
from canter.training.experience.episodes import EpisodeLog, RewardScaler
from tests.algorithms.building import built
from tests.toy_envs import GymCounter
from tests.toy_tasks import ArrayMatch, Forbidden, Match, Recall, make_torso, play

QUICK = {"frames": 3000, "num_envs": 8, "rollout_steps": 16, "lr": 5e-3, "hidden": 32}


def test_ppo_solves_cartpole_with_no_flags(train):
    agent = train("ppo", "CartPole-v1")
    assert agent.summary["backend"] == "fused"
    assert agent.summary["return"] >= 490
    assert play(canter.load(agent.run), gymnasium.make("CartPole-v1"), 3) >= 475


@pytest.mark.parametrize("act", ["discrete", "box"])
@pytest.mark.parametrize("backend", [pytest.param("fused", marks=pytest.mark.slow), "torch"])
@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "reinforce"])
def test_each_algorithm_learns_on_each_backend(train, algorithm, backend, act):
    settings = QUICK | {"frames": 2000 if algorithm == "ppo" else 8000, "lr": 1e-2, "initial_log_std": -1}
    agent = train(algorithm, functools.partial(Match, act=act), backend=backend, **settings)
    assert play(agent, Match(act=act)) > 0.85


@pytest.mark.parametrize(
    ("observe", "act"),
    [
        ("badly scaled", "discrete"),
        ("discrete", "multi"),
        ("tuple", "dict"),
        ("dict", "discrete"),
        ("image", "discrete"),
        ("image and vector", "multi"),
    ],
)
@pytest.mark.parametrize("backend", ["torch", pytest.param("fused", marks=pytest.mark.slow)])
def test_ppo_learns_in_every_kind_of_space(train, observe, act, backend):
    make = functools.partial(Match, observe, act)
    own = {"frames": 1000, "lr": 1e-3} if "image" in observe else {"initial_log_std": -1}
    agent = train("ppo", make, backend=backend, **QUICK | own)
    assert play(canter.load(agent.run), make()) > 0.85


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "reinforce"])
def test_the_backends_train_the_same_weights(train, algorithm, env):
    settings = {"frames": 512, "num_envs": 4, "rollout_steps": 32, "eval_episodes": 1, "lr": 1e-3}
    fused, autograd = (train(algorithm, env, backend=name, **settings) for name in ("fused", "torch"))
    torch.testing.assert_close(fused.policy.state_dict(), autograd.policy.state_dict(), atol=2e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_compile_backend_trains_the_same_weights(train):
    settings = {"frames": 512, "num_envs": 4, "rollout_steps": 32, "epochs": 2, "eval_episodes": 1}
    fused, compiled = (train("ppo", "CartPole-v1", backend=name, **settings) for name in ("fused", "compile"))
    torch.testing.assert_close(fused.policy.state_dict(), compiled.policy.state_dict(), atol=2e-4, rtol=1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("backend", ["torch", "compile"])
def test_ppo_learns_on_a_gpu(train, backend):
    assert play(train("ppo", Match, device="cuda", backend=backend, **QUICK), Match()) > 0.85


def test_only_a_recurrent_policy_recalls_a_cue(train):
    settings = QUICK | {"frames": 6000, "epochs": 4, "lr": 1e-2}
    assert (
        play(canter.load(train("ppo", Recall, recurrent=True, memory_size=16, **settings).run), Recall())
        > 0.95
    )
    assert play(train("ppo", Recall, **settings), Recall()) < 0.7


@pytest.mark.parametrize(
    ("mask_in", "backend"), [("info", "fused"), ("observation", "torch"), ("method", "fused")]
)
def test_masked_ppo_takes_the_best_legal_action(train, mask_in, backend):
    agent = train("ppo", functools.partial(Forbidden, mask_in), backend=backend, **QUICK)
    observation = np.zeros(1, np.float32)
    for mask, best in (([1, 1, 1, 0], 2), ([1, 1, 0, 1], 3)):
        if mask_in == "observation":
            assert agent.act({"observation": observation, "action_mask": np.int8(mask)}) == best
        else:
            assert agent.act(observation, mask=mask) == best


def test_a_canter_env_trains_with_its_own_transforms_and_one_hot_actions(train):
    agent = train(
        "ppo", lambda: GymEnv("CartPole-v1").append_transform(StepCounter(5)), frames=256, num_envs=2
    )
    assert agent.summary["return"] == 5
    assert sorted(agent.act(np.zeros(4)).tolist()) == [0, 1]


def test_an_array_env_is_asked_for_the_whole_batch(train):
    assert train("ppo", ArrayMatch, **QUICK).summary["return"] == 1


def test_the_users_torso_by_name_and_as_an_object(train):
    named = train("ppo", Match, network="tests.toy_tasks:make_torso", **QUICK | {"frames": 1500})
    assert play(canter.load(named.run), Match()) == 1
    run = train("ppo", Match, network=make_torso(3), frames=1, num_envs=2, rollout_steps=4).run
    with pytest.raises(ValueError, match="Pass that again"):
        canter.load(run)
    assert canter.load(run, network=make_torso(3)).act(np.zeros(3)) in (-1, 0, 1)


@pytest.mark.parametrize(("truncate", "targets"), [(True, [2.25, 2.5]), (False, [1.5, 1.0])])
def test_a_time_limit_bootstraps_from_the_true_last_observation(truncate, targets):
    plain = {"normalize_observations": False, "normalize_rewards": False, "hidden": ()}
    with built(
        "ppo",
        functools.partial(GymCounter, 2, truncate),
        num_envs=1,
        rollout_steps=4,
        gamma=0.5,
        gae_lambda=1,
        **plain,
    ) as ppo:
        ppo.critic[0].weight.data.fill_(1)  # V(s) = s
        columns = ppo.advantages(ppo.experience.collect())
    assert columns["value_target"].ravel().tolist() == targets * 2


def test_episode_sums_span_batches():
    reward, done = np.ones((1, 2, 1), np.float32), np.array([[[False], [False]], [[True], [False]]])[:, None]
    log, scaler = EpisodeLog(1), RewardScaler(1, 0.5)
    for flags in done:
        log.add(reward, flags)
        scaler.observe(reward, flags)
    assert log.drain() == {"episodes": 1, "return": 3, "length": 3}
    assert log.drain() == {}
    np.testing.assert_allclose(scaler.scale(reward), 1 / np.std([1, 1.5, 1.75, 1]), rtol=1e-6)
