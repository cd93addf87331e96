"""Envs on tensors. The CPU takes a GPU's path, so values are held here. `on_stand_in.py` counts transfers."""

import functools
import re
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import canter
from canter.core.moments import RunningMoments
from canter.core.transfers import download, upload
from canter.training.advantages import Advantages
from canter.training.experience.tallies import DeviceMoments
from examples.torch_pendulum import TorchPendulum
from tests.algorithms.building import built, run_to
from tests.devices.simulators import LikeIsaacLab, LikeManiSkill
from tests.devices.test_graphs import on_a_gpu
from tests.runs.applied import assert_same_run, rows_of, until

RAW = {"normalize_observations": False, "normalize_rewards": False, "hidden": (8,), "num_envs": 4}
REPLAY = RAW | {"warmup_frames": 16, "batch_size": 8, "rollout_steps": 2}


def test_the_shipped_env_steps_as_gymnasiums_pendulum():
    ours, theirs = TorchPendulum(), gymnasium.make("Pendulum-v1")
    ours.reset(), theirs.reset(seed=0)
    for action in torch.linspace(-3, 3, 200):
        theirs.unwrapped.state = np.array([float(ours.angle), float(ours.speed)])
        _, reward, _, truncated, info = ours.step(action.view(1, 1))
        seen, due, _, is_cut, _ = theirs.step(action.view(1).numpy())
        np.testing.assert_allclose([*info["final_observation"][0], reward[0]], [*seen, due], atol=1e-4)
        assert truncated == is_cut


@pytest.mark.parametrize(("simulator", "last_step"), [(LikeManiSkill, 1), (LikeIsaacLab, 0)])
def test_no_step_leads_into_another_episode(simulator, last_step):
    with built("ppo", simulator, **RAW, rollout_steps=16) as ppo:
        batch = ppo.experience.collect()
    now, following, done = batch["observation"], batch["next", "observation"], batch["next", "done"][..., 0]
    assert now.shape == (4, 16, 3)
    assert (following[..., :2] == now[..., :2]).all()
    assert (following[..., 2] - now[..., 2] == torch.where(done, last_step, 1)).all()
    assert (batch["next", "reward"][..., 0] == now[..., 2] + 1).all()
    assert batch["next", "terminated"].sum((1, 2)).tolist() == [5, 0, 5, 0]
    assert done.sum(1).tolist() == [5, 3, 5, 3]
    assert batch["action"].abs().max() < 10


def test_advantages_are_those_of_the_host():
    with built("ppo", LikeManiSkill, **RAW, rollout_steps=16) as ppo:
        batch, advantages = (
            ppo.experience.collect(),
            next(part for part in vars(ppo).values() if isinstance(part, Advantages)),
        )
        ours, explained = advantages(batch), float(advantages.explained_variance)
        theirs = advantages({key: tensor.numpy() for key, tensor in batch.items()})
    for name in "advantage", "value_target":
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-4)
    assert explained == pytest.approx(advantages.explained_variance, abs=1e-4)


@pytest.mark.parametrize("prioritized", [False, True])
def test_replayed_returns_stop_at_an_episodes_end_and_at_the_newest_step(prioritized):
    settings = REPLAY | {"n_step": 3, "gamma": 0.5, "buffer_size": 28, "prioritized": prioritized}
    with built("sac", LikeManiSkill, **settings | {"batch_size": 28}, updates_per_frame=0.1) as sac:
        run_to(sac, 88)
        draws = [sac.replay._buffer.draw(sac.experience) for _ in range(10)]
    sample = {key: torch.cat([each[key] for each in draws]) for key in draws[0]}
    now, following, steps = sample["observation"], sample["next", "observation"], sample["steps_to_next_obs"]
    assert (following[:, :2] == now[:, :2]).all()
    for (row, episode, start), count, reward, end in zip(
        now.tolist(), steps.tolist(), sample["next", "reward"], following[:, 2], strict=True
    ):
        length = 5 if row % 2 else 3
        assert 22 - 7 <= episode * length + start < 22
        assert count == min(3, length - start, 22 - episode * length - start) == end - start
        assert reward == sum(0.5**k * (start + 1 + k) for k in range(count))
    assert (sample["next", "terminated"][:, 0] == (following[:, 2] == 3) & (now[:, 0] % 2 == 0)).all()


