"""TorchRL's paths import, what is missing says so, and the command reaches every process."""

import importlib
import subprocess
import sys

import pytest

import canter
import canter.torchrl
from canter.torchrl.table import HOMES, INSTEAD, SUBMODULES
from tests.compat.oracle import theirs

PATHS = [f"{parent}.{name}".lstrip(".") for parent, names in SUBMODULES.items() for name in names.split()]


def test_every_path_offers_all_its_names():
    for path in PATHS:
        module = importlib.import_module(f"canter.torchrl.{path}")
        assert module.__all__
        assert all(hasattr(module, name) for name in module.__all__)


def test_deep_and_shallow_paths_give_one_class_which_is_canters():
    from canter.torchrl.envs import GymEnv
    from canter.torchrl.envs.libs.gym import GymEnv as Deep

    assert GymEnv is Deep is canter.torchrl.envs.libs.gym.GymEnv
    assert issubclass(GymEnv, canter.envs.GymEnv)
    assert issubclass(GymEnv, canter.torchrl.envs.EnvBase)
    assert canter.torchrl.envs.Compose is canter.envs.Compose


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_no_path_is_made_up():
    theirs()
    assert [path for path in PATHS if importlib.util.find_spec(f"torchrl.{path}") is None] == []


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("from canter.torchrl.objectives import TD3BCLoss", "torchrl.objectives.TD3BCLoss.* is TD3Loss"),
        ("from canter.torchrl.collectors import SyncDataCollector", "nearest that it has is Collector"),
        ("from canter.torchrl.envs import MLP", "is torchrl.modules.MLP"),
        ("import canter.torchrl.envs.libs.vmas", "torchrl.envs.libs.vmas.*PettingZooWrapper"),
        ("from canter.torchrl import services", "does not have torchrl.services"),
    ],
)
def test_a_missing_name_names_the_nearest(statement, message):
    with pytest.raises(ImportError, match=message):
        exec(statement)


def test_a_missing_attribute_can_be_asked_about():
    assert not hasattr(canter.torchrl.envs, "VecNormV2")
    with pytest.raises(AttributeError, match="nearest that it has is VecNorm"):
        canter.torchrl.envs.VecNormV2  # noqa: B018


def test_advice_is_only_for_names_that_we_lack():
    offered = {name for path in HOMES if path for name in getattr(canter.torchrl, path).__all__}
    assert not offered & INSTEAD.keys()


def test_what_can_only_be_imported_raises_on_use():
    checkpoint = canter.torchrl.checkpoint.Checkpoint(policy=None)
    with pytest.raises(canter.UsageError, match=r"Checkpoint\.save"):
        checkpoint.save("somewhere")
    with pytest.raises(canter.UsageError, match="Minari"):
        canter.torchrl.data.datasets.d4rl.D4RLExperienceReplay("any")


def run(folder, source, *arguments):
    (folder / "script.py").write_text(source)
    command = [sys.executable, "-m", "canter.torchrl", "script.py", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def test_the_command_passes_on_arguments_and_status_and_reaches_children(tmp_path):
    source = """
import subprocess, sys, torchrl
print(__name__, sys.argv, torchrl.__version__, flush=True)
subprocess.run([sys.executable, "-c", "import torchrl.envs.libs; print(torchrl.__version__)"])
sys.exit(3)
"""
    result = run(tmp_path, source, "a=1", "--help")
    assert result.stdout.splitlines() == [
        "__main__ ['script.py', 'a=1', '--help'] 0.15.0+canter",
        "0.15.0+canter",
    ]
    assert result.returncode == 3


def test_the_command_refuses_where_another_torchrl_would_win(tmp_path):
    (tmp_path / "torchrl").mkdir()
    (tmp_path / "torchrl" / "__init__.py").touch()
    result = run(tmp_path, "import torchrl")
    assert result.returncode == 2
    assert "another torchrl" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("guard", ['__name__ == "__main__"', "True"])
def test_workers_share_statistics_and_start_again_with_or_without_a_guard(tmp_path, guard):
    method = "fork" if guard == "True" else None
    source = f"""
from torchrl.envs import EnvCreator, GymEnv, ParallelEnv, TransformedEnv, VecNorm

def make():
    import torchrl
    assert "canter" in torchrl.__version__
    return TransformedEnv(GymEnv("Pendulum-v1"), VecNorm(["observation"], decay=1.0))

if {guard}:
    creator = EnvCreator(make)
    env = ParallelEnv(2, creator, mp_start_method={method!r}, use_buffers=False)
    env.rollout(5)
    env.close()
    assert env.is_closed
    env.reset()
    print(env.is_closed, int(creator().transform.get_extra_state()[0][1]["count"]))
"""
    result = run(tmp_path, source)
    assert result.stdout.split() == ["False", str(2 * 6 + 2)], result.stderr


@pytest.mark.parametrize(
    "form", ["-O -m canter.torchrl", "-O -mcanter.torchrl", "-Om canter.torchrl", "-Omcanter.torchrl"]
)
def test_pythons_own_options_are_kept(form):
    command = [sys.executable, *form.split(), "-c", "print(__debug__)"]
    assert subprocess.check_output(command, text=True, timeout=120).strip() == "False"
