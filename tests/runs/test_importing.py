"""`canter import`, with Stable-Baselines3 itself as the oracle."""

import base64
import io
import json
import os
import pickle
import zipfile

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import canter
from canter import UsageError
from canter.cli import main
from tests.toy_applied import BitFlipping

pytestmark = pytest.mark.filterwarnings("ignore:Further training goes on without")
VECTOR, LOPSIDED = spaces.Box(-3, 3, (3,)), spaces.Box(np.float32([0, -5]), np.float32([0.5, 1]))


class Drawn(gymnasium.Env):
    def __init__(self, observed=VECTOR, acted=LOPSIDED):
        self.observation_space, self.action_space = observed, acted

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, True, False, {}


def saved(tmp_path, kind, env, policy="MlpPolicy", arguments=None, **policy_kwargs):
    small = {} if kind in (sb3.PPO, sb3.A2C) else {"buffer_size": 500}
    model = kind(
        policy, env, policy_kwargs={"net_arch": [8, 6]} | policy_kwargs, seed=0, **small, **arguments or {}
    )
    with torch.no_grad():
        for weight in model.policy.parameters():
            weight.normal_(std=0.5)
    model.save(tmp_path / "model.zip")
    return model


@pytest.mark.parametrize(
    ("kind", "observed", "acted", "options"),
    [
        (
            sb3.PPO,
            VECTOR,
            LOPSIDED,
            {"net_arch": {"pi": [4, 9], "vf": [7, 3]}, "activation_fn": torch.nn.ReLU},
        ),
        (sb3.PPO, spaces.MultiDiscrete([3, 4]), spaces.MultiDiscrete([2, 5]), {}),
        (sb3.A2C, spaces.Discrete(9), spaces.MultiBinary(3), {"net_arch": []}),
        (
            sb3.A2C,
            spaces.Dict(b=VECTOR, a=spaces.Discrete(3)),
            spaces.Discrete(4),
            {"policy": "MultiInputPolicy"},
        ),
        (sb3.DQN, spaces.Box(-1, 1, (2, 3)), spaces.Discrete(4), {}),
        (sb3.SAC, VECTOR, LOPSIDED, {"n_critics": 3}),
        (sb3.TD3, VECTOR, LOPSIDED, {"net_arch": {"pi": [4, 9], "qf": [7, 3]}}),
        (sb3.DDPG, VECTOR, LOPSIDED, {"activation_fn": torch.nn.Tanh}),
    ],
)
def test_it_acts_and_values_the_same_and_trains_on(tmp_path, kind, observed, acted, options):
    def make():
        return Drawn(observed, acted)

    model = saved(tmp_path, kind, make(), **options)
    canter.import_sb3(tmp_path / "model.zip", make, out=tmp_path / "run", backend="torch")
    agent = canter.load(tmp_path / "run")
    assert agent.config.algorithm == kind.__name__.lower()
    observed.seed(0)
    for observation in (observed.sample() for _ in range(20)):
        action = model.predict(observation, deterministic=True)[0]
        np.testing.assert_allclose(agent.act(observation), action, atol=1e-5)
        seen = model.policy.obs_to_tensor(observation)[0]
        if kind in (sb3.PPO, sb3.A2C):
            value = model.policy.predict_values(seen)
        elif kind is sb3.DQN:
            value = model.q_net(seen).max()
        else:
            value = min(model.critic(seen, torch.tensor(model.policy.scale_action(action))[None]))
        assert agent.value(observation) == pytest.approx(value.item(), abs=1e-4)
    if kind is not sb3.PPO:
        assert canter.resume(agent, env=make, frames=8, progress=False).summary["frames"] >= 8


def test_the_command_takes_the_hyperparameters_and_names_what_it_leaves(tmp_path, capsys, train):
    arguments = {"gamma": 0.9, "n_steps": 64, "clip_range": 0.3, "learning_rate": lambda left: left * 1e-3}
    model = saved(tmp_path, sb3.PPO, "Pendulum-v1", arguments=arguments, net_arch={"pi": [8], "vf": [8, 8]})
    with pytest.warns(UserWarning, match="without the model's learning_rate, optimiser state, critics"):
        canter.import_sb3(tmp_path / "model.zip", "Pendulum-v1", out=tmp_path / "other")
    assert (
        main(
            [
                "import",
                str(tmp_path / "model.zip"),
                "Pendulum-v1",
                "--out",
                str(tmp_path / "run"),
                "--epochs",
                "2",
            ]
        )
        == 0
    )
    assert "Next: canter eval" in capsys.readouterr().out
    agent = canter.load(tmp_path / "run")
    settings = agent.config.settings
    assert (settings.gamma, settings.rollout_steps, settings.clip_epsilon, settings.epochs) == (
        0.9,
        64,
        0.3,
        2,
    )
    assert 2 * agent.policy.actor.log_std.exp().item() == pytest.approx(model.policy.log_std.exp().item())
    further = train(
        "ppo",
        "Pendulum-v1",
        init_from=agent.run,
        frames=8,
        num_envs=1,
        rollout_steps=8,
        lr=1e-12,
        eval_episodes=1,
    )
    torch.testing.assert_close(further.policy.state_dict(), agent.policy.state_dict())


