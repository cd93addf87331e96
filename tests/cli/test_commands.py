import json
import subprocess
import sys

import pytest

from canter.cli import main

TINY = "--frames 256 --num-envs 4 --rollout-steps 16 --eval-episodes 2 --backend torch"


@pytest.fixture
def canter(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder, and gives its status, its output and its errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_train_then_eval_then_resume(canter, tmp_path):
    status, out, errors = canter(
        f"train ppo CartPole-v1 {TINY} --hidden 8 8 --no-normalize-rewards --lr=1e-3 --json"
    )
    summary = json.loads(out)
    assert status == 0
    assert set(summary) == {"run", "backend", "frames", "updates", "train_seconds", "return"}
    assert (summary["frames"], summary["backend"]) == (256, "torch")
    assert "twin" in errors
    assert "normalize_rewards = false" in (tmp_path / summary["run"] / "config.toml").read_text()
    assert set(json.loads(canter(f"eval {summary['run']} --episodes 3 --json")[1])) == {
        "return",
        "std",
        "episodes",
    }
    status, out, _ = canter(f"resume {summary['run']} --frames 5.12e2")
    assert "512 frames" in out
    assert out.splitlines()[-1] == f"Next: canter eval {summary['run']}"


def test_seeds_give_one_object(canter):
    summary = json.loads(canter(f"train a2c CartPole-v1 {TINY} --seeds 0,1 --out both --json")[1])
    assert (summary["run"], summary["frames"], len(summary["runs"])) == ("both", 512, 2)


def test_the_users_module_in_the_working_directory(canter, tmp_path):
    source = (
        "from gymnasium import make\nmake_env = lambda limit: make('CartPole-v1', max_episode_steps=limit)"
    )
    (tmp_path / "my_own_module.py").write_text(source)
    assert (
        json.loads(canter(f"train ppo my_own_module:make_env {TINY} --env-args limit=3 --json")[1])["return"]
        == 3
    )
    assert "keeps to its spaces" in canter("check my_own_module:make_env --env-args limit=3")[1]


def test_list_shows_algorithms_and_settings(canter):
    assert "reinforce" in canter("list")[1]
    assert "--clip-epsilon 0.2" in canter("list ppo")[1]
    assert canter("train ppo --help") == canter("list ppo")


MISTAKES = {
    "trian ppo CartPole-v1": "Did you mean train",
    "train pop CartPole-v1": "Did you mean ppo",
    "train CartPole-v1 ppo": "no algorithm 'CartPole-v1'",
    "train ppo": "required: ENV",
    "train --seed 1 ppo CartPole-v1": "algorithm and the env first",
    "train ppo Cartpole-v1": "Did you mean CartPole-v1",
    "train ppo LunarLander-v2": "LunarLander-v3",
    "train ppo CartPole-v1 extra": "belongs to no flag",
    "train ppo CartPole-v1 --frame 5": "Did you mean --frames",
    "train ppo CartPole-v1 --lr -1": "--lr must be above 0",
    "train ppo CartPole-v1 --lr nan": "--lr must be a number",
    "train ppo CartPole-v1 --lr": "--lr must be a number: got nothing",
    "train ppo CartPole-v1 --gamma 1.5": "--gamma must be at least 0 and at most 1",
    "train ppo CartPole-v1 --hidden 64 0": "--hidden must be at least 1",
    "train ppo CartPole-v1 --frames 100k": "--frames must be a whole number",
    "train ppo CartPole-v1 --minibatch-size 9999": "--minibatch-size 9999 is more",
    "train ppo CartPole-v1 --hidden 1e6 1e6": "Lower --hidden",
    "train ppo CartPole-v1 --rollout-steps 1e12": "--rollout-steps",
    "train ppo CartPole-v1 --backend jax": "one of auto, fused",
    "train ppo CartPole-v1 --device gpu": "--device must be",
    "train ppo CartPole-v1 --device cuda:99": "not available",
    "train ppo CartPole-v1 --seed 1 --seeds 2 3": "in place of --seed",
    "train ppo CartPole-v1 --env-args gravity": "KEY=VALUE",
    "train ppo CartPole-v1 --env-args gravity=1": "gravity",
    "train ppo CartPole-v1 --config missing.toml": "missing.toml cannot be read",
    "train ppo CartPole-v1 --init-from missing": "does not exist",
    "train ppo CartPole-v1 --network torch.nn:Identity2": "Did you mean Identity",
    "train ppo CartPole-v1 --network builtins:dict": "--network",
    "train ppo no_such_module:make": "no module 'no_such_module'",
    "train ppo my_env.py:make": "without .py",
    "train ppo builtins:dict": "must return a Gymnasium env",
    "train ppo dm_control:cheetah": "DOMAIN/TASK",
    "train ppo CartPole-v1 --recurrent --memory-size 1e6": "Lower --memory-size",
    "train dqn CartPole-v1 --frames 1e12 --buffer-size 1e12": "Lower --buffer-size",
    "train ppo CartPole-v1 --frames 100.000": "without a point",
    "train ppo CartPole-v1 --network torch.nn:LSTM": "called with no argument, raised TypeError",
    "eval missing": "does not exist",
    "eval .": "has no config.toml",
    "resume missing": "does not exist",
    "check tests.toy_tasks:Faulty --env-args fault=nan": "'observation'",
    "list pop": "Did you mean ppo",
}


@pytest.mark.parametrize(("line", "message"), MISTAKES.items())
def test_a_mistake_exits_with_2_and_leaves_nothing(canter, tmp_path, line, message):
    status, out, errors = canter(line)
    assert (status, out) == (2, "")
    assert message in errors
    assert len(errors.splitlines()) <= 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan", "frame 50: the env gave 'observation' the value nan at index [1]"),
        ("reward", "frame 50: the env gave 'reward' the value inf"),
        ("shape", "frame 50: The env gave 'observation' the shape [4]"),
        ("scalar", "frame 50: The env gave 'observation' the shape []"),
    ],
)
def test_a_faulty_env_is_named_with_its_key_and_frame(canter, fault, message):
    status, _, errors = canter(f"train ppo tests.toy_tasks:Faulty --num-envs 1 --env-args fault={fault}")
    assert status == 2
    assert message in errors


