"""Commands on what is not an env of one agent."""

import json

import pytest

from canter.cli import main


@pytest.mark.parametrize(
    ("env", "algorithm"),
    [
        ("connect_four", "alphazero"),
        ("openspiel:nim", "alphazero"),
        ("tests.search.toy_games:Nim", "alphazero"),
        ("pettingzoo:simple_spread", "mappo"),
    ],
)
def test_check_and_train_point_to_the_algorithm_that_fits(env, algorithm, capsys, tmp_path):
    assert main(["check", env]) == 0
    assert f"Next: canter train {algorithm} {env}" in capsys.readouterr().out
    assert main(["train", "ppo", env, "--out", str(tmp_path / "run")]) == 2
    assert f"`canter train {algorithm}`" in capsys.readouterr().err


def test_eval_takes_env_args_over_those_of_the_run(train, capsys):
    run = train("ppo", "CartPole-v1", frames=1, eval_episodes=1, env_args={"sutton_barto_reward": True}).run
    assert main(["eval", str(run), "--json", "--env-args", "max_episode_steps=2"]) == 0
    assert json.loads(capsys.readouterr().out)["return"] == 0
