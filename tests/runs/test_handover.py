"""`--init-from` between algorithms."""

import itertools

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces

import canter
from canter import UsageError
from tests.runs.applied import CORRIDOR, REPLAY, TINY, assert_same_run, rows_of, until
from tests.toy_tasks import Match

ONLINE = {
    "discrete": "ppo a2c reinforce dqn sac stride",
    "continuous": "ppo a2c reinforce ddpg td3 sac redq stride",
}
OFFLINE = "bc iql cql"
SEEN = np.random.default_rng(1).uniform(-1, 1, (300, 2)).astype(np.float32)


class Aim(gymnasium.Env):
    """Pays for the action of `best`."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, kind="continuous"):
        self.kind = kind
        self.action_space = spaces.Discrete(3) if kind == "discrete" else spaces.Box(0, 4, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._draw(), {}

    def step(self, action):
        error, self.steps = float(np.abs(action - best(self.seen[None], self.kind)).sum()), self.steps + 1
        return self._draw(), -min(error, 1), False, self.steps == 5, {}

    def _draw(self):
        self.seen = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.seen


def best(seen, kind):
    return (seen > 0).sum(1) if kind == "discrete" else 2 + seen[:, :1] - 0.5 * seen[:, 1:]


def error_of(agent, kind, reference=None):
    wanted = best(SEEN, kind) if reference is None else reference.act(SEEN)
    return np.abs(agent.act(SEEN) - wanted).clip(max=1).mean()


def log_of(folder, kind):
    seen = np.random.default_rng(0).uniform(-1, 1, (3000, 2))
    columns = {"obs_0": seen[:, 0], "obs_1": seen[:, 1], "action": best(seen, kind).ravel(), "reward": 0.0}
    pd.DataFrame(columns | {"episode": np.arange(3000) // 5}).to_csv(folder / f"{kind}.csv", index=False)
    return str(folder / f"{kind}.csv")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Each algorithm's run that knows the task, made when it is first asked for. All but bc start from bc's."""
    folder, runs = tmp_path_factory.mktemp("origins"), {}

    def origin(algorithm, kind):
        if (algorithm, kind) not in runs:
            start = (
                {"updates": 2000, "lr": 0.01} if algorithm == "bc" else {"init_from": origin("bc", kind).run}
            )
            runs[algorithm, kind] = carry(
                algorithm, kind, folder, out=folder / f"{algorithm}-{kind}", **start
            )
        return runs[algorithm, kind]

    return origin


def carry(algorithm, kind, folder, **settings):
    if algorithm in OFFLINE.split():
        env, named = log_of(folder, kind), {"eval_env": Aim, "eval_env_args": {"kind": kind}, "updates": 300}
    else:
        env, named = (
            Aim,
            {"env_args": {"kind": kind}, "frames": 6000 if algorithm in "ppo a2c reinforce" else 600},
        )
    return canter.train(algorithm, env, **named | settings, eval_episodes=1, progress=False, threads=1)


def pairs():
    """Each algorithm is taught by bc, and teaches the next one. So each head is both teacher and student."""
    for kind, online in ONLINE.items():
        names = [*online.split(), *OFFLINE.split()[1:], "bc"]
        for pair in itertools.pairwise(names):
            yield pytest.param(*pair, kind, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("first", "second", "kind"), [("bc", "dqn", "discrete"), ("bc", "ppo", "continuous"), *pairs()]
)
def test_a_policy_survives_the_first_updates_of_another_algorithm(trained, tmp_path, first, second, kind):
    origin = trained(first, kind)
    agent = carry(second, kind, tmp_path, init_from=origin.run, out=tmp_path / "run")
    assert agent.summary["updates"] > 0
    assert error_of(origin, kind) < 0.15  # An untrained policy has about 0.5.
    assert error_of(agent, kind, origin) < 0.12


@pytest.mark.slow
def test_without_the_handover_an_untrained_critic_wrecks_it(trained, tmp_path):
    origin = trained("bc", "continuous")
    agent = carry(
        "td3",
        "continuous",
        tmp_path,
        init_from=origin.run,
        out=tmp_path / "run",
        handover_frames=0,
        frames=200,
    )
    assert error_of(agent, "continuous", origin) > 0.15


@pytest.mark.slow
def test_a_poor_policy_is_let_go_and_improved(train):
    poor = train("a2c", Aim, frames=1)
    assert (
        error_of(
            train("sac", Aim, init_from=poor.run, frames=5000, handover_frames=1500, gamma=0.5), "continuous"
        )
        < 0.15
    )


@pytest.mark.slow
def test_a_tables_own_bounds_are_carried_into_the_envs(train, tmp_path):
    origin = train("bc", log_of(tmp_path, "continuous"), updates=3000, lr=0.01)
    assert origin.policy.interface.action_space != Aim().action_space
    taught = train("auto", Aim, init_from=origin.run, frames=1, updates_per_frame=0.01)
    assert taught.summary["updates"] == 0  # The handover lets updates move the actor by about 0.05.
    assert error_of(taught, "continuous") < 0.01


@pytest.mark.slow
def test_another_tables_bounds_do_not_rescale_the_actions(train, tmp_path):
    origin = train("bc", file := log_of(tmp_path, "continuous"), updates=3000, lr=0.01)
    with open(file, "a") as table:
        table.write("0,0,10.5,0,9999\n")
    assert error_of(train("bc", file, init_from=origin.run, updates=1, backend="fused"), "continuous") < 0.1


@pytest.mark.slow
def test_an_action_in_parts_becomes_one_choice(train):
    origin = train("ppo", Match, env_args={"act": "multi"}, frames=20_000)
    agent = train("dqn", Match, env_args={"act": "multi"}, init_from=origin.run, frames=50, backend="fused")
    assert agent.summary["return"] == pytest.approx(origin.summary["return"], rel=0.1)


def test_a_run_resumes_exactly_within_its_handover_and_past_it(train, monkeypatch):
    monkeypatch.setattr("canter.training.handover._TEACHING_UPDATES", 10)
    monkeypatch.setattr("canter.runs.starting.MOST_EXAMPLES", 10)
    settings = REPLAY | {
        "init_from": train("a2c", CORRIDOR, **TINY).run,
        "handover_frames": 72,
        "updates_per_frame": 1,
    }
    part = train("dqn", CORRIDOR, **settings, callback=until(48))
    canter.resume(part.run, callback=until(80), progress=False)
    assert_same_run(canter.resume(part.run, progress=False).run, train("dqn", CORRIDOR, **settings).run)
    assert rows_of(part.run)[-1]["updates"] == 64


def test_the_shape_of_the_networks_is_inherited(train):
    first = train("a2c", CORRIDOR, **TINY, activation="relu", frame_stack=2, normalize_observations=False)
    second = train("ppo", CORRIDOR, init_from=first.run, frames=1, rollout_steps=1, lr=1e-12)
    torch.testing.assert_close(second.policy.state_dict(), first.policy.state_dict())


def test_what_cannot_be_carried_is_refused(train):
    plain, recurrent = train("a2c", CORRIDOR, **TINY), train("a2c", CORRIDOR, **TINY, recurrent=True)
    for origin, env, message in (
        (plain, "CartPole-v1", "The agent observes"),
        (recurrent, CORRIDOR, "A recurrent policy"),
    ):
        with pytest.raises(UsageError, match=message):
            train("dqn", env, init_from=origin.run)
    with pytest.raises(UsageError, match=r"pass agent\.run"):
        train("dqn", CORRIDOR, init_from=plain)
    with pytest.raises(UsageError, match="--handover-frames needs --init-from"):
        train("dqn", CORRIDOR, handover_frames=5)