def test_hindsight_and_the_replay_settings_are_carried_over(tmp_path):
    arguments = {
        "replay_buffer_class": sb3.HerReplayBuffer,
        "learning_starts": 7,
        "target_update_interval": 80,
    }
    saved(tmp_path, sb3.DQN, BitFlipping(), "MultiInputPolicy", arguments)
    settings = canter.import_sb3(tmp_path / "model.zip", BitFlipping, out=tmp_path / "run").config.settings
    assert (settings.her, settings.warmup_frames, settings.target_every) == (True, 7, 20)
    renamed = spaces.Dict(dict.fromkeys("abc", spaces.MultiBinary(6)))
    with pytest.raises(UsageError, match="it observes"):
        canter.import_sb3(
            tmp_path / "model.zip",
            lambda: Drawn(renamed, spaces.Discrete(6)),
            out=tmp_path / "other",
            her=False,
        )


def test_a_model_under_vec_normalize_needs_its_statistics(tmp_path):
    envs = VecNormalize(DummyVecEnv([lambda: Drawn(spaces.Box(5, 9, (3,)))]))
    model = saved(tmp_path, sb3.A2C, envs).learn(50)
    model.save(tmp_path / "model.zip")
    with pytest.raises(UsageError, match="trained under VecNormalize"):
        canter.import_sb3(tmp_path / "model.zip", Drawn, out=tmp_path / "run")
    np.savez(file := tmp_path / "statistics.npz", mean=envs.obs_rms.mean, var=envs.obs_rms.var)
    agent = canter.import_sb3(tmp_path / "model.zip", Drawn, out=tmp_path / "run", statistics=file)
    seen = np.random.default_rng(0).normal(7, 8, (30, 3)).astype(np.float32)
    np.testing.assert_allclose(
        agent.act(seen), model.predict(envs.normalize_obs(seen), deterministic=True)[0], atol=1e-4
    )


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        ({"activation_fn": torch.nn.ELU}, Drawn, "its activation is ELU"),
        ({"arguments": {"use_sde": True}}, Drawn, "gSDE"),
        ({}, lambda: Drawn(spaces.Box(-1, 1, (4,))), "its network takes 3 numbers"),
        ({}, lambda: Drawn(acted=spaces.Box(-1, 1, (2,))), "trained on other actions"),
        ({}, lambda: Drawn(acted=spaces.Discrete(2)), "trained on other actions"),
    ],
)
def test_what_it_cannot_take_is_named(tmp_path, options, env, message):
    saved(tmp_path, sb3.PPO, Drawn(), **options)
    with pytest.raises(UsageError, match=message):
        canter.import_sb3(tmp_path / "model.zip", env, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_cnn_and_a_file_that_is_no_model_are_named(tmp_path):
    saved(tmp_path, sb3.PPO, Drawn(spaces.Box(0, 255, (1, 36, 36), np.uint8)), "CnnPolicy")
    (tmp_path / "text.zip").write_text("model")
    for name, message in (
        ("model.zip", "it has a CNN"),
        ("text.zip", "is no zip that"),
        ("lost.zip", "There is no file"),
    ):
        with pytest.raises(UsageError, match=message):
            canter.import_sb3(tmp_path / name, Drawn, out=tmp_path / "run")


@pytest.mark.parametrize("planted_in", ["data", "policy.pth"])
def test_nothing_is_unpickled(tmp_path, planted_in):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    saved(tmp_path, sb3.A2C, Drawn())
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    data, weights = json.loads(members["data"]), io.BytesIO()
    for entry in (entry for entry in data.values() if isinstance(entry, dict) and ":serialized:" in entry):
        entry[":serialized:"] = base64.b64encode(pickle.dumps(Trap())).decode()
    torch.save({"weight": Trap()}, weights)
    members[planted_in] = json.dumps(data) if planted_in == "data" else weights.getvalue()
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    if planted_in == "data":
        canter.import_sb3(tmp_path / "model.zip", Drawn, out=tmp_path / "run")
    else:
        with pytest.raises(UsageError, match="nothing is unpickled"):
            canter.import_sb3(tmp_path / "model.zip", Drawn, out=tmp_path / "run")
    assert not (tmp_path / "sprung").exists()
