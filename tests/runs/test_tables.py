"""Tables as the ENV of `bc`, `iql` and `cql`."""

import shutil

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import canter
from canter import UsageError
from canter.cli import main
from canter.sources.tables.roles import Roles
from tests.algorithms.building import built
from tests.runs.applied import CORRIDOR, assert_same_run, until
from tests.toy_applied import Corridor

CLEAN = """episode,obs_0,obs_1,action,reward,terminated
1,0,3,1,0.5,0
1,1.5,3,0,0,0
1,2,3,1,1,1
2,10,3,1,0.25,0
2,11,3,0,0,0
2,12,3,1,0,0
"""
# Observation, action, reward, next observation and terminated. Nobody knows what followed the last row.
STEPS = [(0, 1, 0.5, 1.5, 0), (1.5, 0, 0, 2, 0), (2, 1, 1, 2, 1), (10, 1, 0.25, 11, 0), (11, 0, 0, 12, 0)]
PLAIN = {"normalize_observations": False, "normalize_rewards": False, "hidden": (4,), "batch_size": 200}
BRIEF = {"updates": 8, "hidden": [8], "batch_size": 8, "log_every": 2, "eval_episodes": 1}


def saved(tmp_path, text, name="log.csv", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return str(tmp_path / name)


def steps_in(file, algorithm="iql", column=0, **settings):
    with built(algorithm, file, **{"eval_env_args": {}, "wrappers": ()} | PLAIN | settings) as made:
        batch = made.experience.sample()
    keys = ["observation", "action", ("next", "reward"), ("next", "observation"), ("next", "terminated")]
    rows = np.stack([batch[key].reshape(200, -1)[:, column * ("observation" in key)] for key in keys], 1)
    return sorted(set(map(tuple, rows.tolist())))


def interleaved(text):
    header, *rows = text.splitlines()
    return "\n".join([header, *(rows[place] for place in (0, 3, 1, 4, 2, 5))])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", ").upper(),
        CLEAN.replace("\n2,10", "\n\n,,,,,\n  \n2,10") + ",,,,,\n",
        "Actions, as logged in March,,,,\n\n" + CLEAN,
        CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",True\n\n"),
        CLEAN.replace("\n1,", "\nMünchen,").replace("terminated", "done"),
        CLEAN.replace("\n", ',"a, b",0.1\n').replace('terminated,"a, b",0.1', "terminated,note,action_prob"),
        interleaved(CLEAN),
        CLEAN.replace(",", "\t").replace("\n", "\tjobs 1,2\n").replace("terminated", "Is Terminal"),
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_steps(tmp_path, text):
    assert steps_in(saved(tmp_path, text)) == STEPS


def test_parquet_and_npz_give_the_same_steps(tmp_path):
    frame = pd.read_csv(saved(tmp_path, CLEAN))
    frame[frame.columns[::-1]].to_parquet(tmp_path / "reversed.parquet")
    vectors = frame[["obs_0", "obs_1"]].to_numpy()
    frame.drop(columns=["obs_0", "obs_1"]).assign(observation=list(vectors)).to_parquet(
        tmp_path / "lists.parquet"
    )
    arrays = {
        "observations": vectors,
        "actions": frame.action,
        "rewards": frame.reward,
        "terminals": frame.terminated,
    }
    np.savez(tmp_path / "log.npz", **arrays, notes=np.array([{}]))
    for name in "reversed.parquet", "lists.parquet", "log.npz":
        assert steps_in(str(tmp_path / name)) == STEPS


