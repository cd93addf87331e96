"""Off-policy learning, self-play and studies with `--ray`, on a stand-in for the cluster."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import canter
from canter.runs.folder import RunFolder
from examples.pqn import PQN
from tests.algorithms.building import built
from tests.fake_ray import clusters  # noqa: F401
from tests.runs.applied import CORRIDOR, rows_of, until

pytestmark = [pytest.mark.usefixtures("clusters"), pytest.mark.filterwarnings("ignore:Actor .* was lost")]
SMALL = {
    "ray": "local",
    "rollout_steps": 4,
    "batch_size": 16,
    "warmup_frames": 16,
    "hidden": (8,),
    "eval_episodes": 1,
}


class Numbered(gymnasium.Env):
    """Observes a number of its episode's own, and the step. Only step 11 terminates."""

    observation_space, action_space = spaces.Box(0, 1e6, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.now = np.float32([self.np_random.integers(10**6), 0])
        return self.now, {}

    def step(self, action):
        self.now = self.now + np.float32([0, 1])
        return self.now, 1.0, self.now[1] == 11, False, {}


def assert_true_steps(sample):
    now, following = sample["observation"], sample["next", "observation"]
    assert (following[:, 0] == now[:, 0]).all()
    assert (following[:, 1] - now[:, 1] == sample["steps_to_next_obs"].ravel()).all()
    assert (sample["next", "terminated"][:, 0] == (following[:, 1] == 11)).all()
    assert set(sample["steps_to_next_obs"].ravel()) == {1, 2, 3}


def test_a_killed_actors_episode_is_neither_joined_nor_terminated(request):
    with built("dqn", Numbered, **SMALL, workers=3, num_envs=6, updates_per_frame=0.3) as dqn:
        cluster = request.getfixturevalue("clusters")[0]
        for batch in range(12):
            cluster.actors[batch % 4 - 3].is_dead |= batch % 2 == 1
            dqn.advance()
            assert dqn.updates == int((dqn.experience.frames - 16) * 0.3)
        assert dqn.experience._drain_figures()["actors_replaced"] > 2
        assert len(dqn.replay._buffer) == dqn.experience.frames == 12 * 24
        assert_true_steps(dqn.replay._buffer.sample_flat(5000))


def test_a_run_goes_on_with_other_actors_or_none_and_keeps_its_steps(train, monkeypatch):
    agent, buffers = train("dqn", Numbered, **SMALL, frames=80), []
    advance = canter.algorithms.DQN.advance
    monkeypatch.setattr(
        "canter.algorithms.DQN.advance", lambda dqn: buffers.append(dqn.replay._buffer) or advance(dqn)
    )
    for frames, changes in (
        (140, {"workers": 3}),
        (200, {"ray": None, "workers": 0, "num_envs": 5}),
        (272, {"ray": "local"}),
    ):
        RunFolder(agent.run).write_config(agent.config.changed(**changes))
        agent = canter.resume(agent, frames=frames, progress=False)
        assert (agent.summary["frames"], agent.summary["updates"]) == (frames, (frames - 16) // 4)
        assert len(buffers[-1]) == frames
        assert_true_steps(buffers[-1].sample_flat(5000))


def test_the_warm_up_and_epsilon_reach_the_actors():
    with built("dqn", Numbered, **SMALL | {"warmup_frames": 8, "rollout_steps": 50}, workers=1) as dqn:
        dqn.actor.head[-1].bias.data[0] = 99
        shares = [dqn.replay.collect(epsilon=epsilon)["action"].mean() for epsilon in (0, 0, 0, 1, 1, 1)]
    assert min(shares[0], shares[5]) > 0.2
    assert shares[2] == 0


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("auto", "Pendulum-v1", SMALL),
        ("sac", "tests.toy_applied:BitFlipping", SMALL | {"her": True}),
        (PQN, CORRIDOR, {"ray": "local", "num_envs": 2, "rollout_steps": 4, "eval_episodes": 1}),
    ],
)
def test_other_algorithms_train_too(train, algorithm, env, settings):
    agent = train(algorithm, env, **settings, frames=64)
    assert agent.summary["updates"] > 0
    assert "policy_lag" in rows_of(agent.run)[-1]


def test_infos_come_back_and_a_new_actor_gets_the_callbacks_changes(train, request):
    def steer(row, run):
        if row["frames"] == 16:
            run.call_env("lengthen", 4)
            run.set_env_attr("lenght", 1)
        for actor in request.getfixturevalue("clusters")[0].actors[:2]:
            actor.is_dead |= row["frames"] == 64

    with pytest.warns(UserWarning, match="Corridor has no 'lenght'"):
        part = train(
            "dqn",
            CORRIDOR,
            **SMALL,
            frames=160,
            log_every=16,
            callback=lambda row, run: steer(row, run) or until(112)(row),
        )
    ends = [
        row["info/costs/end"] for row in rows_of(canter.resume(part, progress=False).run) if "return" in row
    ]
    assert (ends[0], set(ends[-5:])) == (3, {7})


def test_self_play_survives_a_lost_actor_and_resumes_with_more(train, request):
    def kill(row):
        request.getfixturevalue("clusters")[0].actors[0].is_dead = True

    settings = {
        "num_envs": 6,
        "rollout_steps": 4,
        "simulations": 2,
        "eval_episodes": 1,
        "eval_every": 999,
        "batch_size": 64,
    }
    agent = train("alphazero", "tic_tac_toe", ray="local", frames=72, callback=kill, **settings)
    assert rows_of(agent.run)[-1]["actors_replaced"] == 1
    RunFolder(agent.run).write_config(agent.config.changed(workers=3))
    assert canter.resume(agent, frames=96, progress=False).summary["frames"] == 96


def test_a_study_spreads_its_trials(tmp_path, request):
    brief = {"frames": 16, "num_envs": 1, "eval_episodes": 1, "backend": "torch", "progress": False}
    result = canter.tune("a2c", CORRIDOR, ray="local", jobs=3, trials=4, out=tmp_path, **brief)
    assert (result["trials"]["finished"], len(request.getfixturevalue("clusters")[0].actors)) == (4, 3)
    assert canter.load(f"{result['tuned']['run']}/seed-1000000").config.settings.ray is None
