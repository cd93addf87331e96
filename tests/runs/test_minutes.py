"""`--minutes`, on a clock that a batch moves by one second."""

import time

import pytest

import canter
from canter.core.errors import UsageError
from canter.runs import training
from canter.runs.folder import RunFolder
from canter.training.experience.base import Experience
from tests.toy_datasets import minari, random_steps  # noqa: F401
from tests.toy_tasks import Match
from tests.toy_teams import Counters

SMALL = {"hidden": (8,), "eval_episodes": 1, "backend": "torch", "lr_schedule": "linear", "lr": 0.001}
ROLLOUT = {"num_envs": 2, "rollout_steps": 2, "epochs": 1}
REPLAY = {"warmup_frames": 0, "batch_size": 4, "updates_per_frame": 1}


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = time.perf_counter() // 1

        def perf_counter(self):
            return self.now

    def count(experience, frames, count=Experience._count):
        count(experience, frames)
        fake.now += 1

    monkeypatch.setattr(training, "time", fake := Clock())
    monkeypatch.setattr(Experience, "_count", count)
    return fake


@pytest.mark.usefixtures("clock", "minari")
@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("ppo", "CartPole-v1", ROLLOUT),
        ("dqn", "CartPole-v1", REPLAY | {"prioritized": True}),
        ("stride", "Pendulum-v1", REPLAY),
        ("auto", "CartPole-v1", REPLAY),
        ("mappo", Counters, ROLLOUT),
        ("iql", None, {}),
    ],
)
def test_a_run_ends_with_its_time_and_its_schedules_stretch_over_that(train, name, env, settings):
    env = env or random_steps(Match("vector", "box"), 20)
    agent = train(name, env, minutes=10 / 60, callback=lambda row: row["seconds"] < 4, **SMALL | settings)
    again = {"env": env, "progress": False}
    assert canter.resume(agent.run, **again).summary["train_seconds"] == 10
    rows = RunFolder(agent.run).read_metrics()
    assert [row["lr"] for row in rows] == pytest.approx([0.001 * (1 - second / 10) for second in range(10)])
    if name == "dqn":
        assert (rows[1]["epsilon"], rows[2]["epsilon"]) == pytest.approx((0.51, 0.02))
        assert rows[5]["priority_beta"] == pytest.approx(0.7)

    with pytest.raises(UsageError, match="already trained for longer"):
        canter.resume(agent.run, minutes=0.1, **again)
    longer = canter.resume(agent.run, minutes=0.25, **again).summary
    assert longer["train_seconds"] == 15
    assert canter.resume(agent.run, frames=2 * longer["frames"], **again).summary["train_seconds"] == 30
    assert canter.resume(agent.run, minutes=0.75, **again).summary["train_seconds"] == 45


@pytest.mark.usefixtures("clock")
def test_a_run_by_the_clock_has_its_usual_rows_and_evaluations(train):
    agent = train("dqn", "CartPole-v1", minutes=10, stop_at=1e9, **SMALL | {"rollout_steps": 1})
    rows = RunFolder(agent.run).read_metrics()
    assert (len(rows), sum("eval_return" in row for row in rows)) == (200, 50)


@pytest.mark.usefixtures("clock")
def test_a_slow_env_is_not_warmed_up_for_the_whole_run(train):
    settings = SMALL | {"batch_size": 4, "callback": lambda row: row["seconds"] < 10}
    agent = train("sac", "Pendulum-v1", minutes=20 / 60, **settings)
    assert canter.resume(agent.run, progress=False).summary["updates"] == 16


def test_slow_evaluations_leave_most_of_the_time_to_training(train, clock, monkeypatch):
    def evaluate(*_):
        clock.now += 10
        return {"return": 0.0}

    monkeypatch.setattr(training.Training, "evaluate", evaluate)
    agent = train("dqn", "CartPole-v1", minutes=2, stop_at=1, **SMALL | REPLAY)
    assert agent.summary["train_seconds"] == 90


@pytest.mark.usefixtures("clock")
def test_minutes_that_are_edited_into_a_config_hold_for_every_resume(train):
    run = train("ppo", "CartPole-v1", frames=8, **SMALL | ROLLOUT).run
    (run / "config.toml").write_text(
        (run / "config.toml").read_text().replace('minutes = "none"', "minutes = 0.1")
    )
    canter.resume(run, callback=lambda row: False, progress=False)
    assert canter.resume(run, progress=False).summary["train_seconds"] == 6


def test_a_flag_beats_the_length_in_a_file_or_a_preset_but_two_are_refused(train, tmp_path):
    (file := tmp_path / "long.toml").write_text("frames = 1e9")
    agent = train("ppo", "CartPole-v1", config=file, minutes=1e-4, **SMALL | ROLLOUT)
    assert agent.config.settings.frames is None
    with pytest.raises(UsageError, match="Give --minutes or --frames, not both"):
        train("ppo", "CartPole-v1", minutes=1, frames=10)
    with pytest.raises(UsageError, match="Say how long"):
        train("ppo", "CartPole-v1", frames=None)