@pytest.mark.parametrize(("simulator", "later"), [(TorchPendulum, 1), (LikeManiSkill, 3)])
def test_strides_returns_shorten_unless_an_episode_has_terminated(simulator, later):
    with built(
        "stride", simulator, **REPLAY | {"batch_size": 64}, n_step_updates=8, value_limit=99
    ) as stride:
        longest = []
        for _ in range(4):
            stride.replay.collect(at_random=True)
            longest += [int(batch["steps_to_next_obs"].max()) for batch in stride.replay.due()]
    assert longest == [3] * 8 + [later] * 8


def test_rows_are_drawn_by_their_priorities():
    settings = REPLAY | {"prioritized": True, "priority_alpha": 1.0, "batch_size": 8000}
    with built("sac", LikeManiSkill, **settings) as sac:
        sac.replay.collect()
        (buffer := sac.replay._buffer).prioritize(torch.arange(8), errors := torch.arange(1.0, 9))
        sample = buffer.draw(sac.experience)
    torch.testing.assert_close(sample["index"].bincount() / 8000, errors / 36, atol=0.02, rtol=0)
    torch.testing.assert_close(sample["priority_weight"], 1 / errors[sample["index"]], atol=1e-4, rtol=0)


def test_moments_are_those_of_the_host():
    ours, theirs = DeviceMoments((3,), "cpu"), RunningMoments((3,))
    for count in 1, 7, 64:
        ours.update(rows := 5 + 3 * torch.randn(count, 3))
        theirs.update(rows.numpy())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-5, atol=1e-5)


def test_a_record_travels_whole():
    record = {"flag": np.array([True, False, True]), "none": np.zeros((0, 2)), "one": np.array(3, np.int64)}
    record |= {("next", "x"): np.arange(12, dtype=np.float32).reshape(3, 4).T}
    np.testing.assert_equal(download(upload(record, "cpu")), record)


@pytest.mark.parametrize("simulator", [LikeIsaacLab, LikeManiSkill])
@pytest.mark.parametrize("through_the_host", [{}, {"frame_stack": 2}])
def test_figures_evaluation_and_acting(train, simulator, through_the_host):
    agent = train(
        "a2c", simulator, frames=60, num_envs=4, rollout_steps=15, eval_episodes=8, **through_the_host
    )
    row = rows_of(agent.run)[0]
    assert (row["episodes"], row["return"], row["length"]) == (16, (10 * 6 + 6 * 15) / 16, 60 / 16)
    assert row.get("info/steps") == (60 / 16 if simulator is LikeManiSkill else None)
    assert agent.summary["return"] == 10.5
    observation = np.zeros(3, "f")
    assert agent.act({"policy": observation} if simulator is LikeIsaacLab else observation).shape == (2,)


@pytest.mark.parametrize(("algorithm", "settings"), [("ppo", {}), ("stride", {"warmup_frames": 64})])
def test_a_resumed_run_equals_the_unbroken_one(train, algorithm, settings):
    settings = settings | {"frames": 256, "num_envs": 8, "rollout_steps": 8, "log_every": 64, "hidden": [8]}
    settings |= {"eval_episodes": 1} | ({"updates_per_frame": 0.1} if algorithm == "stride" else {})
    name = "examples.torch_pendulum:TorchPendulum"
    whole, broken = (
        train(algorithm, name, **settings),
        train(algorithm, name, **settings, callback=until(128)),
    )
    canter.resume(broken, progress=False)
    assert_same_run(whole.run, broken.run)


def test_a_simulator_that_keeps_no_state_starts_anew_and_no_return_spans_the_gap(train, monkeypatch):
    agent, parts = train("sac", LikeManiSkill, **REPLAY, n_step=3, frames=24, eval_episodes=1), []
    advance = canter.algorithms.SAC.advance
    monkeypatch.setattr("canter.algorithms.SAC.advance", lambda sac: parts.append(sac) or advance(sac))
    with pytest.warns(UserWarning, match="episodes"):
        canter.resume(agent, frames=40, progress=False)
    for sample in (parts[0].replay._buffer.draw(parts[0].experience) for _ in range(20)):
        moved = sample["next", "observation"] - sample["observation"]
        assert (moved[:, 2] == sample["steps_to_next_obs"]).all()


