"""What a GPU would pay for and refuse. `test_stand_in.py` runs these in a process of their own."""

import json

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule

import canter
from canter.collectors import MultiSyncCollector
from canter.envs import GymEnv
from canter.training.experience.device_envs import DeviceEnvs
from tests.algorithms.building import built, run_to
from tests.devices import stand_in
from tests.devices.simulators import LikeIsaacLab, LikeManiSkill
from tests.devices.stand_in import DEVICE, counting
from tests.runs.applied import assert_same_run, until

NOTHING = {"uploads": 0, "downloads": 0, "reads": 0}
PENDULUM = "examples.torch_pendulum:TorchPendulum"
SMALL = {"hidden": (8,), "num_envs": 4, "backend": "fused"}
ON_POLICY = SMALL | {"rollout_steps": 8}
PPO = ON_POLICY | {"epochs": 2, "minibatch_size": 12}
REPLAY = SMALL | {"warmup_frames": 16, "batch_size": 8, "updates_per_frame": 0.25}
PRIORITIZED = REPLAY | {"prioritized": True, "n_step": 3}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
LOG = {"hidden": (8,), "batch_size": 8}
RUNS = {
    "ppo": ("Pendulum-v1", PPO),
    "ppo-recurrent": ("CartPole-v1", PPO | {"recurrent": True, "memory_size": 4, "minibatch_size": 16}),
    "ppo-parts": ("tests.toy_tasks:Match", PPO | {"env_args": {"observe": "dict", "act": "multi"}}),
    "ppo-images": ("tests.toy_tasks:Match", PPO | {"env_args": {"observe": "image"}}),
    "a2c": ("CartPole-v1", ON_POLICY),
    "reinforce": ("CartPole-v1", ON_POLICY),
    "dqn": ("CartPole-v1", PRIORITIZED),
    "ddpg": ("Pendulum-v1", REPLAY),
    "td3": ("Pendulum-v1", PRIORITIZED),
    "sac": ("Pendulum-v1", PRIORITIZED | NORMALIZED),
    "sac-discrete": ("CartPole-v1", REPLAY),
    "redq": ("Pendulum-v1", REPLAY),
    "stride": ("Pendulum-v1", REPLAY | {"n_step_updates": 4}),
    "stride-discrete": ("CartPole-v1", REPLAY),
    "bc": ("log.npz", LOG),
    "iql": ("log.npz", LOG),
    "cql": ("log.npz", LOG),
    "alphazero": ("tic_tac_toe", SMALL | {"simulations": 4, "batch_size": 8, "rollout_steps": 8}),
    "mappo": ("tests.toy_teams:Cues", PPO),
    "grpo": ("prompts.jsonl", {"prompts_per_batch": 2, "group_size": 4, "max_new_tokens": 3}),
}


def weights(agent):
    return torch.nn.utils.parameters_to_vector(agent.policy.parameters()).detach()


def with_inputs(name, folder):
    env, settings = RUNS[name]
    if env == "log.npz":
        columns = {"observations": np.random.randn(64, 3), "actions": np.random.uniform(-1, 1, (64, 1))}
        np.savez(folder / env, **columns, rewards=np.random.randn(64), terminals=np.arange(64) % 8 == 7)
        return folder / env, settings | {"updates": 8}
    if name == "grpo":
        pytest.importorskip("transformers")
        from tests.tiny_models import save_model

        save_model(folder / "model")
        (folder / env).write_text(
            "".join(json.dumps({"prompt": f"say {w}", "answer": w}) + "\n" for w in "abcd")
        )
        return folder / env, settings | {
            "model": str(folder / "model"),
            "reward": "tests.tiny_models:first_word",
            "frames": 16,
        }
    return env, settings | {"frames": 64, "eval_episodes": 1}


def test_the_stand_in_counts_and_refuses():
    with counting() as cost:
        there = torch.ones(3).to(DEVICE)
        assert (there + 1).cpu().tolist() == [2, 2, 2]
        assert there.sum()
    assert cost == {"uploads": 1, "downloads": 1, "reads": 1}
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(3)


def test_no_algorithm_is_left_out():
    assert {name.partition("-")[0] for name in RUNS} == set(canter.algorithms._BUILT_IN)


@pytest.mark.parametrize("name", RUNS)
def test_it_trains_and_goes_on_without_float64(train, tmp_path, name):
    env, settings = with_inputs(name, tmp_path)
    with stand_in.without_float64(), counting() as cost:
        agent = train(name.partition("-")[0], env, device=DEVICE, preset=False, **settings)
        before, longer = (
            weights(agent),
            {key: 2 * settings[key] for key in {"frames", "updates"} & {*settings}},
        )
        after = weights(canter.resume(agent.run, progress=False, **longer))
    assert cost["uploads"]
    assert after.isfinite().all()
    assert not torch.equal(before, after)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("ppo", PENDULUM, PPO | NORMALIZED),
        ("ppo", LikeIsaacLab, PPO | {"env_args": {"discrete": True}}),
        ("a2c", LikeManiSkill, ON_POLICY),
        ("sac", LikeIsaacLab, REPLAY | NORMALIZED),
        ("sac", PENDULUM, PRIORITIZED),
        ("td3", LikeManiSkill, REPLAY),
        ("dqn", LikeManiSkill, PRIORITIZED | {"env_args": {"discrete": True}}),
        ("stride", LikeManiSkill, REPLAY | {"n_step_updates": 4}),
        ("stride", LikeIsaacLab, REPLAY | {"env_args": {"discrete": True}}),
        ("auto", PENDULUM, {"num_envs": 8, "hidden": (8,), "batch_size": 8}),
    ],
)
def test_with_a_tensor_env_nothing_moves_between_two_rows(train, monkeypatch, algorithm, env, settings):
    """From the end of one row to the start of the next."""
    marks, drain = [], DeviceEnvs._drain_figures
    monkeypatch.setattr(DeviceEnvs, "_drain_figures", lambda e: marks.append(stand_in.counts()) or drain(e))
    settings = settings | {"env_args": settings.get("env_args", {}) | {"device": DEVICE}}
    with stand_in.without_float64():
        agent = train(
            algorithm,
            env,
            **settings | {"frames": 384, "log_every": 96, "eval_every": 384, "eval_episodes": 1},
            callback=lambda row: marks.append(stand_in.counts()),
        )
    assert agent.summary["updates"]
    assert marks[3] == marks[4]
    assert marks[5] == marks[6]


