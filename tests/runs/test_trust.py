"""Someone else's run does not act on this machine unannounced. Each would leave the file `ran` if it did."""

import shutil
import sys

import pytest

import canter
from canter.cli import main
from tests.runs.test_meaning import TINY, edit

MARKS = "import pathlib\npathlib.Path({!r}).touch()\nfrom torch.nn import Identity as make\n"
OWN = """
import functools
import os
from os import makedirs

import gymnasium

def build():
    return gymnasium.make("CartPole-v1")

bound = functools.partial(gymnasium.make, "CartPole-v1")
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    settings = TINY | {"frames": 1, "backend": "torch", "progress": False, "network": "torch.nn:Identity"}
    return canter.train("a2c", "CartPole-v1", **settings, out=out).run


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """A downloaded run with a module inside, below a working directory that has one of the user's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    run = shutil.copytree(trained, tmp_path / "download")
    (run / "stowaway.py").write_text(MARKS.format(str(tmp_path / "ran")))
    (tmp_path / "my_envs.py").write_text(OWN)
    yield run
    for name in ("stowaway", "download", "download.stowaway", "my_envs"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("env", "arguments"),
    [
        ("os:makedirs", ["name=ran"]),
        ("numpy:savetxt", ["fname=ran", "X=[1]"]),
        pytest.param("numpy:memmap", ["filename=ran", "mode=w+", "shape=1"], marks=pytest.mark.slow),
        ("my_envs:makedirs", ["name=ran"]),
        ("my_envs:os.makedirs", ["name=ran"]),
        ("canter:train", ["algorithm=ppo", "env=CartPole-v1", "out=ran", "frames=1"]),
        ("download.stowaway:make", []),
        ("download.stowaway:CartPole-v1", []),
        ("gym:download.stowaway:Walk", []),
        ("gymnasium:make", ["id=download.stowaway:CartPole-v1"]),
        ("this:CartPole-v1", []),
    ],
)
def test_an_env_that_is_none_is_refused_before_it_runs(run, capsys, env, arguments):
    sys.path.insert(0, str(run.parent))
    edit(run, env=env, env_args=arguments)
    for command in ("eval", "resume"):
        assert main([command, "download"]) == 2
        assert "CANTER_TRUST" in capsys.readouterr().err
    assert not (run.parent / "ran").exists()
    assert canter.load(run).act([0, 0, 0, 0]) in (0, 1)


@pytest.mark.parametrize("role", ["network", "algorithm"])
@pytest.mark.parametrize(("folder", "module"), [(".", "download.stowaway"), ("download", "stowaway")])
def test_a_file_inside_the_run_is_imported_only_if_the_caller_names_it(
    run, monkeypatch, role, folder, module
):
    monkeypatch.chdir(folder)
    edit(run, **{role: f"{module}:make"})
    for verb in (
        canter.load,
        canter.resume,
        lambda run: canter.train("a2c", "CartPole-v1", config=run / "config.toml"),
    ):
        with pytest.raises(canter.UsageError, match=r"came with it|not for a2c"):
            verb(run)
    assert not (run.parent / "ran").exists()
    assert str(run) not in sys.path
    if role == "network":
        canter.load(run, network=f"{module}:make")
        assert (run.parent / "ran").exists()


def test_the_variable_allows_a_module(run, monkeypatch):
    edit(run, network="download.stowaway:make")
    monkeypatch.setenv("CANTER_TRUST", "other,download.stowaway")
    assert main(["eval", "download", "--episodes", "1"]) == 0
    assert (run.parent / "ran").exists()


@pytest.mark.parametrize(
    ("env", "arguments"),
    [
        ("my_envs:build", []),
        ("my_envs:bound", []),
        ("gymnasium:make", ["id=CartPole-v1"]),
        ("gymnasium.envs.classic_control:CartPoleEnv", []),
    ],
)
def test_the_users_own_code_and_a_librarys_envs_work_and_are_announced(run, capsys, env, arguments):
    edit(run, env=env, env_args=arguments)
    assert main(["eval", "download", "--episodes", "1"]) == 0
    assert capsys.readouterr().err.count(f"Importing {env.partition(':')[0]} for the env {env}") == 1


@pytest.mark.parametrize(
    "changes",
    [{"network": "os:abort"}, {"env": 5}, {"hidden": [10**6, 10**6]}, {"algorithm": "venv.__main__:x"}],
)
def test_other_configs_that_cannot_be_meant_well_are_refused(run, changes):
    edit(run, **changes)
    with pytest.raises(canter.UsageError):
        canter.load(run)


@pytest.mark.skipif(sys.platform == "win32", reason="makes a link")
def test_a_run_does_not_write_through_a_link(run):
    (notes := run.parent / "notes.txt").write_text("a\nb\nc\n")
    (run / "metrics.jsonl").unlink()
    (run / "metrics.jsonl").symlink_to(notes)
    with pytest.raises(canter.UsageError, match="is a link"):
        canter.resume(run)
    assert notes.read_text() == "a\nb\nc\n"


@pytest.mark.slow
def test_a_petting_zoo_maker_works_and_another_function_of_a_library_does_not(train):
    run = train("mappo", "mpe2.simple_v3:parallel_env", **TINY).run
    assert canter.evaluate(run, episodes=1)["episodes"] == 1
    edit(run, env="minari:delete_dataset", env_args=["dataset_id=none-v0"])
    with pytest.raises(canter.UsageError, match="CANTER_TRUST"):
        canter.evaluate(run)
