"""Ray and torchrun themselves, each in a network namespace with nothing but loopback."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import canter
from benchmarks import isolated
from canter.runs.folder import RunFolder

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")


@pytest.fixture(autouse=True)
def _isolation(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    if reason := isolated.why_not():
        pytest.skip(reason)


def output_of(*command):
    result = isolated.run(command, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return result.stdout


@needs_ray
def test_collection_and_ppo_survive_a_killed_actor(tmp_path):
    output_of(sys.executable, "tests/scaling_checks.py", "ray", tmp_path)
    assert canter.load(tmp_path / "run").config.settings.ray == "local"


@needs_ray
def test_sac_self_play_and_a_study_run_in_actors(tmp_path):
    output_of(sys.executable, "tests/scaling_checks.py", "replaying_ray", tmp_path)
    assert canter.load(tmp_path / "sac").config.settings.ray == "local"


def test_two_ranks_learn_from_replay_and_from_a_table_and_one_goes_on(tmp_path):
    output_of(*TORCHRUN, "tests/scaling_checks.py", "replaying_ranks", tmp_path)
    for name in "stride", "td3", "cql":
        assert canter.resume(tmp_path / name, frames=128, progress=False).summary["frames"] == 128


@needs_ray
def test_the_example_learns():
    assert float(output_of(sys.executable, "examples/ray_collector.py").split()[-1]) >= 200


def test_two_ranks_update_as_one_learn_stop_and_resume(tmp_path):
    output_of(*TORCHRUN, "tests/scaling_checks.py", "ranks", tmp_path)
    assert canter.resume(tmp_path / "stopped", progress=False).summary["frames"] == 512


def test_a_signal_to_torchrun_saves_the_run_and_the_command_resumes_it(tmp_path):
    command = [*TORCHRUN, "-m", "canter", "train", "a2c", "CartPole-v1", "--out", tmp_path]
    flags = ["--frames", "1e9", "--log-every", "128"]
    with isolated.started([*command, *flags], stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not RunFolder(tmp_path).read_metrics():
            time.sleep(0.1)
        process.send_signal(signal.SIGTERM)
        errors = process.communicate()[1]
    frames = RunFolder(tmp_path).read_metrics()[-1]["frames"]
    assert errors.count(f"Saved at frame {frames:,}.") == 1
    assert errors.count("canter: interrupted.") == 2
    output = output_of(*TORCHRUN, "-m", "canter", "resume", tmp_path, "--frames", frames + 256, "--json")
    assert json.loads(output.splitlines()[-1])["frames"] == frames + 256
