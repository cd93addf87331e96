import json
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

import canter
from canter.algorithms.iql import IQLSettings
from canter.cli import main
from canter.core.errors import UsageError
from canter.sources.envs import evaluation
from canter.sources.envs.opening import open_source
from tests.toy_datasets import minari, random_steps, write  # noqa: F401
from tests.toy_tasks import Match

# ruff: noqa: F811
BRIEF = {"threads": 1, "frames": 8, "num_envs": 1, "rollout_steps": 8, "eval_episodes": 1, "backend": "torch"}
LINE = {"observation_space": spaces.Box(-np.inf, np.inf, (1,)), "action_space": spaces.Box(10, 20, (1,))}


class Counter(gymnasium.Env):
    """Episodes of random length, with rewards that float32 cannot hold and images that JPEG would blur."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (32, 32, 3), np.uint8), left=spaces.Box(0, 9, (1,), np.float64)
    )
    action_space = spaces.Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(1, 9))
        return self.shown(self.left), {}

    def step(self, action):
        self.left -= 1
        return self.shown(self.left), action + 0.1, self.left == 0, False, {}

    @staticmethod
    def shown(left):
        return {
            "image": np.random.default_rng(left).integers(256, size=(32, 32, 3), dtype=np.uint8),
            "left": np.array([left / 3]),
        }


def line(start, steps, terminated=False, **changes):
    """An episode whose observations count up from `start`, and whose rewards are the next observations."""
    seen = np.arange(start, start + steps + 1, dtype=np.float32)[:, None]
    return {
        "observations": seen,
        "actions": np.full((steps, 1), 17.5, np.float32),
        "rewards": seen[1:, 0].astype(float),
        "terminations": (np.arange(steps) == steps - 1) & terminated,
        "truncations": np.zeros(steps, bool),
    } | changes


def everything(name, **settings):
    plain = {"normalize_observations": False, "normalize_rewards": False}
    dataset = open_source(name, {}).make_experience(IQLSettings(**plain | settings | {"batch_size": 2000}))
    sample = dataset.sample()
    firsts = np.unique(sample.pop("index"), return_index=True)[1]
    return {key: array[firsts].ravel().tolist() for key, array in sample.items()}


def test_recording_is_lossless_and_holds_just_the_evaluated_episodes(train, minari):
    agent = train("a2c", Counter, **BRIEF)
    result = canter.evaluate(agent, episodes=30, record="toy/counter-v0")
    assert result == canter.evaluate(agent, episodes=30)
    dataset = minari.load_dataset("toy/counter-v0")
    assert (dataset.observation_space, dataset.action_space) == (
        Counter.observation_space,
        Counter.action_space,
    )
    assert list(minari.list_local_datasets()) == ["toy/counter-v0"]
    assert len(dataset) == 30
    assert np.mean([episode.rewards.sum() for episode in dataset]) == pytest.approx(result["return"])
    for episode in dataset:
        shown = [Counter.shown(left) for left in range(len(episode), -1, -1)]
        for key, column in episode.observations.items():
            np.testing.assert_array_equal(column, np.stack([each[key] for each in shown]), strict=True)
        assert episode.actions.tolist() == agent.act(shown[:-1]).tolist()
        assert episode.rewards.tolist() == (episode.actions + 0.1).tolist()
        assert episode.terminations.tolist() == [False] * (len(episode) - 1) + [True]
        assert not episode.truncations.any()


@pytest.mark.parametrize(("observe", "act"), [("tuple", "multi"), ("dict", "dict"), ("discrete", "box")])
def test_recorded_spaces_are_the_envs_own_and_train_again(train, minari, observe, act):
    agent = train("a2c", "tests.toy_tasks:Match", env_args={"observe": observe, "act": act}, **BRIEF)
    canter.evaluate(agent, episodes=3, record="match-v0")
    env = Match(observe, act)
    for episode in minari.load_dataset("match-v0"):
        assert episode.observations in batch_space(env.observation_space, 2)
        assert next(iterate(batch_space(env.action_space, 1), episode.actions)) in env.action_space
    assert train("iql", "minari:match-v0", updates=1, eval_episodes=1).summary["return"] is not None


def test_a_mask_beside_the_observation_goes_through_infos(train, minari):
    canter.evaluate(train("a2c", "tests.toy_tasks:Forbidden", **BRIEF), episodes=9, record="masked-v0")
    for episode in minari.load_dataset("masked-v0"):
        assert episode.infos["action_mask"].shape == (2, 4)
        assert episode.infos["action_mask"][0, episode.actions[0]]
    assert train("cql", "minari:masked-v0", updates=1).policy.interface.mask_key == "action_mask"


def test_a_canter_env_is_recorded(train, minari):
    canter.evaluate(train("a2c", "tests.toy_tasks:ArrayMatch", **BRIEF), episodes=30, record="array-v0")
    for episode in minari.load_dataset("array-v0"):
        assert episode.rewards[0] == (episode.actions[0] == episode.observations[0, 0])


def test_minari_recovers_the_env_with_its_arguments(train, minari):
    agent = train("a2c", "Pendulum-v1", env_args={"g": 3.0, "max_episode_steps": 7}, **BRIEF)
    assert main(["eval", str(agent.run), "--episodes", "2", "--record", "moon-v0"]) == 0
    dataset = minari.load_dataset("moon-v0")
    assert dataset.recover_environment().unwrapped.g == 3.0
    assert dataset[0].truncations.tolist() == [False] * 6 + [True]
    source = open_source("minari:moon-v0", {})
    assert source.preset_name == "Pendulum-v1"
    assert source.real_env().make_raw().spec.max_episode_steps == 7


def test_an_episode_that_is_cut_off_is_truncated(train, minari, monkeypatch):
    monkeypatch.setattr(evaluation, "LONGEST_EPISODE", 5)
    with pytest.warns(UserWarning, match="cut off"):
        canter.evaluate(
            train("a2c", lambda: gymnasium.make("Pendulum-v1").unwrapped, **BRIEF),
            episodes=2,
            record="cut-v0",
        )
    assert [episode.truncations.tolist() for episode in minari.load_dataset("cut-v0")] == [
        [0, 0, 0, 0, 1]
    ] * 2


@pytest.mark.parametrize("bad", ["toy/data-v0", "no-version", "../up-v0", "a/b-v0", "two words-v0", ""])
def test_a_taken_or_malformed_id_is_refused_before_the_run_is_read(bad):
    write([line(0, 2)], **LINE)
    with pytest.raises(UsageError, match=r"already exists|is no Minari id"):
        canter.evaluate("no such run", record=bad)


def test_a_failed_evaluation_leaves_no_dataset(train, tmp_path):
    agent = train("a2c", "tests.toy_tasks:Faulty", env_args={"fault": "nan"}, **BRIEF)
    with pytest.raises(UsageError, match="not finite"):
        canter.evaluate(agent, episodes=400, record="toy/failed-v0")
    assert not list((tmp_path / "datasets").iterdir())


def test_a_missing_extra_is_named_first(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(UsageError, match="'offline' extra"):
        canter.evaluate("no such run", record="a-v0")


def test_steps_are_paired_within_episodes_and_no_flag_means_truncation():
    steps = everything(write([line(0, 2), line(10, 3, terminated=True)], **LINE))
    assert steps["observation"] == [0, 1, 10, 11, 12]
    assert steps["next", "observation"] == steps["next", "reward"] == [1, 2, 11, 12, 13]
    assert steps["next", "terminated"] == [False, False, False, False, True]
    assert steps["action"] == [0.5] * 5


def test_n_step_returns_stop_at_the_end_of_an_episode():
    steps = everything(write([line(0, 2), line(10, 3, terminated=True)], **LINE), n_step=2, gamma=0.5)
    assert steps["next", "reward"] == [2, 2, 17, 18.5, 13]
    assert steps["next", "observation"] == [2, 2, 12, 13, 13]
    assert steps["steps_to_next_obs"] == [2, 1, 2, 2, 1]
    assert steps["next", "terminated"] == [False, False, False, True, True]


def test_the_datasets_statistics_normalise():
    steps = everything(write([line(100, 4)], **LINE), normalize_observations=True, normalize_rewards=True)
    assert steps["observation"] == pytest.approx(np.array([-2, -1, 0, 1]) / np.sqrt(2))
    assert np.mean(np.square(steps["next", "reward"])) == pytest.approx(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.array([0, np.nan])}, "'rewards' holds a value that is not finite"),
        ({"observations": np.zeros((2, 1))}, "'observation' has 2 rows, but 2 rewards call for 3"),
        ({"actions": np.array([0, 3])}, "an action is outside Discrete"),
        ({"infos": {"action_mask": np.int8([[0, 1]] * 3)}}, "mask forbids"),
    ],
)
def test_a_faulty_episode_is_named(train, tmp_path, change, message):
    good = line(0, 2, actions=np.array([0, 0]), infos={"action_mask": np.ones((3, 2), np.int8)})
    name = write([good, good | change], **LINE | {"action_space": spaces.Discrete(2)})
    with pytest.raises(UsageError, match=f"Episode 1 .*{message}"):
        train("iql", name)
    assert not (tmp_path / "run-0").exists()


def test_without_an_env_training_works_and_says_that_there_is_no_return(tmp_path, capsys):
    name, run = random_steps(Match(), 9), str(tmp_path / "run")
    assert main(["train", "iql", name, "--updates", "2", "--out", run, "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["return"] is None
    assert "names no env" in err
    assert "no return after 2 updates" in err
    assert main(["eval", run]) == 2
    assert "--env" in capsys.readouterr().err
    assert main(["eval", run, "--env", "tests.toy_tasks:Match", "--episodes", "2"]) == 0
    assert main(["train", "iql", name, "--eval-every", "1", "--out", run + "2"]) == 2


@pytest.mark.parametrize(
    ("algorithm", "env", "message"),
    [
        ("ppo", "minari:toy/data-v0", "These can: bc, iql, cql"),
        ("cql", "CartPole-v1", "minari:ID.*ppo"),
        ("iql", "minari:toy/dato-v0", "Did you mean toy/data-v0.*minari download"),
        ("iql", "minari:toy/data", "no Minari id.*Did you mean toy/data-v0"),
    ],
)
def test_mistakes_name_what_fits(train, algorithm, env, message):
    write([line(0, 2)], **LINE)
    with pytest.raises(UsageError, match=message):
        train(algorithm, env)