def test_a_reward_that_is_not_finite_is_blamed_on_the_env(train):
    class Broken(LikeManiSkill):
        def advance(self, action):
            outcome = super().advance(action)
            self.reward[1:] = torch.nan
            return outcome

    with pytest.raises(Exception, match=r"not finite\. Mend the env"):
        train("sac", Broken, **REPLAY, frames=24)


def test_a_simulator_that_can_be_open_only_once(train):
    class Once(LikeIsaacLab):
        is_open = False

        def __init__(self, num_envs):
            assert not Once.is_open, "There is a simulation already."
            super().__init__(num_envs)
            Once.is_open = True

        def close(self):
            Once.is_open = False

    assert train("a2c", Once, frames=32, eval_episodes=2).summary["return"] == 10.5
    with pytest.raises(ValueError, match="need a second env"):
        train("a2c", Once, frames=32, eval_every=16)


@pytest.mark.parametrize("algorithm", ["auto", "sac"])
def test_one_env_that_stays_open_serves_the_whole_run(train, algorithm):
    made = []

    class Unbounded(LikeIsaacLab):
        single_action_space = spaces.Box(-np.inf, np.inf, (2,))

    with pytest.raises(ValueError, match="give its action space bounds"):
        train("sac", Unbounded)

    @functools.cache
    def make_env():
        made.append(env := gymnasium.Wrapper(Unbounded()))
        env.close, env.single_action_space = lambda: None, spaces.Box(-1, 1, (2,))
        return env

    agent = train(algorithm, make_env, frames=64, warmup_frames=32, batch_size=8, hidden=[8], eval_episodes=4)
    assert (len(made), agent.config.settings.num_envs, agent.summary["return"]) == (1, 4, 10.5)
    assert agent.summary["updates"]


@pytest.mark.parametrize("through_the_host", [{}, {"frame_stack": 2}])
def test_a_callback_reaches_a_simulator_that_the_vector_env_holds(train, through_the_host):
    class Task(gymnasium.Env):
        def level(self):
            return 7

    class Holding(LikeManiSkill):
        def __init__(self, num_envs):
            super().__init__(num_envs)
            self._env = Task()

    seen = []
    train(
        "a2c",
        Holding,
        frames=16,
        **through_the_host,
        callback=lambda row, run: seen.extend(run.call_env("level")),
    )
    assert seen == [7]


def test_a_mask_beside_the_policys_group_is_obeyed():
    class Masked(LikeIsaacLab):
        single_observation_space = spaces.Dict(policy=LikeIsaacLab.space, action_mask=spaces.MultiBinary(3))

        def reset(self, **options):
            return self.masked(*super().reset())

        def step(self, action):
            return self.masked(*super().step(action))

        def masked(self, seen, *rest):
            return seen | {"action_mask": torch.tensor([[False, False, True]] * self.num_envs)}, *rest

    with built("ppo", Masked, env_args={"discrete": True}, **RAW, rollout_steps=8) as ppo:
        assert (ppo.experience.collect()["action"] == 2).all()


@pytest.mark.parametrize(("name", "value"), [("prioritized", "true"), ("n_step", 3), ("num_envs", 8)])
def test_an_edit_that_the_buffer_cannot_follow_is_refused(train, name, value):
    config = train("sac", LikeManiSkill, **REPLAY, frames=24, eval_episodes=1).run / "config.toml"
    config.write_text(re.sub(rf"(?m)^{name} = .*$", f"{name} = {value}", config.read_text()))
    with pytest.raises(ValueError, match="buffer on the device"), warnings.catch_warnings(action="ignore"):
        canter.resume(config.parent, env=LikeManiSkill, frames=48, progress=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"frames": 400_000, "gamma": 0.95}),
        ("sac", {"frames": 40_000, "num_envs": 8, "updates_per_frame": 0.25}),
        ("auto", {"frames": 40_000}),
    ],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_a_gpu)])
def test_the_shipped_env_is_learned(train, algorithm, settings, device):
    agent = train(algorithm, TorchPendulum, env_args={"device": device}, eval_episodes=50, **settings)
    assert agent.summary["return"] > -300
