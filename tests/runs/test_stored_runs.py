"""Runs of format 1, as canter 0.1.0 wrote them. Every later release must open them: never write them anew."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import canter
from canter.runs.folder import RunFolder

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.fixture(params=EXPECTED)
def run(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / request.param)


def assert_acts_as_stored(agent, actions="actions"):
    expected = EXPECTED[agent.run.name]
    np.testing.assert_allclose(agent.act(np.float32(expected["observations"])), expected[actions], atol=1e-5)


def test_the_policies_give_the_stored_actions(run):
    assert_acts_as_stored(canter.load(run))
    assert_acts_as_stored(canter.load(run, best=True), "best_actions")


def test_the_checkpoint_alone_gives_the_stored_actions(run):
    (run / "policy.safetensors").unlink()
    assert_acts_as_stored(canter.resume(run, frames=EXPECTED[run.name]["stopped_at"], progress=False))


def test_the_run_resumes_to_its_end(run):
    expected, before = EXPECTED[run.name], RunFolder(run).read_metrics()
    summary = canter.resume(run, progress=False).summary
    assert (summary["frames"], summary["updates"]) == (expected["frames"], expected["updates"])
    rows = RunFolder(run).read_metrics()
    assert rows[: len(before)] == before
    assert [row["frames"] for row in rows] == list(range(32, expected["frames"] + 1, 32))
