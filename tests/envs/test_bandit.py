import json

import numpy as np
import pytest
import sklearn.datasets
from sklearn.utils import Bunch

import canter
from canter.cli import main
from canter.core.errors import UsageError
from canter.envs import DatasetBanditEnv, check_env_specs

ROWS = np.arange(50.0)[:, None]
LABELS = np.array(["odd" if row % 2 else "even" for row in range(50)])


def test_the_right_class_earns_one_and_ends_the_episode():
    env = DatasetBanditEnv(ROWS, LABELS, num_envs=8)
    check_env_specs(env, seed=0, steps=5)
    data = env.rollout(100, break_when_any_done=False)
    rows = data["observation"][..., 0].long().numpy()
    assert np.array_equal(data["next", "reward"][..., 0], env.classes[data["action"]] == LABELS[rows])
    assert data["next", "terminated"].all()
    assert set(rows.flat) == set(env.features.flat)


def test_the_splits_part_the_rows_whatever_the_seed():
    train, test, other = (
        set(DatasetBanditEnv((ROWS, LABELS), **options).features.flat)
        for options in ({}, {"split": "test"}, {"split": "test", "split_seed": 1})
    )
    assert (len(train), len(test), len(train | test)) == (40, 10, 50)
    assert other != test


def test_a_saved_state_goes_on_and_holds_no_data():
    env, copy = (DatasetBanditEnv(ROWS, LABELS, num_envs=3) for _ in range(2))
    env.reset()
    assert "features" not in str(env.state_dict())
    assert copy.load_state_dict(env.state_dict())
    assert (env.reset() == copy.reset()).all()


def test_a_name_is_its_bunch():
    iris = sklearn.datasets.load_iris()
    for dataset in ("iris", iris):
        env = DatasetBanditEnv(dataset, split="all")
        assert np.allclose(env.features, iris.data)
        assert np.array_equal(env.labels, iris.target)


def test_openml_goes_through_scikit_learn(monkeypatch):
    calls = []

    def fetch(**arguments):
        calls.append(arguments)
        if arguments.get("name") == "unreachable":
            raise OSError("no route")
        return Bunch(
            data=np.array([[0.5, 2], [1.5, 0], [2.5, np.nan]]),
            target=np.array(["b", "a", "b"], object),
            feature_names=["size", "colour"],
            categories={"colour": ["red", "green", "blue"]},
        )

    monkeypatch.setattr(sklearn.datasets, "fetch_openml", fetch)
    for name in ("openml:made-up", "openml:made-up", "openml:7"):
        env = DatasetBanditEnv(name, split="all")
    assert [call.get("name", call.get("data_id")) for call in calls] == ["made-up", 7]
    assert env.features.tolist() == [[0.5, 0, 0, 1], [1.5, 1, 0, 0], [2.5, 0, 0, 0]]
    assert env.labels.tolist() == [1, 0, 1]
    with pytest.raises(UsageError, match="no route"):
        DatasetBanditEnv("openml:unreachable")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["digts"], {}, "Did you mean digits"),
        ([ROWS], {}, "labels too"),
        ([ROWS, LABELS[1:]], {}, r"\[50, 1\] and \[49\]"),
        ([[[0.0], [np.nan]], [0, 1]], {}, r"\[1, 0\] is missing"),
        ([[["a"], ["b"]], [0, 1]], {}, "must be numbers"),
        ([ROWS, ROWS[:, 0] / 2], {}, "Row 1 .* no class"),
        ([ROWS[:2], ["a", np.nan]], {}, "Row 1 .* no class"),
        ([ROWS, LABELS], {"split_seed": None}, "split_seed must be a whole number"),
        ([ROWS, LABELS], {"split": "valid"}, "train, test or all"),
        ([ROWS, LABELS], {"split": "test", "test_fraction": 0}, "empty"),
    ],
)
def test_mistakes_are_named(arguments, options, message):
    with pytest.raises(UsageError, match=message):
        DatasetBanditEnv(*arguments, **options)


def test_ppo_passes_90_percent_on_held_out_digits(tmp_path, capsys):
    command = "train ppo canter.envs:DatasetBanditEnv --env-args dataset=digits --frames 60000 --json --out"
    assert main([*command.split(), str(tmp_path / "run")]) == 0
    agent = canter.load(json.loads(capsys.readouterr().out)["run"])
    held_out = DatasetBanditEnv("digits", split="test")
    assert np.mean(agent.act(held_out.features) == held_out.labels) > 0.9


def test_held_out_rows_reach_only_the_evaluation_that_asks_for_them(train):
    rows, labels = np.zeros((10, 1)), np.zeros(10, int)
    held_out = DatasetBanditEnv(ROWS[:10], labels, split="test", split_seed=3).features[:, 0].astype(int)
    rows[held_out], labels[held_out] = 1000, 1
    arguments = {"dataset": rows.tolist(), "labels": labels.tolist(), "split_seed": 3}
    agent = train("ppo", "canter.envs:DatasetBanditEnv", env_args=arguments, frames=2048)
    assert agent.policy.mean.item() == 0
    assert canter.evaluate(agent.run)["return"] == 1
    assert canter.evaluate(agent.run, env_args={"split": "test"})["return"] == 0
