import errno
import json
import os
import signal
import tomllib

import pytest
import torch

import canter
from canter.algorithms.ppo import PPO
from canter.collectors.flat import EpisodesRestartedWarning
from canter.core.errors import UsageError
from canter.runs.folder import RunFolder
from canter.runs.training import DivergedError, Training
from tests.toy_tasks import Match

SMALL = {
    "frames": 1280,
    "num_envs": 4,
    "rollout_steps": 32,
    "epochs": 2,
    "eval_episodes": 1,
    "checkpoint_every": 256,
}


def rows(run):
    return [
        {name: value for name, value in row.items() if name != "seconds"}
        for row in RunFolder(run).read_metrics()
    ]


def weights(run):
    return (run / "policy.safetensors").read_bytes()


def checkpoints(run):
    return sorted((run / "checkpoint").glob("*.ckpt"))


def resume(run, **options):
    return canter.resume(run, progress=False, **options)


def stop_at_frame(frames):
    return lambda row: row["frames"] < frames


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"eval_every": 512, "backend": "fused"}),
        ("gym:CartPole-v1", {"backend": "torch"}),
        ("FrozenLake-v1", {"recurrent": True, "env_args": {"map_name": "8x8"}}),
        ("gym:Pendulum-v1", {"network": "tests.toy_tasks:make_torso"}),
        pytest.param("FrozenLake-v1", {"recurrent": True, "backend": "fused"}, marks=pytest.mark.slow),
        pytest.param(
            "Pendulum-v1",
            {"network": "tests.toy_tasks:make_torso", "backend": "fused"},
            marks=pytest.mark.slow,
        ),
        pytest.param("gym:Acrobot-v1", {"workers": 2, "backend": "fused"}, marks=pytest.mark.slow),
    ],
)
def test_a_stopped_run_resumes_bit_for_bit(train, env, settings):
    whole = train("ppo", env, **SMALL | settings)
    part = train("ppo", env, **SMALL | settings, callback=stop_at_frame(384))
    assert part.summary["frames"] == 384
    resume(part.run, callback=stop_at_frame(896))
    assert resume(part.run).summary["updates"] == whole.summary["updates"] == 20
    assert weights(part.run) == weights(whole.run)
    assert rows(part.run) == rows(whole.run)
    assert [row["frames"] for row in rows(part.run)] == list(range(128, 1281, 128))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(train, tmp_path, number):
    def interrupt(row):
        if row["frames"] == 384:
            signal.raise_signal(number)

    with pytest.raises(KeyboardInterrupt):
        train("ppo", "CartPole-v1", **SMALL, callback=interrupt, out=tmp_path / "run")
    assert checkpoints(tmp_path / "run")[-1].stem.endswith("384")
    assert weights(resume(tmp_path / "run").run) == weights(train("ppo", "CartPole-v1", **SMALL).run)


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(train, damage):
    run = train("ppo", "CartPole-v1", **SMALL).run
    expected = weights(run), rows(run)
    previous, latest = checkpoints(run)
    latest.write_bytes(damage(latest.read_bytes()))
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"frames": 14')
    with pytest.warns(UserWarning, match=f"damaged. Going back to {previous.name}"):
        resume(run)
    assert (weights(run), rows(run)) == expected

    for path in checkpoints(run):
        path.write_bytes(b"")
    with pytest.raises(UsageError, match="No checkpoint"):
        resume(run)
    assert (weights(run), rows(run)) == expected


def test_a_full_disk_loses_nothing_that_was_saved(train, tmp_path, monkeypatch):
    def fill_disk(row):
        def refuse(descriptor):
            raise OSError(errno.ENOSPC, "No space left on device")

        if row["frames"] == 640:
            monkeypatch.setattr(os, "fsync", refuse)

    with pytest.raises(OSError, match=r"space|full"):
        train("ppo", "CartPole-v1", **SMALL, callback=fill_disk, out=tmp_path / "run")
    monkeypatch.undo()
    whole = train("ppo", "CartPole-v1", **SMALL).run
    assert weights(resume(tmp_path / "run").run) == weights(whole)
    assert rows(tmp_path / "run") == rows(whole)


