"""`canter tune`, `canter compare`, and `eval` on a folder of seeds."""

import dataclasses
import json
import shutil
import subprocess
import sys
import time
import tomllib
from importlib import resources

import gymnasium
import numpy as np
import optuna
import pytest
import scipy.stats

import canter
from canter import UsageError
from canter.cli import main
from canter.runs.catalogue import algorithm_class
from canter.runs.config import RunConfig
from canter.runs.tuning.space import search_space
from tests.runs.applied import CORRIDOR, TINY, rows_of
from tests.runs.test_infos import Quiet

BRIEF = {
    "frames": 160,
    "num_envs": 2,
    "rollout_steps": 8,
    "hidden": [8],
    "eval_episodes": 2,
    "backend": "torch",
}


class Paid(gymnasium.Env):
    """An episode earns its action."""

    observation_space, action_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(14)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, action, True, False, {}


class Stubborn(canter.algorithms.A2C):
    """Always takes the action `pick`, so a study's results are known."""

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Settings(canter.algorithms.A2CSettings):
        pick: int = 0

    @classmethod
    def make_actor(cls, settings, interface):
        if settings.pick == 13:
            raise RuntimeError("Unlucky.")
        actor = super().make_actor(settings, interface)
        actor.head[-1].bias.data[settings.pick] = 99
        return actor


def tune(out, picks=(1, 2, 3), **options):
    space = {"pick": picks, "max-grad-norm": ["none", 1], "lr": {"low": 1e-4, "high": 1e-2, "log": True}}
    return canter.tune(Stubborn, Paid, out=out, space=space, progress=False, **BRIEF | options)


def trials_in(folder):
    backend = optuna.storages.journal.JournalFileBackend(str(folder / "journal.log"))
    return optuna.load_study(study_name="canter", storage=optuna.storages.JournalStorage(backend)).trials


def test_a_study_finds_the_best_prunes_the_worse_and_checks_on_fresh_seeds(tmp_path):
    result = tune(tmp_path, (1, 2, 3, 13), trials=14)
    assert result["settings"]["pick"] == 3
    assert sum(result["trials"].values()) == 14
    assert min(result["trials"].values()) > 0
    assert all(
        len(trial.intermediate_values) < 10 for trial in trials_in(tmp_path) if trial.state.name == "PRUNED"
    )
    assert (result["tuned"]["returns"], result["defaults"]["returns"]) == ([3] * 5, [0] * 5)
    assert [line["iqm"] for line in canter.compare(tmp_path)] == [3, 0]

    agent = canter.train(Stubborn, Paid, config=result["config"], out=tmp_path / "again", progress=False)
    assert (agent.summary["return"], agent.config.settings.lr) == (3, result["settings"]["lr"])
    assert agent.summary["frames"] == 160


def test_a_study_is_taken_up_again_but_not_as_another(tmp_path):
    tune(tmp_path, trials=2)
    first = [trial.params for trial in trials_in(tmp_path)]
    with (tmp_path / "journal.log").open("a") as journal:
        journal.write('{"op_code": 4, "wor')
    assert tune(tmp_path, trials=4)["trials"]["finished"] == 4
    now = [trial.params for trial in trials_in(tmp_path)]
    assert now[:2] == first != now[2:]
    assert sum(tune(tmp_path, minutes=1e-9)["trials"].values()) == 4
    with pytest.raises(UsageError, match="holds another study"):
        tune(tmp_path, trials=5, gamma=0.5)
    with pytest.raises(UsageError, match="repeat `canter tune`"):
        canter.resume(tmp_path)


def test_a_study_whose_trials_all_fail_says_why(tmp_path):
    with pytest.raises(UsageError, match=r"No trial has finished\. RuntimeError: Unlucky"):
        tune(tmp_path, (13,))
    assert len(trials_in(tmp_path)) == 5


