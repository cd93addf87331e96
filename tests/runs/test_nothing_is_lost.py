"""Whatever ends or damages a run, what it has learned stays."""

import contextlib
import io
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import pytest
import torch

import canter
from canter.cli import main
from canter.runs.folder import RunFolder
from canter.runs.training import Training
from tests.runs.test_training import checkpoints, resume, stop_at_frame, weights
from tests.toy_teams import Counters

TINY = {
    "frames": 96,
    "num_envs": 2,
    "rollout_steps": 16,
    "hidden": 8,
    "eval_episodes": 1,
    "checkpoint_every": 32,
}
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and pipes")


@pytest.fixture
def run(train):
    return train("a2c", "CartPole-v1", **TINY).run


@pytest.mark.parametrize("kept", ["policy.safetensors", "best.safetensors"])
def test_a_policy_without_a_checkpoint_is_not_resumed_but_can_be_started_from(train, kept):
    first = train("a2c", "CartPole-v1", **TINY, lr=0.1, eval_every=96)
    shutil.rmtree(first.run / "checkpoint")
    for path in [path for path in first.run.iterdir() if path.name not in (kept, "config.toml")]:
        path.unlink()
    before = (first.run / kept).read_bytes()
    with pytest.raises(canter.UsageError, match="--init-from"):
        resume(first.run)
    assert (first.run / kept).read_bytes() == before

    second = train(
        "a2c", "CartPole-v1", **TINY | {"frames": 1, "rollout_steps": 1}, init_from=first.run, lr=1e-12
    )
    torch.testing.assert_close(second.policy.state_dict(), first.policy.state_dict(), atol=0.03, rtol=0.03)
    with pytest.raises(canter.UsageError, match="does not fit"):
        train("a2c", "CartPole-v1", **TINY | {"hidden": 9}, init_from=first.run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("dqn", "CartPole-v1", {"frames": 32, "warmup_frames": 8, "batch_size": 8}),
        ("mappo", Counters, TINY),
        ("alphazero", "tic_tac_toe", {"frames": 16, "num_envs": 4, "rollout_steps": 4, "simulations": 2}),
    ],
)
def test_a_policy_alone_starts_the_actors_and_their_targets(train, algorithm, env, settings):
    settings = settings | {"eval_episodes": 1}
    first = train(algorithm, env, **settings, lr=0.1)
    shutil.rmtree(first.run / "checkpoint")
    second = train(algorithm, env, **settings, init_from=first.run, lr=1e-12, seed=1)
    torch.testing.assert_close(dict(second.policy.named_parameters()), dict(first.policy.named_parameters()))
    networks = RunFolder(second.run).load_checkpoint()["algorithm"]["networks"]
    for name in (name for name in networks if name.startswith("targets.")):
        torch.testing.assert_close(networks[name], networks[name.removeprefix("targets.")])


@pytest.mark.filterwarnings("ignore:.*is damaged")
@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(b"")], ids=["gone", "damaged"])
def test_a_policy_that_is_newer_than_the_checkpoint_stays_until_the_run_has_caught_up(train, lose):
    run = train("a2c", "CartPole-v1", **TINY | {"frames": 192, "checkpoint_every": 96}).run
    newer = weights(run)
    lose(checkpoints(run)[-1])
    assert resume(run, callback=stop_at_frame(128)).summary["frames"] == 128
    assert weights(run) == newer
    resume(run, frames=224)
    assert RunFolder(run).policy_frames() == 224


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_no_file_is_renamed_or_deleted_while_it_is_mapped_which_windows_forbids(train, monkeypatch):
    run = train("dqn", "CartPole-v1", frames=24, warmup_frames=16, checkpoint_every=8, eval_episodes=1).run
    data = bytearray(checkpoints(run)[-1].read_bytes())
    data[99] ^= 1
    checkpoints(run)[-1].write_bytes(data)

    def guarded(function):
        def call(*paths, **options):
            mapped = Path("/proc/self/maps").read_text()
            assert not [path for path in paths if str(run) in str(path) and str(path) in mapped]
            return function(*paths, **options)

        return call

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    assert resume(run, frames=40).summary["frames"] == 40
    assert len(list(run.glob("checkpoint/*.damaged"))) == 1