def test_an_env_that_cannot_be_replayed_starts_new_episodes(train):
    run = train("ppo", "tests.toy_tasks:Unrepeatable", **SMALL, callback=stop_at_frame(384)).run
    with pytest.warns(EpisodesRestartedWarning):
        assert resume(run).summary["updates"] == 20
    assert {row["return"] for row in rows(run)} == {7}


def test_a_finished_run_can_be_lengthened_but_not_shortened(train):
    run = train("ppo", "CartPole-v1", **SMALL).run
    assert resume(run).summary["frames"] == 1280
    with pytest.raises(UsageError, match="already has 1,280"):
        resume(run, frames=500)
    assert resume(run, frames=1536).summary["frames"] == RunFolder(run).read_config().settings.frames == 1536
    assert rows(run)[-1]["lr"] > 0


def test_a_run_on_a_callable_needs_it_again(train):
    run = train("ppo", Match, **SMALL, callback=stop_at_frame(128)).run
    with pytest.raises(UsageError, match="as env="):
        resume(run)
    assert resume(run, env=Match).summary["frames"] == 1280


def test_a_run_is_written_by_one_process_and_never_overwritten(train, tmp_path):
    def intrude(row):
        with pytest.raises(UsageError, match="Another process"):
            resume(tmp_path / "run")
        return False

    assert (
        train("ppo", "CartPole-v1", **SMALL, callback=intrude, out=tmp_path / "run").summary["frames"] == 128
    )
    with pytest.raises(UsageError, match="canter resume"):
        train("ppo", "CartPole-v1", out=tmp_path / "run")


@pytest.mark.parametrize(
    ("frame", "message"), [(384, "frame 512: .* is nan"), (512, "frame 512: the weight critic")]
)
def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(train, tmp_path, monkeypatch, frame, message):
    def poisoned(self, advance=PPO.advance):
        figures = advance(self)
        if self.experience.frames == frame:
            self.critic[0].weight.data[0, 0] = torch.nan
        return figures

    monkeypatch.setattr(PPO, "advance", poisoned)
    with pytest.raises(DivergedError, match=message):
        train("ppo", "CartPole-v1", **SMALL, out=tmp_path / "run")
    monkeypatch.undo()
    assert checkpoints(tmp_path / "run")[-1].stem.endswith("256")
    assert weights(resume(tmp_path / "run").run) == weights(train("ppo", "CartPole-v1", **SMALL).run)


def test_evaluations_keep_the_best_policy_stop_at_the_target_and_change_nothing(train):
    agent = train("ppo", "CartPole-v1", stop_at=150, eval_every=2048, eval_episodes=5)
    scores = [row["eval_return"] for row in rows(agent.run)]
    assert max(scores[:-1], default=0) < 150 <= scores[-1]
    assert canter.evaluate(agent.run, best=True, episodes=5)["return"] == scores[-1]
    assert resume(agent.run).summary["frames"] == agent.summary["frames"] < 100_000
    plain, watched = (train("ppo", "CartPole-v1", **SMALL, eval_every=every) for every in (None, 128))
    assert weights(plain.run) == weights(watched.run)


def test_init_from_takes_the_networks_and_the_normaliser(train):
    first = train("ppo", "CartPole-v1", frames=20_000)
    second = train("a2c", "CartPole-v1", init_from=first.run, frames=1, lr=1e-9)
    torch.testing.assert_close(second.policy.state_dict(), first.policy.state_dict(), atol=0.01, rtol=0.02)
    with pytest.raises(UsageError, match="do not fit"):
        train("ppo", "CartPole-v1", init_from=first.run, hidden=8)
    with pytest.raises(UsageError, match="add --activation tanh"):
        train("ppo", "CartPole-v1", init_from=first.run, activation="relu")


