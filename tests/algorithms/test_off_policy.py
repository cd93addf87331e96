import functools
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import canter
from canter.core.errors import UsageError
from canter.core.record import wrap
from canter.runs.catalogue import algorithm_class
from canter.runs.folder import RunFolder
from canter.sources.envs.naming import env_source
from canter.training.buffer import bytes_per_row
from tests.algorithms import building
from tests.algorithms.building import run_to
from tests.algorithms.off_policy_tasks import Delayed
from tests.toy_envs import GymCounter

KINDS = [("dqn", True), ("sac", True), ("sac", False), ("ddpg", False), ("td3", False), ("redq", False)]
KINDS += [("stride", True), ("stride", False)]
QUIET = {"progress": False, "eval_episodes": 1}
SMALL = {
    "hidden": (16, 16),
    "batch_size": 16,
    "warmup_frames": 20,
    "preset": False,
    "backend": "torch",
    **QUIET,
}
built = functools.partial(building.built, hidden=(16, 16), batch_size=16)


def bounded_counter(length=3, truncate=False):
    env = GymCounter(length, truncate)
    env.action_space = gymnasium.spaces.Discrete(2)
    return env


def noisy_torso(inputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Dropout(0.1))


def sample_of(algorithm, rows):
    buffer = algorithm.replay._buffer
    buffer.batch_size = rows
    return buffer.draw(algorithm.experience)


def networks_of(path):
    return RunFolder(path).load_checkpoint()["algorithm"]["networks"]


@pytest.mark.parametrize(
    ("name", "discrete", "view"),
    [
        *(pytest.param(*kind, "vector", marks=[pytest.mark.slow] * (kind[0] == "redq")) for kind in KINDS),
        pytest.param("dqn", True, "index", marks=pytest.mark.slow),
        pytest.param("dqn", True, "image", marks=pytest.mark.slow),
        pytest.param("stride", True, "image", marks=pytest.mark.slow),
        pytest.param("stride", False, "dict", marks=pytest.mark.slow),
        pytest.param("sac", True, "dict", marks=pytest.mark.slow),
    ],
)
def test_learns_a_delayed_reward(name, discrete, view, tmp_path):
    frames = 250 if name == "redq" else 700 if view in ("image", "dict") else 1000
    env = functools.partial(Delayed, discrete, view, masked=discrete)
    settings = {"frames": frames, "warmup_frames": 100, "target_every": 2, "tau": 0.05, "eval_episodes": 20}
    if view == "dict" and not discrete:  # With the defaults for images, the actor would take 75 small steps.
        settings |= {"updates_per_frame": 1, "lr": 2e-3}
    agent = canter.train(name, env, out=tmp_path, progress=False, threads=1, **settings)
    assert agent.summary["return"] > 0.88  # Random actions get about 0.55.


@pytest.mark.parametrize(
    "backend", ["torch", *(pytest.param(name, marks=pytest.mark.slow) for name in ("fused", "compile"))]
)
@pytest.mark.parametrize(("name", "discrete"), KINDS)
def test_resuming_is_exact(name, discrete, backend, tmp_path):
    settings = SMALL | {
        "frames": 90,
        "log_every": 3,
        "num_envs": 3,
        "buffer_size": 40,
        "updates_per_frame": 0.4,
    }
    settings |= {"prioritized": True, "n_step": 3, "lr_schedule": "linear", "backend": backend}
    settings |= {"ddpg": {"noise_theta": 0.15}, "redq": {"num_critics": 3, "policy_delay": 4}}.get(name, {})
    assert_resumes_exactly(name, "CartPole-v1" if discrete else "Pendulum-v1", settings, tmp_path)


@pytest.mark.parametrize(("name", "view"), [("dqn", "image"), ("td3", "dict"), ("sac", "vector")])
def test_resuming_is_exact_behind_a_torso(name, view, tmp_path):
    settings = SMALL | {"frames": 64, "log_every": 4, "updates_per_frame": 0.25, "threads": 1}
    network = noisy_torso if view == "vector" else None
    assert_resumes_exactly(name, functools.partial(Delayed, name == "dqn", view), settings, tmp_path, network)


