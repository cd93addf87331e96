"""The user's env behaves as it does under plain Gymnasium, whatever it does."""

import functools
import os
import random
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers

import canter
from canter.cli import main
from canter.core.errors import EnvOutputError, UsageError
from canter.envs import GymWrapper
from tests.runs.test_training import resume, rows, stop_at_frame, weights
from tests.toy_tasks import Match

TINY = {"frames": 32, "num_envs": 2, "rollout_steps": 8, "hidden": 8, "eval_episodes": 2}


class Walk(gymnasium.Env):
    """Pays 1 for each of its three steps."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Discrete(2)
    length = 3

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.shown(), {}

    def step(self, action):
        self.time += 1
        return self.shown(), self.paid(), self.time == self.length, False, {}

    def shown(self):
        return np.float32([self.time % 9])

    def paid(self):
        return 1.0


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: wrappers.TimeLimit(env, 9)])
def test_one_env_object_trains_with_one_row_or_is_refused(train, tmp_path, wrap):
    env = Walk()
    with pytest.raises(UsageError, match=r"same env twice.*--num-envs 1"):
        train("a2c", lambda: wrap(env), **TINY)
    assert not list(tmp_path.iterdir())
    agent = train("a2c", lambda: wrap(env), **TINY | {"num_envs": 1})
    assert agent.summary["return"] == rows(agent.run)[-1]["return"] == 3


def test_the_advice_for_an_env_object_makes_a_new_one_each_time(train):
    with pytest.raises(UsageError, match=r"lambda: MyEnv\(\)"):
        train("a2c", Walk(), **TINY)


class Licensed(Walk):
    holder = None

    def __init__(self):
        if Licensed.holder is not None:
            raise RuntimeError("The simulator is already open.")
        Licensed.holder = self

    def close(self):
        Licensed.holder = None


def test_a_simulator_that_can_be_open_once_trains_resumes_and_is_evaluated(train):
    alone = TINY | {"num_envs": 1}
    run = train("a2c", Licensed, **alone, callback=stop_at_frame(16)).run
    assert resume(run, env=Licensed).summary["return"] == canter.evaluate(run, env=Licensed)["return"] == 3
    with pytest.raises(UsageError, match=r"already open.*--num-envs 1"):
        train("a2c", Licensed, **TINY)
    with pytest.raises(UsageError, match=r"--eval-every.*--workers 1"):
        train("a2c", Licensed, **alone, eval_every=8)
    assert Licensed.holder is None


def normalized():
    return wrappers.NormalizeObservation(Match("badly scaled"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The env cannot be put back")
def test_an_env_that_normalizes_itself_is_named_and_repeats_exactly(train):
    settings = TINY | {"eval_episodes": 1}
    with pytest.warns(UserWarning, match=r"NormalizeObservation.*Leave it out: --normalize-observations"):  # noqa: PT031
        whole = train("a2c", normalized, **settings).run
        broken = train("a2c", normalized, **settings, callback=stop_at_frame(16)).run
        resume(broken, env=normalized)
    assert weights(broken) == weights(whole)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:NormalizeObservation")
def test_an_env_that_normalizes_itself_is_evaluated_with_statistics(train):
    agent = train("ppo", normalized, frames=8192, rollout_steps=32, eval_episodes=100, backend="torch")
    assert agent.summary["return"] > 0.9


class Endless(Walk):
    length = None


def test_evaluation_keeps_to_a_time_limit_of_any_length(train, monkeypatch):
    monkeypatch.setattr("canter.sources.envs.evaluation.LONGEST_EPISODE", 30)
    assert train("a2c", lambda: wrappers.TimeLimit(Endless(), 44), **TINY).summary["return"] == 44
    with pytest.warns(UserWarning, match="cut off after 30 steps.*TimeLimit"):
        assert train("a2c", Endless, **TINY).summary["return"] == 30


class OldReset(Walk):
    def reset(self):
        return np.zeros(1, np.float32)


class OldStep(Walk):
    def step(self, action):
        return self.shown(), 1.0, False, {}


@pytest.mark.parametrize(("name", "cause"), [("OldReset", "takes no seed"), ("OldStep", "truncated, info")])
def test_an_env_of_the_old_gym_is_refused(name, cause, tmp_path, capsys):
    assert main(["train", "ppo", f"{__name__}:{name}", "--out", str(tmp_path / "run")]) == 2
    message = capsys.readouterr().err
    assert cause in message
    assert "Shimmy" in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("env", ["walks:Walk-v0", "gym:walks:Walk-v0", "walks:Walk"])
@pytest.mark.filterwarnings("ignore:.*latest versioned")
def test_a_module_in_the_working_folder_registers_an_id(train, tmp_path, monkeypatch, request, env):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    request.addfinalizer(lambda: (sys.modules.pop("walks"), gymnasium.registry.pop("Walk-v0")))
    Path("walks.py").write_text(f"import gymnasium\ngymnasium.register('Walk-v0', '{__name__}:Walk')\n")
    assert canter.evaluate(train("a2c", env, **TINY).run, episodes=1)["return"] == 3


@pytest.mark.slow
def test_a_vector_env_in_jax_that_restarts_all_rows_is_refused():
    pytest.importorskip("jax")
    pytest.importorskip("flax")
    env = GymWrapper(gymnasium.make_vec("phys2d/CartPole-v1", 4), categorical_action_encoding=True)
    env.set_seed(0)
    with pytest.raises(UsageError, match="reset_mask"):
        env.rollout(100, break_when_any_done=False)


class Curriculum(Walk):
    episodes = 0

    def reset(self, **options):
        self.episodes += 1
        return super().reset(**options)

    def paid(self):
        return float(self.episodes)


class SavedCurriculum(Curriculum):
    def state_dict(self):
        return {"episodes": self.episodes}

    def load_state_dict(self, state):
        self.episodes = state["episodes"]


def test_state_that_outlasts_episodes_is_saved_if_it_is_offered_and_else_missed_aloud(train):
    whole = train("a2c", SavedCurriculum, **TINY).run
    broken = train("a2c", SavedCurriculum, **TINY, callback=stop_at_frame(16)).run
    resume(broken, env=SavedCurriculum)
    assert (weights(broken), rows(broken)) == (weights(whole), rows(whole))

    broken = train("a2c", Curriculum, **TINY, callback=stop_at_frame(16)).run
    with pytest.warns(UserWarning, match=r"Curriculum\.episodes.*state_dict\(\)"):
        resume(broken, env=Curriculum)


class Drawing(Walk):
    """Draws its observations from a generator that is not Gymnasium's, which `reset` seeds."""

    def __init__(self, kind):
        self.kind = kind

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.python, self.legacy = random.Random(seed), np.random.RandomState(seed % 2**32)
            self.torch = torch.Generator().manual_seed(seed)
        return super().reset(seed=seed)

    def shown(self):
        if self.kind == "own":
            return np.float32(
                [self.python.random() + self.legacy.rand() + torch.rand((), generator=self.torch)]
            )
        return np.float32([random.random() + np.random.rand() + torch.rand(())])