def test_a_best_policy_from_after_the_last_checkpoint_is_not_replaced_by_a_worse_one(train, monkeypatch):
    scores = iter([1.0, 1.0, 9.0])
    monkeypatch.setattr(Training, "evaluate", lambda *_: {"return": next(scores, 5.0)})
    run = train("ppo", "CartPole-v1", **SMALL, eval_every=128, callback=stop_at_frame(384)).run
    checkpoints(run)[-1].unlink()  # As if killed just before it was written.
    best = (run / "best.safetensors").read_bytes()
    resume(run, callback=stop_at_frame(512))
    assert (run / "best.safetensors").read_bytes() == best
    (run / "best.safetensors").unlink()
    resume(run)
    assert RunFolder(run).best_return() == 5


def test_no_row_comes_twice_after_the_metrics_were_deleted(train):
    run = train("ppo", "CartPole-v1", **SMALL, callback=stop_at_frame(256)).run
    (run / "metrics.jsonl").unlink()
    resume(run, callback=stop_at_frame(640))
    checkpoints(run)[-1].unlink()
    resume(run)
    assert [row["frames"] for row in rows(run)] == list(range(384, 1281, 128))


def test_an_interrupted_seed_names_the_command_that_finishes_all(train, tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt):
        train(
            "ppo",
            "CartPole-v1",
            **SMALL,
            seeds=[0, 1],
            out=tmp_path / "my runs",
            progress=True,
            callback=lambda row: signal.raise_signal(signal.SIGINT),
        )
    assert f"canter resume '{tmp_path / 'my runs'}'\n" in capsys.readouterr().err


def test_a_callback_that_cannot_be_called_is_refused_first(train, tmp_path):
    with pytest.raises(UsageError, match="one function"):
        train("ppo", "CartPole-v1", callback=[print])
    assert not list(tmp_path.iterdir())


def test_a_run_that_is_all_warm_up_says_so(train):
    with pytest.warns(UserWarning, match="learn nothing"):
        assert (
            train("dqn", "CartPole-v1", frames=8, warmup_frames=1000, eval_episodes=1).summary["updates"] == 0
        )


def test_seeds_get_a_folder_each_and_resume_together(train, tmp_path):
    def crash(row):
        raise KeyError("in the user's callback")

    with pytest.raises(KeyError):
        train("ppo", "CartPole-v1", **SMALL, seeds=[3, 4], callback=crash, out=tmp_path / "all")
    agents = resume(tmp_path / "all")
    assert [agent.run.name for agent in agents] == ["seed-3", "seed-4"]
    assert weights(agents[1].run) == weights(train("ppo", "CartPole-v1", **SMALL, seed=4).run)


def test_a_runs_config_reproduces_it(train):
    first = train("ppo", "Pendulum-v1", **SMALL, seed=5, max_grad_norm=None, env_args={"g": 9.5})
    assert weights(train("ppo", "Pendulum-v1", config=first.run / "config.toml").run) == weights(first.run)
    assert tomllib.loads((first.run / "config.toml").read_text())["versions"]["torch"] in torch.__version__


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_run_from_a_gpu_goes_on_without_one(train):
    run = train("ppo", "CartPole-v1", **SMALL, backend="torch", callback=stop_at_frame(128)).run
    config = run / "config.toml"
    config.write_text(config.read_text().replace('device = "cpu"', 'device = "cuda:0"'))
    assert canter.load(run).act([0, 0, 0, 0]) in (0, 1)
    assert resume(run).summary["frames"] == 1280


@pytest.mark.slow
def test_tensorboard_gets_every_row(train):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = train("ppo", "CartPole-v1", **SMALL, tensorboard=True, callback=stop_at_frame(384)).run
    resume(run)
    logged = events.EventAccumulator(str(run / "tensorboard")).Reload().Scalars("entropy")
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert [(event.step, event.value) for event in logged] == [
        (row["frames"], pytest.approx(row["entropy"])) for row in lines
    ]