def assert_resumes_exactly(name, env, settings, tmp_path, network=None):
    torch.compiler.reset()
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    canter.train(name, env, out=whole, network=network, **settings)
    stopped = canter.train(
        name, env, out=broken, network=network, callback=lambda row: row["frames"] < 47, **settings
    )
    resumed = canter.resume(broken, env=env, network=network, progress=False)
    assert 0 < stopped.summary["updates"] < resumed.summary["updates"]
    torch.testing.assert_close(networks_of(whole), networks_of(broken), rtol=0, atol=0)
    rows = [[row | {"seconds": 0} for row in RunFolder(path).read_metrics()] for path in (whole, broken)]
    assert rows[0] == rows[1]


UPDATES = [
    ("dqn", True, {"double": False, "dueling": False, "loss_function": "l2", "target_every": 3}),
    ("dqn", True, {"tau": 0.3, "target_every": 1, "prioritized": True}),
    ("sac", True, {"target_entropy": 0.2, "num_critics": 3, "activation": "tanh"}),
    ("sac", False, {"alpha": 0.7, "prioritized": True, "n_step": 2, "max_grad_norm": 0.1}),
    ("sac", False, {"fixed_alpha": True, "num_critics": 1, "loss_function": "smooth_l1", "hidden": ()}),
    ("ddpg", False, {"actor_lr": 0.003}),
    ("td3", False, {"policy_noise": 2.0, "noise_clip": 1.5}),
    ("redq", False, {"num_critics": 4, "policy_delay": 3}),
    ("stride", False, {"pessimism": 0.2, "prioritized": True}),
    ("stride", True, {"bins": 11}),
]


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "discrete", "settings"), UPDATES)
def test_captured_updates_equal_autograds(name, discrete, settings):
    results, env = [], functools.partial(Delayed, discrete, masked=discrete)
    for backend in ("fused", "torch"):
        given = settings | {"backend": backend, "warmup_frames": 30, "updates_per_frame": 1, "adam_eps": 1e-4}
        with built(name, env, **given) as algorithm:
            results.append((run_to(algorithm, 36), algorithm._weights()))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_delayed_actors_wait_for_their_turn():
    with built("td3", "Pendulum-v1", warmup_frames=20, policy_delay=3) as algorithm:
        run_to(algorithm, 20)
        weight, moved = algorithm.actor.head[0].weight, []
        for _ in range(6):
            before, figures = weight.clone(), algorithm.advance()
            moved.append((not torch.equal(before, weight), "loss_actor" in figures))
    assert moved == [(False, False), (False, False), (True, True)] * 2


def test_a_fixed_alpha_is_not_taken_from_another_run(train):
    first = train("sac", "Pendulum-v1", frames=24, alpha=0.5, **SMALL)
    second = train("sac", "Pendulum-v1", frames=24, alpha=0.2, fixed_alpha=True, init_from=first.run, **SMALL)
    assert RunFolder(second.run).read_metrics()[-1]["alpha"] == pytest.approx(0.2)


def test_init_from_goes_between_algorithms_with_the_same_networks(train):
    first = train("ddpg", "Pendulum-v1", frames=24, **SMALL)
    second = train("td3", "Pendulum-v1", frames=4, num_critics=1, init_from=first.run, **SMALL)
    assert all(
        torch.equal(networks_of(second.run)[name], weight) for name, weight in networks_of(first.run).items()
    )


def test_a_lengthened_run_grows_its_buffer(tmp_path):
    settings = SMALL | {"prioritized": True, "priority_beta_schedule": "constant", "lr_schedule": "constant"}
    canter.train("sac", "Pendulum-v1", out=tmp_path / "whole", frames=100, **settings)
    canter.train("sac", "Pendulum-v1", out=tmp_path / "short", frames=40, **settings)
    canter.resume(tmp_path / "short", frames=100, progress=False)
    torch.testing.assert_close(
        networks_of(tmp_path / "whole"), networks_of(tmp_path / "short"), rtol=0, atol=0
    )
    with pytest.raises(UsageError, match="already has 100"):
        canter.resume(tmp_path / "short", frames=50, progress=False)


@pytest.mark.parametrize(("envs", "ratio"), [(1, 0.25), (1, 0.29), (3, 0.25), (8, 1.0), (5, 2.5), (1, 0.005)])
def test_updates_follow_the_frames(envs, ratio):
    settings = {"num_envs": envs, "updates_per_frame": ratio, "warmup_frames": 20, "hidden": (8,)}
    with built("dqn", "CartPole-v1", backend="fused", **settings) as algorithm:
        while algorithm.experience.frames < 420:
            algorithm.advance()
            assert algorithm.updates == max(algorithm.experience.frames - 20, 0) * round(1000 * ratio) // 1000
        assert algorithm.learner.state_dict()["moments"]["main"][0]["step"] == algorithm.updates > 0