class Failing(gymnasium.Wrapper):
    def __init__(self, steps, signals=False):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.left, self.signals = steps, signals

    def step(self, action):
        self.left -= 1
        if self.left < 0:
            if self.signals:
                signal.raise_signal(signal.SIGTERM)
            raise BrokenPipeError("the simulator has gone")
        return self.env.step(action)


def test_an_env_that_fails_leaves_the_latest_policy_beside_the_last_checkpoint(train, tmp_path):
    with pytest.raises(BrokenPipeError), pytest.warns(UserWarning, match="canter check.*BrokenPipeError"):
        train("a2c", lambda: Failing(40), **TINY | {"checkpoint_every": 1000}, out=tmp_path / "run")
    assert [int(path.stem) for path in checkpoints(tmp_path / "run")] == [0]
    assert RunFolder(tmp_path / "run").policy_frames() == 64


def test_a_signal_that_also_ends_the_simulator_still_saves(train, tmp_path):
    lives = iter([1000])  # Of the env that a run tries first.
    with pytest.raises(KeyboardInterrupt):
        train(
            "a2c",
            lambda: Failing(next(lives, 40), True),
            **TINY | {"checkpoint_every": 1000},
            out=tmp_path / "run",
        )
    assert int(checkpoints(tmp_path / "run")[-1].stem) == 64
    assert resume(tmp_path / "run", env=lambda: Failing(1000)).summary["frames"] == 96


@posix_only
@pytest.mark.parametrize("names", ["SIGTERM SIGTERM", "SIGHUP"])
def test_a_repeated_sigterm_and_a_closed_terminal_save(train, tmp_path, names, request):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))

    def interrupt(row):
        for name in names.split():
            signal.raise_signal(getattr(signal, name))

    with pytest.raises(KeyboardInterrupt):
        train(
            "a2c",
            "CartPole-v1",
            **TINY | {"checkpoint_every": 1000},
            callback=interrupt,
            out=tmp_path / "run",
        )
    assert int(checkpoints(tmp_path / "run")[-1].stem) == 32
    assert signal.getsignal(signal.SIGHUP) is signal.SIG_DFL


@contextlib.contextmanager
def started(run, *flags):
    """The command, in a process group of its own, once it has logged a row."""
    command = [
        sys.executable,
        "-m",
        "canter",
        "train",
        "a2c",
        "CartPole-v1",
        "--backend",
        "torch",
        "--out",
        run,
    ]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, start_new_session=True) as process:
        try:
            while process.poll() is None and not RunFolder(run).read_metrics():
                time.sleep(0.01)
            yield process
        finally:
            process.kill()


@posix_only
@pytest.mark.slow
def test_sigterm_to_the_whole_group_saves_a_run_with_workers(tmp_path):
    with started(tmp_path, "--workers", "2", "--frames", "1e9", "--log-every", "1") as process:
        os.killpg(process.pid, signal.SIGTERM)
        errors = process.communicate(timeout=60)[1].decode()
    assert (process.returncode, "Saved at frame" in errors) == (130, True), errors
    assert int(checkpoints(tmp_path)[-1].stem) == RunFolder(tmp_path).read_metrics()[-1]["frames"]


@posix_only
@pytest.mark.slow
def test_a_command_whose_standard_error_is_closed_goes_on_to_its_end(tmp_path):
    with started(tmp_path, "--frames", "20480", "--log-every", "1") as process:
        process.stderr.close()
        assert process.wait(60) == 0
    assert RunFolder(tmp_path).policy_frames() == 20480


def test_a_run_whose_standard_error_is_closed_goes_on(train, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    assert (
        train("a2c", "CartPole-v1", **TINY, progress=True, callback=lambda row: stream.close()).summary[
            "frames"
        ]
        == 96
    )


def test_a_command_needs_no_standard_error(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stderr", None)
    assert (main(["eval", "missing", "--json"]), capsys.readouterr().out) == (2, "")


@pytest.mark.parametrize(("final", "best", "frames"), [(3.0, 3.0, 96), (1.0, 2.0, 64)])
def test_the_last_policy_becomes_the_best_if_it_beats_the_evaluations(
    train, monkeypatch, final, best, frames
):
    scores = iter([2.0, final])
    monkeypatch.setattr(Training, "evaluate", lambda *_: {"return": next(scores)})
    folder = RunFolder(train("a2c", "CartPole-v1", **TINY, eval_every=64).run)
    assert (folder.best_return(), folder.policy_frames(best=True)) == (best, frames)