CRASHING = """
from tests.toy_tasks import Match

class Env(Match):
    def step(self, action):
        return {}["speed"]
"""


@pytest.mark.parametrize("command", ["train ppo", "train dqn", "check"])
def test_an_error_in_the_users_env_is_named_with_its_line(canter, tmp_path, command):
    (tmp_path / "crashing.py").write_text(CRASHING)
    status, _, errors = canter(f"{command} crashing:Env")
    assert status == 2
    assert "KeyError: 'speed' (crashing.py, line 6)" in errors


def test_a_fault_of_canters_keeps_its_traceback(canter, monkeypatch):
    monkeypatch.setattr("canter.algorithms.ppo.PPO.make_loss", None)
    with pytest.raises(TypeError, match="not callable"):
        canter(f"train ppo CartPole-v1 {TINY}")


@pytest.mark.parametrize(
    "flags", ["gym:CartPole-v1 --num-envs 2e5", "CartPole-v1 --num-envs 64 --workers 64"]
)
def test_more_envs_than_fit_in_memory_are_refused_before_any_is_made(canter, monkeypatch, flags):
    monkeypatch.setattr("canter.sources.machine.memory_limit", lambda: 10**9)
    monkeypatch.setattr("canter.sources.envs.source.EnvSource.make_experience", None)
    status, _, errors = canter(f"train a2c {flags} --rollout-steps 1")
    assert status == 2
    assert "Lower --num-envs or --workers" in errors


@pytest.mark.parametrize(
    ("name", "message"), [("config.toml", "not the whole config"), ("policy.safetensors", "is damaged")]
)
def test_a_truncated_file_of_a_run_is_named(canter, tmp_path, name, message):
    canter(f"train ppo CartPole-v1 {TINY} --out run")
    file = tmp_path / "run" / name
    data = file.read_bytes()
    file.write_bytes(data[: data.index(b"activation")] if name == "config.toml" else data[:-9])
    status, _, errors = canter("eval run")
    assert status == 2
    assert message in errors


def test_help_loads_neither_torch_nor_numba():
    program = "import sys, canter.cli\ntry: canter.cli.main(['--help'])\n"
    program += "finally: print({'torch', 'numba'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "train" in output
    assert output.endswith("set()\n")