def test_epsilon_is_a_function_of_frames(tmp_path):
    settings = SMALL | {"warmup_frames": 0, "rollout_steps": 100, "updates_per_frame": 0.1, "log_every": 100}
    canter.train(
        "dqn", "CartPole-v1", out=tmp_path, frames=300, final_epsilon=0, epsilon_frames=1000, **settings
    )
    canter.resume(tmp_path, frames=400, progress=False)
    rows = RunFolder(tmp_path).read_metrics()
    assert [row["epsilon"] for row in rows] == pytest.approx([0.9, 0.8, 0.7, 0.6])
    assert [row["updates"] for row in rows] == [10, 20, 30, 40]


@pytest.mark.parametrize("truncate", [False, True])
def test_samples_are_n_steps_of_one_episode_normalised_as_of_now(truncate):
    settings = {
        "n_step": 2,
        "gamma": 0.5,
        "num_envs": 2,
        "normalize_observations": True,
        "normalize_rewards": True,
    }
    with built("dqn", lambda: bounded_counter(3, truncate), **settings) as algorithm:
        run_to(algorithm, 12)
        envs, sample = algorithm.experience, sample_of(algorithm, 200)
    time = sample["index"] // 2 % 3
    seen, following, reward = (
        np.array(each, "f")[time, None] for each in ([1, 2, 3], [3, 4, 4], [1.5, 1.5, 1])
    )
    moments = envs._moments
    for key, raw in (("observation", seen), (("next", "observation"), following)):
        expected = (raw - moments["observation"].mean) / moments["observation"].deviation(0)
        np.testing.assert_allclose(sample[key], expected, rtol=1e-6)
    np.testing.assert_allclose(sample["next", "reward"], reward / moments["reward"].deviation(0), rtol=1e-6)
    np.testing.assert_array_equal(sample["next", "terminated"][:, 0], (time > 0) & (not truncate))


def test_no_return_spans_episodes_that_were_lost():
    with built("dqn", lambda: bounded_counter(100), n_step=3) as algorithm:
        run_to(algorithm, 4)
        algorithm.experience._restarts += 1
        run_to(algorithm, 8)
        sample = sample_of(algorithm, 200)
    np.testing.assert_array_equal(sample["steps_to_next_obs"], np.array([3, 3, 2, 1] * 2)[sample["index"]])