@pytest.mark.filterwarnings("error")
def test_an_env_with_generators_of_its_own_resumes_exactly(train):
    env = functools.partial(Drawing, "own")
    whole, broken = train("a2c", env, **TINY).run, train("a2c", env, **TINY, callback=stop_at_frame(16)).run
    resume(broken, env=env)
    assert weights(broken) == weights(whole)


def test_an_env_that_draws_from_the_global_generators_gives_its_seeds_result(train):
    env, state = functools.partial(Drawing, "global"), random.getstate()
    first = train("a2c", env, **TINY).run
    assert random.getstate() == state
    np.random.rand(), random.random(), torch.rand(1)
    assert weights(train("a2c", env, **TINY, eval_every=16).run) == weights(first)


class Differentiating(Walk):
    """Finds its forces by autograd, as a differentiable simulator does, and hands out tensors with a graph."""

    def shown(self):
        position = torch.ones(1, requires_grad=True)
        (force,) = torch.autograd.grad(position.square().sum(), position, create_graph=True)
        return force

    def paid(self):
        return self.shown().sum() / 2


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_an_env_may_use_autograd(train):
    run = train("a2c", Differentiating, **TINY, callback=stop_at_frame(16)).run
    assert resume(run, env=Differentiating).summary["return"] == 3