def test_columns_may_be_named_and_next_observations_keep_every_row(tmp_path):
    text = "Stock,price,order,profit,next_price,next_stock,done,truncated\n"
    text += "1,7,0,1,7,2,0,0\n2,7,1,2,7,3,1,1\n5,7,1,4,7,6,0,0\n"
    columns = {"observation": "stock,price", "action": "order", "reward": "Profit"}
    assert steps_in(file := saved(tmp_path, text), columns=columns) == [
        (1, 0, 1, 2, 0),
        (2, 1, 2, 3, 0),
        (5, 1, 4, 6, 0),
    ]
    assert steps_in(file, columns=columns, n_step=3, gamma=0.5) == [
        (1, 0, 2, 3, 0),
        (2, 1, 2, 3, 0),
        (5, 1, 4, 6, 0),
    ]


@pytest.mark.parametrize(
    ("header", "observed", "following"),
    [
        ("obs_queue,obs_next_job", [0, 1], None),
        ("obs_a,obs_time_to_next,next_obs_time_to_next,next_obs_a", [0, 1], [3, 2]),
        ("observation_a,observation_b,next_obs_b,next_obs_a", [0, 1], [3, 2]),
        ("obs_next_1,obs_next_0,obs_1,obs_0", [3, 2], [1, 0]),
    ],
)
def test_next_observations_are_paired_by_name(header, observed, following):
    places = Roles({}).places([*header.split(","), "action"], "log.csv")
    assert (places["observation"], places.get("next_observation")) == (observed, following)


class Shop(Corridor):
    observation_space = spaces.Dict({"stock": spaces.Box(0, 99, (1,)), "price": spaces.Box(0, 9, (1,))})

    def reset(self, *, seed=None, options=None):
        return {"stock": np.ones(1, "f"), "price": np.ones(1, "f")}, {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


def test_columns_fill_a_dicts_entries_by_name_though_gymnasium_sorts_those(train, tmp_path):
    agent = train(
        "bc", saved(tmp_path, "obs_stock,obs_price,action\n50,2,0\n70,4,1\n"), eval_env=Shop, **BRIEF
    )
    assert agent.policy.mean.tolist() == [3, 60]
    with pytest.raises(
        UsageError, match=r"do not line up with the env's entries, which are price \(1\), stock"
    ):
        train("bc", saved(tmp_path, "obs_stock,obs_cost,action\n50,2,0\n"), eval_env=Shop)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (
            "obs;action;done;reward\n1.200;0;0;0\n950;1;1;0\n",
            {},
            r"1\.200 is read as a number with three decimals",
        ),
        ("obs,action,reward\n1,0,0\n2,1,0\n", {}, "all its rows are taken for one"),
        (CLEAN.replace("\n", ",1\n").replace("ed,1", "ed,action_mask"), {"eval_env": CORRIDOR}, "go unused"),
    ],
)
def test_what_may_be_meant_otherwise_is_said(train, tmp_path, text, settings, message):
    with pytest.warns(UserWarning, match=message):
        train("iql", saved(tmp_path, text), **BRIEF, **settings)