def test_a_buffer_that_is_written_from_refilled_arrays_holds_what_it_would_otherwise():
    results = []
    for is_refilled in False, True:
        with built(
            "dqn", "CartPole-v1", num_envs=3, rollout_steps=4, clip_rewards=True, buffer_size=500
        ) as algorithm:
            envs, replay = algorithm.experience, algorithm.replay
            envs._loop = envs._loop if is_refilled else None
            for _ in range(60):
                replay.collect(epsilon=0.5)
            results.append((replay._buffer.state_dict()["storage"]["rows"], envs._drain_figures()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert results[0][1]["episodes"] > 3


@pytest.mark.parametrize(("name", "discrete"), KINDS)
def test_init_from_brings_the_targets_across_backends(name, discrete, tmp_path):
    env = "CartPole-v1" if discrete else "Pendulum-v1"
    first = SMALL | {"backend": "fused" if name == "td3" else "torch"}
    canter.train(name, env, out=tmp_path / "a", frames=28, tau=0.5, target_every=1, **first)
    canter.train(name, env, out=tmp_path / "b", frames=4, seed=1, init_from=tmp_path / "a", **SMALL)
    torch.testing.assert_close(networks_of(tmp_path / "a"), networks_of(tmp_path / "b"), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "discrete"), KINDS)
def test_the_policy_explores_legally_and_exports(name, discrete):
    settings = {"final_epsilon": 0.5, "dueling": True} if name == "dqn" else {}
    settings |= {"final_epsilon": 0.5} if name == "stride" and discrete else {}
    with built(name, lambda: Delayed(discrete, masked=discrete), **settings) as algorithm:
        policy = algorithm.experience._policy(algorithm)
    inputs = (torch.zeros(200, 2), torch.tensor([[False, True, True]] * 200))[: len(policy.input_keys)]
    with torch.no_grad():
        tried = policy.decide(dict(zip(policy.input_keys, inputs, strict=True)), explore=True)["action"]
        best = policy(*inputs)
    assert (
        len(tried.unique(dim=0))
        > len(best.round(decimals=3).unique(dim=0) if not discrete else best.unique())
        == 1
    )
    low, high = (1, 2) if discrete else (10, 14)
    assert low <= min(tried.min(), best.min()) <= max(tried.max(), best.max()) <= high
    torch.testing.assert_close(torch.export.export(policy, inputs).module()(*inputs), best)


@pytest.mark.parametrize(("name", "discrete"), KINDS)
def test_only_the_critics_train_the_torso(name, discrete):
    with built(name, lambda: Delayed(discrete, "image"), warmup_frames=100) as algorithm:
        run_to(algorithm, 8)
        terms = algorithm.learner._update.terms(wrap(sample_of(algorithm, 4), [4]))
    weights = list(algorithm.actor.torso.parameters())
    for key in terms.keys() & {"loss", "loss_qvalue", "loss_actor"}:
        grads = torch.autograd.grad(terms[key], weights, retain_graph=True, allow_unused=True)
        assert all((grad is None) == (key == "loss_actor") for grad in grads)
    assert set(weights) <= set(algorithm.learner._update._groups["main"])
    assert any(name.startswith("targets.actor.torso.") for name in algorithm._weights())


@pytest.mark.parametrize(("name", "discrete"), KINDS)
def test_an_update_stays_on_its_device(name, discrete, monkeypatch):
    env = functools.partial(Delayed, discrete, "dict", masked=discrete)
    with built(name, env, prioritized=True, n_step=2, warmup_frames=100) as on_cpu:
        run_to(on_cpu, 8)
        settings = replace(on_cpu.settings, device="meta", backend="fused")
        monkeypatch.setattr("canter.training.learner.capture", lambda function: function)
        algorithm = algorithm_class(name)(settings, on_cpu.experience)
        figures = algorithm.learner._update._judge(wrap(sample_of(on_cpu, 4), [4]).to("meta"), (), ())
    trained = algorithm.learner._update._weights
    tensors = [*figures.values(), *(weight.grad for weight in trained), *algorithm._weights().values()]
    assert all(tensor.is_meta for tensor in tensors)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_divergence_under_priorities_is_reported_as_such(tmp_path):
    with pytest.raises(FloatingPointError, match="diverged at frame"):
        canter.train("dqn", "CartPole-v1", out=tmp_path, frames=400, lr=1e30, prioritized=True, **SMALL)


@pytest.mark.parametrize(
    ("name", "env", "settings", "message"),
    [
        ("dqn", "Pendulum-v1", {}, "These can: .*sac"),
        ("td3", "CartPole-v1", {}, "These can: .*dqn"),
        ("sac", GymCounter, {}, "unbounded continuous"),
        ("dqn", "CartPole-v1", {"batch_size": 64, "buffer_size": 10}, "--batch-size 64"),
        ("dqn", "CartPole-v1", {"frames": 10**13, "buffer_size": 10**13}, "Lower --buffer-size"),
        ("redq", "Pendulum-v1", {"num_critics": 2, "target_critics": 3}, "--target-critics 3"),
    ],
)
def test_mistakes_are_refused(name, env, settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        canter.train(name, env, out=tmp_path, **settings)


@pytest.mark.slow
def test_atari_keeps_each_frame_once():
    pytest.importorskip("ale_py")
    assert bytes_per_row(env_source("ALE/Pong-v5", {}).interface) < 1.1 * 84 * 84
    with built("dqn", "ALE/Pong-v5", threads=1, frames=400, warmup_frames=392, num_envs=2) as algorithm:
        assert "loss" in run_to(algorithm, 400)[-1]
        frames = algorithm.replay.state_dict()["buffer"]["storage"]["frames"]["image_0"]
    assert sum(map(len, frames)) < 420


@pytest.mark.parametrize(("name", "env"), [("dqn", "Acrobot-v1"), ("sac", "Pendulum-v1")])
def test_warm_up_actions_are_held(name, env):
    with built(name, env, num_envs=4, rollout_steps=1, warmup_hold=5) as algorithm:
        run_to(algorithm, 160)
    holds = algorithm.replay._buffer["action"].numpy().swapaxes(0, 1).reshape(8, 5, 4)
    assert (holds == holds[:, :1]).all()
    assert len(np.unique(holds[:, 0], axis=0)) > 4
