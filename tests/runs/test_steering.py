"""Callbacks that reach the run, `--eval-env` and `--target-kl`."""

import functools

import gymnasium
import numpy as np
import pytest

import canter
from canter import UsageError
from tests.runs.applied import CORRIDOR, REPLAY, TINY, assert_same_run, rows_of, until
from tests.toy_applied import Bonus, CompiledCorridor, Corridor
from tests.toy_teams import Cues


def curriculum(row, run):
    row["length_now"] = max(run.call_env("lengthen", by=1))
    run.set_env_attr("wind", row["frames"] / 1024)
    run.call_env("draw_limit")


@pytest.mark.filterwarnings("error::canter.collectors.flat.EpisodesRestartedWarning")
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_curriculum_reaches_the_training_envs_alone_and_resumes_exactly(train, workers):
    settings = TINY | {
        "workers": workers,
        "wrappers": [Bonus],
        "eval_every": 64,
        "rollout_steps": 4,
        "log_every": 8,
    }
    whole = train("a2c", CORRIDOR, **settings, callback=curriculum)
    rows = rows_of(whole.run)
    assert [row["length_now"] for row in rows] == list(range(4, 4 + len(rows)))
    assert max(row.get("info/costs/end", 0) for row in rows) > 20
    assert {row["eval_info/costs/end"] for row in rows if "eval_return" in row} == {3}

    part = train(
        "a2c", CORRIDOR, **settings, callback=lambda row, run: curriculum(row, run) or row["frames"] < 104
    )
    canter.resume(
        part.run, callback=lambda row, run: curriculum(row, run) or row["frames"] < 112, progress=False
    )
    assert_same_run(canter.resume(part.run, callback=curriculum, progress=False).run, whole.run)


def test_a_resumed_run_has_the_changes_without_the_callback(train):
    part = train("dqn", CORRIDOR, **REPLAY, callback=lambda row, run: run.set_env_attr("length", 9) or False)
    assert rows_of(canter.resume(part.run, progress=False).run)[-1]["info/costs/end"] == 9


def test_a_compiled_env_is_reached_too(train):
    def steer(row, run):
        assert run.call_env("raise_pay", 0.5) == [0.5, 0.5]
        run.set_env_attr("max_episode_steps", 2)
        with pytest.raises(UsageError, match="To hold floats"):
            run.set_env_attr("count", 1.5)
        return False

    last = rows_of(canter.resume(train("a2c", CompiledCorridor, **TINY, callback=steer), progress=False).run)[
        -1
    ]
    assert (last["return"], last["length"]) == (1.0, 2.0)


@pytest.mark.slow
def test_an_async_vector_env_is_reached_too(train):
    def steer(row, run):
        run.set_env_attr("length", 5)
        assert run.call_env("lengthen") == [6, 6]

    agent = train("a2c", lambda: gymnasium.vector.AsyncVectorEnv([Corridor] * 2), **TINY, callback=steer)
    assert rows_of(agent.run)[-1]["info/costs/end"] == 6