@pytest.mark.parametrize("name", ["ppo", "ppo-parts", "dqn", "sac", "td3", "stride", "stride-discrete"])
def test_with_an_env_on_the_host_a_step_is_one_copy_each_way_and_an_update_never_waits(name):
    env, settings = RUNS[name]
    with built(name.partition("-")[0], env, device=DEVICE, **settings) as algorithm:
        run_to(algorithm, 64)
        updates, step = [], algorithm.learner.step

        def counted_step(*arguments, **options):
            with counting() as cost:
                result = step(*arguments, **options)
            updates.append(cost)
            return result

        algorithm.learner.step = counted_step
        collect = getattr(algorithm, "replay", algorithm.experience).collect
        options = {"stride": {"at_random": False}, "dqn": {"epsilon": 0.1}}.get(name, {})
        options = {"epsilon": 0.1, "longest": 1} if name == "stride-discrete" else options
        collect(**options)  # The first also reads any priorities that were waiting.
        frames = algorithm.experience.frames
        with counting() as collecting:
            collect(**options)
        steps = (algorithm.experience.frames - frames) // 4
        with counting() as whole:
            algorithm.advance()
    assert collecting == {"uploads": steps, "downloads": steps, "reads": 0}
    assert updates
    assert all(cost == NOTHING | {"uploads": 1} for cost in updates)
    assert whole["reads"] == 0
    assert whole["downloads"] <= steps + 2  # The critic's values, before and after the steps.


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [("sac", "Pendulum-v1", PRIORITIZED), ("ppo", PENDULUM, PPO | {"env_args": {"device": DEVICE}})],
)
def test_a_resumed_run_equals_the_unbroken_one(train, algorithm, env, settings):
    settings = settings | {"frames": 128, "log_every": 32, "eval_episodes": 1, "device": DEVICE}
    whole, broken = train(algorithm, env, **settings), train(algorithm, env, **settings, callback=until(64))
    canter.resume(broken.run, progress=False)
    assert_same_run(whole.run, broken.run)


@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_a_run_leaves_the_users_seed_on_the_device(train, device):
    stand_in.module.manual_seed_all(123)
    canter.evaluate(train("a2c", "CartPole-v1", **ON_POLICY, frames=64, device=device), episodes=1)
    assert stand_in.module.seed == 123


def test_the_devices_generator_is_seeded_and_saved_with_the_run(train, monkeypatch):
    seen, advance = [], canter.algorithms.A2C.advance

    def drawing(a2c):
        seen.append(int(stand_in.module.seed))
        stand_in.module.seed = stand_in.module.seed + 1
        return advance(a2c)

    monkeypatch.setattr("canter.algorithms.A2C.advance", drawing)
    settings = ON_POLICY | {"frames": 96, "log_every": 32, "eval_every": 32, "eval_episodes": 1}
    for seed in 0, 1:
        agent = train("a2c", "CartPole-v1", **settings, device=DEVICE, seed=seed, callback=until(64))
        canter.resume(agent.run, progress=False)
    assert np.diff(seen[:3]).tolist() == np.diff(seen[3:]).tolist() == [1, 1]
    assert seen[0] != seen[3]


@pytest.mark.parametrize("name", ["ppo", "ppo-recurrent", "sac", "stride", "stride-discrete"])
def test_an_agent_acts_alike_after_its_policy_has_moved(train, name):
    env, settings = RUNS[name]
    agent = train(name.partition("-")[0], env, **settings | {"backend": "torch"}, frames=32, eval_episodes=1)
    observations = np.random.randn(5, 3 if "Pendulum" in env else 4).astype("f")

    def answers():
        agent.reset()
        acted = agent.act(observations), agent.act(observations)
        return *acted, agent.value(observations), canter.evaluate(agent, episodes=1)["return"]

    expected = answers()
    with stand_in.without_float64():
        agent.policy.to(DEVICE)
        for ours, theirs in zip(answers(), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)
        assert agent.act(observations, deterministic=False).shape == expected[0].shape


def test_an_env_whose_device_depends_on_its_size_is_refused(train):
    with pytest.raises(ValueError, match="name the device"):
        train("a2c", lambda num_envs: LikeManiSkill(num_envs, DEVICE if num_envs > 1 else "cpu"))


def test_workers_that_act_on_the_cpu_never_meet_the_device():
    """They have not registered it, so its tensors would not even unpickle there."""
    policy = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"]).to(DEVICE)
    collector = MultiSyncCollector(
        [lambda: GymEnv("Pendulum-v1")], policy, frames_per_batch=4, policy_device="cpu"
    )
    try:
        torch.nn.init.zeros_(policy.module.weight), torch.nn.init.ones_(policy.module.bias)
        collector.update_policy_weights_()
        assert (next(iter(collector))["action"] == 1).all()
    finally:
        collector.shutdown()