def test_a_stack_of_frames_stays_in_its_episode(tmp_path):
    oldest = steps_in(saved(tmp_path, CLEAN), frame_stack=3)
    assert {(step[0], step[3]) for step in oldest} == {(0, 0), (0, 1.5), (10, 10)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1.5", ""), "row 3, column 'obs_0' is empty"),
        ("Title\n" + CLEAN.replace("\n2,11", "\n\n2,eleven"), "row 8, column 'obs_0' holds 'eleven'"),
        (CLEAN.replace("0.25", "inf"), "row 5, column 'reward' holds 'inf'"),
        (CLEAN.replace("2,12,3,1,0,0", "2,12,3"), "row 7, column 'action' is empty"),
        (CLEAN.replace("\n2,12", "\n,12"), "row 7, column 'episode' is empty"),
        (CLEAN.replace("1,1,1\n", "1,1,2\n"), "row 4, column 'terminated' holds 2, not true or false"),
        (CLEAN.replace("1.5", "1,5"), "Expected 6 fields in line 3, saw 7"),
        (CLEAN.replace("0.5", "0,5"), "cannot be read as .csv"),
        (CLEAN.replace(",", ";").replace("0.", "0,"), "row 3, column 'obs_0' holds '1.5'"),
        (CLEAN.replace("obs_1", "OBS_0"), "has the observation twice"),
        (CLEAN.replace("obs", "state"), "no observation column: its columns are episode, state_0"),
        (CLEAN.replace("reward", "gain"), "no reward column"),
        (CLEAN.partition("\n")[0], "holds no steps"),
        ("", "is empty"),
    ],
)
def test_a_fault_is_named(train, tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        train("iql", saved(tmp_path, text), **BRIEF)
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


def test_a_file_that_is_something_else_is_named(train, tmp_path):
    np.savez(tmp_path / "objects.npz", obs=np.array([{}, {}]), action=[0, 1])
    files = {
        saved(tmp_path, CLEAN, encoding="utf-16"): "not UTF-8",
        saved(tmp_path, CLEAN, "log.npz"): "cannot be read as .npz",
        saved(tmp_path, CLEAN, "log.parquet"): "cannot be read as .parquet",
        str(tmp_path / "objects.npz"): "'obs' is no array of numbers",
        str(tmp_path / "lost.csv"): "There is no file",
    }
    for file, message in files.items():
        with pytest.raises(UsageError, match=message):
            train("bc", file)


def test_an_eval_env_gives_the_spaces_and_holds_the_table_to_them(train, tmp_path):
    agent = train("cql", saved(tmp_path, CLEAN), eval_env=CORRIDOR, eval_env_args={"length": 5}, **BRIEF)
    assert agent.policy.interface.observation_space == spaces.Box(-99, 99, (2,))
    (tmp_path / "log.csv").unlink()
    assert canter.evaluate(agent.run, episodes=1)["info/costs/end"] == 5
    with pytest.raises(UsageError, match=r"row 6, column 'action' holds 2, which is outside Discrete\(2\)"):
        train("bc", saved(tmp_path, CLEAN.replace("11,3,0", "11,3,2")), eval_env=CORRIDOR)
    with pytest.raises(UsageError, match=r"has 2 numbers \(obs_0, obs_1\), but Box.* has 4"):
        train("bc", saved(tmp_path, CLEAN), eval_env="CartPole-v1")


def test_bc_copies_a_rule_from_a_log_without_rewards(tmp_path, capsys):
    seen = np.random.default_rng(0).uniform(-1, 1, (500, 3))
    pd.DataFrame(
        {"a": seen[:, 0], "b": seen[:, 1], "c": seen[:, 2], "push": seen[:, 0] - seen[:, 2] / 2}
    ).to_csv(tmp_path / "log.csv")
    flags = f"--columns observation=a,b,c action=push --updates 1500 --hidden 32 --lr 0.01 --out {tmp_path}/run".split()
    assert main(["train", "bc", str(tmp_path / "log.csv"), *flags]) == 0
    assert "observation from a, b, c; action from push" in capsys.readouterr().err
    agent = canter.load(tmp_path / "run")
    np.testing.assert_allclose(agent.act(seen[:50])[:, 0], seen[:50, 0] - seen[:50, 2] / 2, atol=0.05)
    assert canter.evaluate(agent, env="Pendulum-v1", episodes=1)["return"] < 0
    with pytest.raises(UsageError, match="The agent acts in"):
        canter.evaluate(
            agent, env=lambda: gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), -1, 1)
        )


def test_a_run_on_a_table_resumes_exactly_unless_the_table_has_changed(train, tmp_path):
    file = saved(tmp_path, CLEAN)
    part = train("auto", tmp_path / "log.csv", **BRIEF, callback=until(4))
    other = shutil.copytree(part.run, tmp_path / "other")
    assert_same_run(canter.resume(part, updates=8, progress=False).run, train("iql", file, **BRIEF).run)
    saved(tmp_path, CLEAN.replace("2,12", "2,13"))
    with pytest.raises(UsageError, match="The dataset has changed"):
        canter.resume(other)