@pytest.mark.parametrize(
    ("env", "change", "message"),
    [
        (
            Corridor,
            lambda run: run.set_env_attr("lenght", 2),
            "Corridor has no 'lenght'. Did you mean length",
        ),
        (Corridor, lambda run: run.call_env("lengthen", "x"), "Corridor.lengthen raised TypeError"),
        (Corridor, lambda run: run.set_env_attr("length", object()), "checkpoint could not hold"),
        ("CartPole-v1", lambda run: run.set_env_attr("gravity", 5.0), "gym:ID"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused_and_the_run_can_go_on(train, tmp_path, env, change, message):
    with pytest.raises(UsageError, match=message):
        train("a2c", env, **TINY, callback=lambda row, run: change(run), out=tmp_path / "run")
    assert canter.resume(tmp_path / "run", env=env, progress=False).summary["frames"] == 256


def test_the_live_agent_is_that_of_its_row_and_disturbs_nothing(train, tmp_path):
    def look(row, run):
        row["value"] = run.agent.value(np.float32([0, 3]))
        run.agent.act(np.float32([0, 3]), deterministic=False)
        if row["frames"] == 64:
            run.agent.save(tmp_path / "early")

    watched, plain = train("a2c", Corridor, **TINY, callback=look), train("a2c", Corridor, **TINY)
    values = [row["value"] for row in rows_of(watched.run)]
    assert values[-1] == plain.value(np.float32([0, 3])) != values[1]
    assert canter.load(tmp_path / "early").value(np.float32([0, 3])) == values[1]


def test_only_numbers_that_are_added_are_saved(train):
    def scribble(row):
        row.update(frames=-1, count=np.int64(3), note="fine", ratio=float("nan"))

    with pytest.warns(UserWarning, match="Only finite numbers are saved") as caught:
        rows = rows_of(train("a2c", Corridor, **TINY, callback=scribble).run)
    assert len(caught) == 1
    assert [(row["frames"], row["count"], "note" in row) for row in rows[:2]] == [
        (32, 3, False),
        (64, 3, False),
    ]


def test_a_parameter_named_run_that_is_the_callers_own_is_left_alone(train):
    seen = []
    for callback in (
        functools.partial(lambda row, run: seen.append(run), run="mine"),
        lambda run: seen.append(run["frames"]),
    ):
        train("a2c", Corridor, **TINY | {"frames": 32}, callback=callback)
    assert seen == ["mine", 32]


@pytest.mark.parametrize(
    "named",
    [
        {"eval_env_args": {"length": 5}},
        {"eval_env": CORRIDOR, "eval_env_args": ["length=5"]},
        {"eval_env": functools.partial(Corridor, length=5, limit=2)},
    ],
)
def test_evaluations_are_in_the_eval_env(train, named):
    part = train("a2c", CORRIDOR, **TINY, env_args={"limit": 2}, eval_every=64, **named, callback=until(128))
    rows = rows_of((agent := canter.resume(part, progress=False)).run)
    assert {(row["info/costs/end"], row["eval_info/costs/end"]) for row in rows if "eval_return" in row} == {
        (3, 5)
    }
    assert rows[-1]["eval_info/steps"] == 2
    if callable(named.get("eval_env")):
        with pytest.raises(UsageError, match="eval_env= as a Python callable"):
            canter.resume(agent.run)
    for run in [agent] if callable(named.get("eval_env")) else [agent, agent.run]:
        assert canter.evaluate(run, episodes=2, best=True)["info/costs/end"] == 5
        assert canter.evaluate(run, episodes=2, env_args={"length": 7})["info/costs/end"] == 7


def test_naming_the_training_env_evaluates_in_the_training_task(train):
    agent = train(
        "a2c", CORRIDOR, **TINY | {"frames": 32}, env_args={"length": 4}, eval_env_args={"length": 5}
    )
    assert canter.evaluate(agent.run, env=CORRIDOR, episodes=1)["info/costs/end"] == 4


def test_an_eval_env_with_other_spaces_is_refused_before_training(train, tmp_path):
    with pytest.raises(UsageError, match="must have the spaces of ENV"):
        train("a2c", Corridor, eval_env="CartPole-v1", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.filterwarnings("ignore:.*fails `canter check`")
def test_a_team_is_evaluated_in_its_eval_env_too(train):
    made = []
    agent = train(
        "mappo", Cues, **TINY | {"frames": 32, "epochs": 1}, eval_env=lambda: made.append(1) or Cues()
    )
    assert len(made) > 2
    assert canter.evaluate(agent, episodes=2, stochastic=True)["episodes"] == 2


def test_target_kl_ends_the_epochs_early(train):
    settings = TINY | {"frames": 64, "epochs": 20, "minibatch_size": 16, "lr": 0.03}
    updates = [
        train("ppo", Corridor, **settings, target_kl=kl).summary["updates"] for kl in (None, 100, 1e-3)
    ]
    assert updates[0] == updates[1] == 80
    assert 4 <= updates[2] < 20
