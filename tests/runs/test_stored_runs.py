"""Runs of each format, as its first release wrote them. Every later one must open them: never write them anew."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import canter
from canter.core.archive import read_archive
from canter.runs.migration import CHECKPOINT_FORMAT
from tests.runs.store_runs import answers, metrics, next_update

FIXTURES = Path(__file__).parent / "fixtures"
# By "NAME@format-N".
EXPECTED = {
    f"{path.stem}@{path.parent.name}": json.loads(path.read_text("utf-8"))
    for path in sorted(FIXTURES.glob("format-*/*.json"))
}
# One file for the runs "ppo" and "dqn".
EXPECTED |= {f"{name}@format-1": each for name, each in EXPECTED.pop("expected@format-1").items()}
# The tests of resuming cover the present format as well, so most of its runs can wait for the whole suite.
RUNS = [
    pytest.param(name, marks=[pytest.mark.slow] * (name.endswith("-2") and not name.startswith("td3")))
    for name in EXPECTED
]
ALGORITHMS = {1: "ppo a2c reinforce dqn ddpg td3 sac redq iql cql alphazero mappo grpo"}
ALGORITHMS[2] = f"{ALGORITHMS[1]} stride bc"


@pytest.fixture(params=RUNS)
def run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, folder = request.param.split("@")
    return shutil.copytree(FIXTURES / folder / name, tmp_path / request.param)


@pytest.fixture
def _inputs(run, tmp_path, monkeypatch):
    """The dataset, or the prompts and the start model. Resuming needs them, and loading must not."""
    if run.name.startswith(("iql", "cql")):
        pytest.importorskip("minari")
    shutil.copytree(FIXTURES / run.name.split("@")[1] / "inputs", tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def leaves(tree, path=""):
    if isinstance(tree, dict | list | tuple):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(branch, f"{path}/{key}")
    else:
        yield path, tree


def assert_acts_as_stored(agent, actions="actions"):
    expected = EXPECTED[agent.run.name]
    found = answers(agent, expected["observations"])
    assert dict(leaves(found)) == pytest.approx(dict(leaves(expected[actions])), abs=1e-5)


def learned_arrays(run):
    """The floats in the checkpoint's arrays: weights, targets, moments, normalisers, steps and priorities."""
    (file,) = (run / "checkpoint").glob("*.ckpt")
    state = read_archive(file, kind="checkpoint", version=2**31)
    arrays = {
        path: np.asarray(leaf).ravel()
        for path, leaf in leaves(state)
        if isinstance(leaf, np.ndarray | torch.Tensor)
    }
    return {path: array.astype(np.float32) for path, array in arrays.items() if array.dtype.kind == "f"}


@pytest.mark.parametrize("number", range(1, CHECKPOINT_FORMAT + 1))
def test_every_released_algorithm_has_a_run_of_each_format(number):
    names = [name.split("@")[0] for name in EXPECTED if name.endswith(f"@format-{number}")]
    assert {name.partition("-")[0] for name in names} == set(ALGORITHMS[number].split())


def test_the_policies_give_the_stored_actions(run):
    assert_acts_as_stored(canter.load(run))
    assert_acts_as_stored(canter.load(run, best=True), "best_actions")


@pytest.mark.usefixtures("_inputs")
def test_the_checkpoint_alone_gives_the_stored_actions_and_loses_no_state(run):
    (run / "policy.safetensors").unlink()
    shutil.rmtree(run / "model", ignore_errors=True)
    stored = learned_arrays(run)
    (file,) = (run / "checkpoint").iterdir()
    before = file.stat().st_mtime_ns

    assert_acts_as_stored(canter.resume(run, frames=EXPECTED[run.name]["stopped_at"], progress=False))

    # Resuming saves what it has restored. A later format may hold the numbers under other names and shapes.
    assert file.stat().st_mtime_ns != before
    kept = np.concatenate(list(learned_arrays(run).values()))
    assert [
        path for path, array in stored.items() if not np.isin(array[np.isfinite(array)], kept).all()
    ] == []


@pytest.mark.usefixtures("_inputs")
@pytest.mark.parametrize(
    "run", [run for run in RUNS if "next_update" in EXPECTED[run.values[0]]], indirect=True
)
def test_the_next_update_builds_on_the_stored_moments_targets_and_steps(run):
    expected, found = EXPECTED[run.name]["next_update"], next_update(run)
    assert np.linalg.norm(np.subtract(found["moved"], expected["moved"])) < 0.15 * np.linalg.norm(
        expected["moved"]
    )
    assert found["loss"] == pytest.approx(expected["loss"], rel=0.15)


@pytest.mark.usefixtures("_inputs")
def test_the_run_resumes_to_its_end(run):
    expected, before = EXPECTED[run.name], metrics(run)
    summary = canter.resume(run, progress=False).summary
    assert (summary["frames"], summary["updates"]) == (expected["frames"], expected["updates"])
    rows = metrics(run)
    assert rows[: len(before)] == before
    assert [row["frames"] for row in rows] == list(range(32, expected["frames"] + 1, 32))


def test_loading_and_acting_need_neither_tensordict_nor_numba():
    program = """
import sys, canter
for run in sys.argv[1:]:
    agent = canter.load(run)
    for deterministic in True, False:
        agent.act(agent.policy.interface.observation_space.sample(), deterministic=deterministic)
print(*sorted({"tensordict", "numba", "llvmlite"} & sys.modules.keys()))
"""
    names = "ppo ppo-multi-discrete a2c reinforce dqn ddpg td3 sac redq cql iql".split()
    runs = [Path(__file__).with_name("fixtures") / "format-1" / name for name in names]
    assert subprocess.check_output([sys.executable, "-c", program, *runs], text=True).strip() == ""