@pytest.mark.slow
def test_a_killed_study_with_two_jobs_goes_on(tmp_path):
    flags = f"--trials 12 --jobs 2 --frames 4000 --backend torch --eval-episodes 2 --json --out {tmp_path}".split()
    command, journal = (
        [sys.executable, "-m", "canter", "tune", "a2c", CORRIDOR, *flags],
        tmp_path / "journal.log",
    )
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (
            journal.exists() and journal.read_text().count('"seconds"') >= 2
        ):
            time.sleep(0.01)
        process.kill()
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (sum(result["trials"].values()), result["trials"]["failed"]) == (12, 0)
    trials = trials_in(tmp_path)
    for killed in (trial for trial in trials if trial.state.name == "FAIL"):
        assert sum(killed.params.items() <= trial.params.items() for trial in trials) >= 2
    assert not (tmp_path / ".trials").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rate = [0.1]", "Did you mean --lr"),
        ("lr = 0.1", "a list of choices, or a range"),
        ("lr = { low = 0.1, hihg = 1 }", "a list of choices, or a range"),
        ("lr = []", "a list of choices"),
        ("lr = { low = 0.1, high = 0.01 }", "the low one first"),
        ("gamma = [0.9, 2]", "--gamma must be"),
        ("gamma = { low = 0, high = 1, log = true }", "above 0"),
        ("hidden = { low = 8, high = 64 }", "give a list"),
        ("seed = [1, 2]", "cannot be searched"),
        ("frames = [1, 2]", "both fixed and in the space"),
        ("env_args = [{ pay = 1 }]", "would change the task"),
        ("", "Nothing is left to tune"),
    ],
)
def test_a_bad_space_is_refused_before_any_trial(tmp_path, text, message):
    (tmp_path / "space.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        canter.tune("a2c", Paid, space=tmp_path / "space.toml", frames=8, out=tmp_path / "study")
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize("algorithm", canter.algorithms._BUILT_IN)
def test_each_algorithm_has_a_space_of_its_own_settings(algorithm):
    table = tomllib.loads((resources.files("canter.runs.tuning") / "spaces.toml").read_text())[algorithm]
    space = search_space(RunConfig(algorithm, "", algorithm_class(algorithm).Settings()), {"lr": 1}, None)
    assert space.dimensions.keys() == table.keys() - {"lr"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, lr, seeds in ("slow", 1e-4, range(8)), ("quick", 0.03, [0]):
        settings = TINY | {"frames": 64, "eval_episodes": 1, "backend": "torch", "progress": False}
        canter.train(
            "a2c",
            "Pendulum-v1",
            **settings,
            wrappers="gymnasium.wrappers:TimeLimit(4)",
            lr=lr,
            seeds=seeds,
            out=folder / name,
        )
    return folder


def test_compare_gives_the_interquartile_mean_and_its_interval(runs, capsys):
    lines = {line["label"]: line for line in canter.compare(runs)}
    many, one = lines["a2c, lr=0.0001"], lines["a2c, lr=0.03"]
    returns = [canter.evaluate(run, episodes=1, seed=seed)["return"] for seed, run in enumerate(many["runs"])]
    assert many["returns"] == returns
    assert many["iqm"] == pytest.approx(scipy.stats.trim_mean(returns, 0.25))
    oracle = scipy.stats.bootstrap(
        [returns], lambda x, axis: scipy.stats.trim_mean(x, 0.25, axis), method="percentile", rng=0
    )
    assert (many["low"], many["high"]) == pytest.approx(oracle.confidence_interval, abs=0.3 * np.std(returns))
    assert (one["low"], one["measure"]) == (None, "final evaluation")

    assert main(["compare", str(runs / "slow"), str(runs / "quick")]) == 0
    assert f"{many['low']:,.2f} to {many['high']:,.2f}" in capsys.readouterr().out
    assert main(["compare", str(runs), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"groups": list(lines.values())}


def test_a_run_that_has_not_ended_puts_all_on_their_training_returns(runs, tmp_path):
    copy = shutil.copytree(runs, tmp_path / "runs")
    (copy / "slow" / "seed-3" / "final-figures.json").unlink()
    (one,) = (line for line in canter.compare(copy) if len(line["runs"]) == 1)
    assert one["measure"] == "last tenth of training"
    assert one["iqm"] == pytest.approx(rows_of(copy / "quick" / "seed-0")[-1]["return"])


def test_compare_tells_other_tasks_apart_and_no_word_of_success_is_none(train):
    limits = {"a2c": 8, "reinforce": 1}
    agents = [
        train(name, CORRIDOR, **TINY, env_args={"limit": limit}, wrappers=[Quiet])
        for name, limit in limits.items()
    ]
    lines = {line["label"]: line["success_rate"] for line in canter.compare(agents)}
    assert lines == {"a2c, limit=8": agents[0].summary["return"], "reinforce, limit=1": 0}
    assert (
        canter.runs.loading._pooled(
            [{"return": 0, "std": 0, "episodes": 1} | own for own in ({}, {"success_rate": 1})]
        )["success_rate"]
        == 0.5
    )


def test_eval_pools_a_folder_of_seeds(runs, capsys):
    assert main(["eval", str(runs / "slow"), "--episodes", "1", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    returns = [run["return"] for run in result["runs"]]
    assert returns[2] == canter.evaluate(runs / "slow" / "seed-2", episodes=1)["return"]
    assert (result["return"], result["std"], result["episodes"]) == pytest.approx(
        (np.mean(returns), np.std(returns), 8)
    )


@pytest.mark.slow
def test_a_plot_of_many_runs_names_the_best_and_greys_the_rest(runs, tmp_path):
    pytest.importorskip("matplotlib")
    for number in range(30):
        config = (
            shutil.copytree(runs / "slow" / f"seed-{number % 8}", tmp_path / "many" / str(number))
            / "config.toml"
        )
        config.write_text(config.read_text().replace("gamma = 0.99", f"gamma = 0.{number + 10}"))
    drawing = canter.plot(tmp_path / "many", tmp_path / "many.svg").read_text()
    assert (drawing.count("gamma="), drawing.count("16 more, which end lower")) == (14, 1)