class Wandering(Walk):
    def __init__(self):
        assert os.path.exists("assets")
        os.chdir("assets")


def test_an_env_that_changes_the_working_directory_moves_no_file(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("assets").mkdir()
    train("a2c", Wandering, **TINY, out="here", eval_every=16)
    assert Path.cwd() == tmp_path
    assert canter.evaluate("here", env=Wandering, episodes=2)["return"] == 3
    assert not list(Path("assets").iterdir())


class Broken(Walk):
    """From its second step on, it breaks its spaces."""

    def __init__(self, fault):
        self.fault = fault
        self.observation_space = {
            "extra key": spaces.Dict(time=self.observation_space),
            "fraction as uint8": spaces.Box(0, 255, (1,), np.uint8),
            "fraction as Discrete": spaces.Discrete(3),
            "choice outside": spaces.Discrete(3),
            "wraps around": spaces.Box(0, 255, (1,), np.uint8),
        }.get(fault, self.observation_space)

    def shown(self):
        if self.time < 2:
            return (
                gymnasium.vector.utils.create_empty_array(self.observation_space, 1)[0]
                if (self.fault != "extra key")
                else {"time": np.float32([0])}
            )
        return {
            "outside": np.float32([10]),
            "nan": np.float32([np.nan]),
            "shape": np.zeros(2, np.float32),
            "extra key": {"time": np.float32([0]), "goal": 1},
            "fraction as uint8": np.float32([0.5]),
            "fraction as Discrete": 0.5,
            "choice outside": 3,
            "wraps around": np.array([256]),
        }.get(self.fault, np.float32([0]))

    def paid(self):
        return {"nan reward": np.nan, "no reward": None, "two rewards": [1, 2]}.get(self.fault, 1.0)


def checked(fault, capsys):
    assert main(["check", f"{__name__}:Broken", "--env-args", f"fault={fault}"]) == 2
    return capsys.readouterr().err.removeprefix("canter: ").strip()


@pytest.mark.parametrize(
    "fault",
    [
        *("nan", "shape", "choice outside", "wraps around", "fraction as uint8", "fraction as Discrete"),
        *("nan reward", "no reward", "two rewards"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*canter check")
def test_what_check_finds_and_no_network_could_learn_from_stops_a_run(train, capsys, fault):
    key = "'reward'" if "reward" in fault else "'observation'"
    assert key in checked(fault, capsys)
    with pytest.raises(EnvOutputError, match=key):
        train("a2c", Broken, **TINY, env_args={"fault": fault})


@pytest.mark.parametrize("fault", ["outside", "extra key"])
def test_what_else_check_finds_a_run_says_too(train, capsys, fault):
    found = checked(fault, capsys)
    with pytest.warns(UserWarning, match="canter check") as warned:
        train("a2c", Broken, **TINY, env_args={"fault": fault})
    assert found.partition(" at index")[0] in str(warned[0].message)


@pytest.mark.parametrize(
    ("env", "hint"),
    [("MiniGrid-Empty-5x5-v0", "minigrid:MiniGrid-Empty-5x5-v0"), ("Cartpole-v1", "CartPole-v1")],
)
def test_an_unknown_id_gets_a_hint(env, hint, capsys):
    assert main(["train", "ppo", env]) == 2
    assert hint in capsys.readouterr().err
