"""A setting or a figure means what it says."""

import contextlib
import dataclasses
import functools
import io
import shutil
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
import tomli_w
import torch
from torch import nn

import canter
from canter.algorithms import _BUILT_IN
from canter.cli import main
from canter.core.errors import DivergedError
from canter.runs.folder import RunFolder
from canter.runs.objects import fingerprint
from canter.runs.reports.curves import learning_curves
from tests.runs.test_training import resume, rows, stop_at_frame, weights
from tests.toy_tasks import Match
from tests.training.test_own_algorithms import SMALLEST, ByHand

TINY = {"frames": 32, "num_envs": 2, "rollout_steps": 8, "hidden": 8, "eval_episodes": 1}
REPLAY = {"frames": 24, "warmup_frames": 8, "batch_size": 8, "hidden": 8, "eval_episodes": 1, "log_every": 4}


class Shop(gymnasium.Env):
    """One step, which pays the demand and the sum of `config`."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, demand=1, config=None):
        self.pay = demand + sum((config or {}).values())

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.pay, True, False, {}


class OtherShop(Shop):
    pass


def edit(run, **changes):
    path = run / "config.toml"
    path.write_text(tomli_w.dumps(tomllib.loads(path.read_text("utf-8")) | changes), "utf-8")


def test_the_runs_env_args_go_to_its_own_env_alone_and_yield_to_the_callers(train):
    run = train("a2c", Shop, **TINY, env_args={"demand": 5, "config": {"a": 0.5, "b": 0.25}}).run

    def score(**options):
        return canter.evaluate(run, episodes=1, **options)["return"]

    assert score(env=Shop) == 5.75
    assert score(env=functools.partial(Shop, demand=100)) == score(env=functools.partial(Shop, 100)) == 100.75
    assert score(env=Shop, env_args={"config": {"b": 0}}) == 5.5
    for other, own in ((OtherShop, 1), (lambda demand=100: Shop(demand), 100), (lambda: Shop(100), 100)):
        with pytest.warns(UserWarning, match="does not get demand, config"):
            assert score(env=other) == own
    with pytest.raises(canter.UsageError, match="trains with demand=5"):
        resume(run, env=functools.partial(Shop, demand=100))


def test_repeated_env_args_of_a_command_add_up(train, capsys):
    run = train("a2c", f"{__name__}:Shop", **TINY, env_args={"config": {"a": 8, "b": 16}}).run
    assert (
        main(
            [
                "eval",
                str(run),
                "--episodes",
                "1e0",
                "--env_args",
                "demand=2",
                "--env-args",
                'config={"b": true}',
            ]
        )
        == 0
    )
    assert "Return 11.00" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [("sac", "Pendulum-v1", REPLAY), ("dqn", "CartPole-v1", REPLAY), ("ppo", "CartPole-v1", TINY)],
)
def test_an_edited_learning_rate_is_taken(train, algorithm, env, settings):
    before = train(algorithm, env, **settings, preset=False, callback=stop_at_frame(16))
    edit(before.run, lr=1e-12)
    after = resume(before.run)
    assert after.summary["updates"] > before.summary["updates"]
    torch.testing.assert_close(
        after.policy.actor.state_dict(), before.policy.actor.state_dict(), atol=1e-9, rtol=0
    )


class WithOwnRate(ByHand):
    def __init__(self, settings, experience):
        super().__init__(settings, experience)
        self.optimizers = {"all": torch.optim.SGD(self.actor.parameters(), settings.lr)}


def test_an_edited_learning_rate_reaches_a_users_own_optimiser(train):
    before = train(WithOwnRate, "CartPole-v1", frames=8, eval_episodes=1, lr=0.1, callback=stop_at_frame(4))
    edit(before.run, lr=1e-12)
    torch.testing.assert_close(resume(before.run).policy.actor.state_dict(), before.policy.actor.state_dict())


def test_an_edit_that_cannot_be_taken_is_refused_and_changes_nothing(train):
    run = train("a2c", "CartPole-v1", **TINY, callback=stop_at_frame(16)).run
    policy, config = weights(run), (run / "config.toml").read_bytes()
    for name, value in {"activation": "relu", "seed": 1, "num_envs": 3, "hidden": [9]}.items():
        edit(run, **{name: value})
        with pytest.raises(canter.UsageError, match=f"was edited: {name} was"):
            resume(run)
        (run / "config.toml").write_bytes(config)
    assert weights(run) == policy
    edit(run, device="auto", threads="none", backend="torch")
    assert resume(run).summary["frames"] == 32


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1)])
def test_n_step_may_be_edited_but_not_to_or_from_one(train, before, after):
    run = train("sac", "Pendulum-v1", **REPLAY, n_step=before, callback=stop_at_frame(16)).run
    edit(run, n_step=after)
    with pytest.raises(canter.UsageError, match=f"was edited: n_step was {before}"):
        resume(run)
    edit(run, n_step=2 * before - 1)
    assert resume(run).summary["frames"] == 24


# These leave so short a run's weights as they are, or are tried elsewhere.
INERT = {
    "log_every",
    "checkpoint_every",
    "eval_env",
    "eval_every",
    "eval_episodes",
    "stop_at",
    "tensorboard",
    "threads",
    "frames",
}
INERT |= {"device", "backend", "env_args", "network", "ray", "workers", "action_mask", "init_from"}
EDITS = {
    "rollout_steps": 2,
    "target_kl": 1e-8,
    "wrappers": ["gymnasium.wrappers:TimeLimit(max_episode_steps=3)"],
}


def another(value):
    swaps = {"constant": "linear", "linear": "constant", "l2": "smooth_l1", "smooth_l1": "l2", "tanh": "relu"}
    if isinstance(value, bool):
        return not value
    if isinstance(value, str | tuple):
        return [7] if isinstance(value, tuple) else swaps.get(value, "tanh")
    if isinstance(value, int):
        return value // 2 if value > 3 else value + 1
    return value / 100 if value else 1e-2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "unused"),
    [
        ("ppo", "Pendulum-v1", TINY | {"epochs": 6, "lr": 0.03}, "memory_size sequence_length"),
        ("sac", "Pendulum-v1", REPLAY | {"fixed_alpha": True, "buffer_size": 20, "prioritized": True},
         "alpha_lr target_entropy target_entropy_weight warmup_hold"),
        ("td3", "Pendulum-v1", REPLAY | {"buffer_size": 20, "n_step": 2},
         "priority_alpha priority_beta priority_beta_schedule warmup_hold"),
    ],
)  # fmt: skip
def test_every_edited_setting_changes_the_run_or_is_refused(
    train, tmp_path, algorithm, env, settings, unused
):
    part = train(algorithm, env, **settings, preset=False, callback=stop_at_frame(16))
    unedited = weights(resume(shutil.copytree(part.run, tmp_path / "unedited")).run)
    ignored, refusals = [], {}
    for name, value in dataclasses.asdict(part.config.settings).items():
        if name not in INERT and name not in unused.split():
            run = shutil.copytree(part.run, tmp_path / name)
            edit(run, **{name: EDITS.get(name) or another(value)})
            try:
                ignored += [name] * (weights(resume(run).run) == unedited)
            except canter.UsageError as error:
                refusals[name] = str(error).replace(str(run), "").replace("-", "_")
    assert ignored == []
    assert {name: message for name, message in refusals.items() if name not in message} == {}


def test_a_run_from_a_larger_machine_takes_no_more_threads_than_there_are_cores(train, monkeypatch):
    run, seen = train("a2c", "CartPole-v1", **TINY, threads=2, callback=stop_at_frame(16)).run, []
    monkeypatch.setattr("canter.runs.launch.usable_cores", lambda: 64)
    resume(run, frames=16)
    monkeypatch.setattr("canter.runs.planning.usable_cores", lambda: 1)
    resume(run, frames=32, callback=lambda row: seen.append(torch.get_num_threads()))
    assert seen == [1]


def test_runs_on_different_callables_are_different_curves(train):
    def maker(demand, seed):
        return lambda: Shop(demand + 0 * seed)

    brief = TINY | {"frames": 1}
    runs = [
        train("a2c", maker(demand, seed), **brief, seed=seed).run for demand, seed in ((1, 0), (1, 1), (2, 0))
    ]
    runs += [train("a2c", lambda: gymnasium.make("CartPole-v1", max_episode_steps=2), **brief).run]
    curves = learning_curves(runs, "frames", None)
    assert [(c.config.env, c.runs[0], c.middle[0]) for c in curves] == [
        ("Shop", 2, 1),
        ("Shop", 1, 2),
        ("CartPole-v1", 1, 2),
    ]
    assert curves[0].label != curves[1].label
    for run in runs:  # As earlier releases wrote them.
        edit(run, objects={})
    assert [curve.runs[0] for curve in learning_curves(runs, "frames", None)] == [3, 1]


def test_a_fingerprint_tells_objects_apart_and_keeps_their_values_secret():
    def things():
        partials = [functools.partial(Shop, config={"token": token}) for token in ("secret", "other")]
        return [
            *partials,
            Shop,
            lambda: Shop(1),
            lambda: Shop(2),
            nn.Sequential(nn.ReLU()),
            nn.Sequential(nn.GELU()),
        ]

    prints = [*map(fingerprint, things())]
    assert prints == [*map(fingerprint, things())]
    assert len(set(prints)) == len(prints)
    assert "secret" not in prints[0]


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(16)])
def test_no_ratio_is_clipped_before_anything_is_learned(train, layer):
    torso = nn.Sequential(nn.Linear(3, 16), layer)
    with pytest.warns(UserWarning, match="stays in evaluation mode"):
        agent = train(
            "ppo", "Pendulum-v1", **TINY, network=torso, lr=1e-12, clip_epsilon=1e-4, epochs=2, preset=False
        )
    assert [row["clip_fraction"] for row in rows(agent.run)] == [0, 0]


class Logarithm(nn.Module):
    def forward(self, observation):
        return observation.log()


def test_actions_that_are_no_numbers_are_named_as_divergence(train):
    with pytest.raises(DivergedError, match="diverged"):
        train("ppo", "gym:Pendulum-v1", **TINY, network=Logarithm())


def test_runs_in_two_threads_give_their_seeds_results_while_a_third_loads(train, tmp_path):
    def run(seed, name, callback=None):
        settings = TINY | {"seed": seed, "out": tmp_path / f"{name}-{seed}", "callback": callback}
        return weights(train("sac", "Pendulum-v1", **REPLAY | settings).run)

    alone, state = [run(seed, "alone") for seed in (0, 1)], torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:

        def load_elsewhere(row):
            pool.submit(canter.load, tmp_path / "alone-0").result(60)

        together = [pool.submit(run, seed, "together", load_elsewhere) for seed in (0, 1)]
        assert [each.result() for each in together] == alone
    assert torch.equal(torch.get_rng_state(), state)


@contextlib.contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


MODES = [float64_by_default, torch.no_grad, torch.inference_mode, functools.partial(torch.autocast, "cpu")]


def test_torchs_global_modes_change_nothing(train):
    settings, observation = TINY | {"recurrent": True, "frames": 16}, np.zeros(3, np.float32)
    plain = train("a2c", "Pendulum-v1", **settings)
    expected = plain.act(observation)
    for mode in MODES:
        with mode():
            run = train("a2c", "Pendulum-v1", **settings).run
            assert weights(run) == weights(plain.run)
            assert canter.load(run).act(observation) == pytest.approx(expected, abs=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, (env, _) in SMALLEST.items() if env])
def test_every_algorithm_trains_under_those_modes_and_acts_in_float64(train, name):
    env, settings = SMALLEST[name]
    with float64_by_default(), torch.no_grad():
        agent = train(name.lower(), env, **settings | {"eval_episodes": 1})
        before = canter.evaluate(agent, episodes=1)["return"]
        agent.policy.to(torch.float64)
        assert canter.evaluate(agent, episodes=1)["return"] == pytest.approx(before, rel=0.01)


def test_an_env_that_changes_the_default_dtype_trains(train):
    def make():
        torch.set_default_dtype(torch.float64)
        return Shop()

    assert train("a2c", make, **TINY, recurrent=True).summary["return"] == 1
    assert torch.get_default_dtype() is torch.float32


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_policy_of_another_dtype_acts_as_before(train, dtype):
    env = Match("image and vector", "box")
    agent = train("a2c", lambda: Match("image and vector", "box"), **TINY | {"frames": 1}, recurrent=True)
    observation = env.reset(seed=0)[0]
    expected = [agent.act(observation) for _ in range(2)]
    agent.reset()
    agent.policy.to(dtype)
    np.testing.assert_allclose([agent.act(observation) for _ in range(2)], expected, rtol=1e-2)
    agent.policy.double()
    assert agent.act(observation, deterministic=False) in env.action_space


@pytest.mark.parametrize(
    "line",
    [
        "ppo CartPole-v1 --recurrent --num-envs 2000 --rollout-steps 5000 --memory-size 2000",
        "a2c CartPole-v1 --num-envs 2000 --rollout-steps 5000 --hidden 4096",
        "redq Pendulum-v1 --num-critics 100 --hidden 8192 8192",
    ],
)
def test_what_cannot_fit_in_memory_is_refused_before_anything_is_built(line, monkeypatch, capsys):
    monkeypatch.setattr("canter.sources.machine.memory_limit", lambda: 64 * 10**9)
    monkeypatch.setattr("canter.runs.launch.made_algorithm", None)
    assert main(["train", *line.split()]) == 2
    assert "of memory" in capsys.readouterr().err


def test_the_lists_print_in_any_encoding(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert {main(["list", name]) for name in (*_BUILT_IN, "examples.pqn:PQN")} == {0}
    stream.seek(0)
    assert "lambda of the advantage" in stream.read()


def test_the_suggested_command_is_quoted_for_windows_there(monkeypatch):
    plain, spaced = RunFolder(r"runs\first"), RunFolder(r"C:\my runs\a")
    monkeypatch.setattr("canter.core.terminal.sys", type("System", (), {"platform": "win32"}))
    assert plain.resume_command() == r"canter resume runs\first"
    assert spaced.resume_command() == r'canter resume "C:\my runs\a"'


def test_a_numba_without_the_private_call_that_starts_it_early_still_trains(train, monkeypatch):
    monkeypatch.setattr("canter.core.jit.numba", object())
    assert train("a2c", Shop, **TINY).summary["return"] == 1
