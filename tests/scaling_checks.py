"""Checks that need a real Ray or real ranks: `scaling_checks.py ray|ranks FOLDER`, run in isolation."""

import contextlib
import copy
import itertools
import os
import signal
import sys
import types
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import canter
from benchmarks.isolated import require_isolation
from canter.collectors import RayCollector
from canter.core.errors import UsageError
from canter.core.ranks import ALONE, joined_ranks
from canter.envs import GymEnv
from canter.modules import MLP
from canter.runs.catalogue import algorithm_class
from canter.runs.folder import RunFolder
from canter.runs.scaling import made_algorithm, own_settings
from canter.sources.envs.naming import env_source
from canter.sources.envs.opening import open_source

UPDATES = [
    ("ppo", "CartPole-v1", {"backend": "fused", "minibatch_size": 16, "epochs": 2}),
    ("ppo", "Pendulum-v1", {"backend": "torch", "minibatch_size": 16, "epochs": 2}),
    ("a2c", "Pendulum-v1", {"backend": "fused"}),
    ("reinforce", "CartPole-v1", {"backend": "torch", "recurrent": True, "memory_size": 4}),
]


def check_update(ranks, name, env, options):
    """Ranks collect and update together. One process then does the same on their joined batch."""
    settings = algorithm_class(name).Settings(
        num_envs=4, rollout_steps=16, hidden=(8,), device="cpu", threads=1, **options
    )
    source = env_source(env, {})
    torch.manual_seed(ranks.rank)
    with (
        made_algorithm(name, own_settings(settings, ranks), source, ranks) as shared,
        made_algorithm(name, settings, source, ALONE) as single,
    ):
        parts = ranks.gather(batch := shared.experience.collect())
        joined = {key: np.concatenate([part[key] for part in parts]) for key in batch}
        assert not np.array_equal(*(part["raw_observation"] for part in parts))
        assert shared.experience.frames == 64
        assert shared.experience._moments["reward"].count == 64
        seen = [joined["raw_observation"][:, 0], *joined["next", "raw_observation"].swapaxes(0, 1)]
        if not joined["next", "done"].any():
            np.testing.assert_allclose(
                shared.experience._moments["observation"].mean, np.mean(seen, (0, 1)), atol=1e-6
            )

        single.experience.collect()
        before = copy.deepcopy(shared._state())
        single._start_from(before)
        # The same minibatches: the next eight rows of each rank.
        shared.experience.rng = types.SimpleNamespace(permutation=np.arange)
        single.experience.rng = types.SimpleNamespace(
            permutation=lambda n: np.arange(n).reshape(2, -1, 8).swapaxes(0, 1).ravel()
        )
        shared.experience.collect, single.experience.collect = lambda: batch, lambda: joined
        figures, expected = shared.advance(), single.advance()
        for name in ("explained_variance", "max_ratio", "ESS"):  # These are no means over rows.
            figures.pop(name, None), expected.pop(name, None)
        assert figures == pytest.approx(expected, rel=1e-3, abs=1e-5)
        weights = {name: weight.detach() for name, weight in shared._weights().items()}
        torch.testing.assert_close(weights, single._weights(), rtol=0, atol=2e-6)
        torch.testing.assert_close(*ranks.gather(weights), rtol=0, atol=0)
        moves = [(weights[key] - before["networks"][key]).abs().max() for key in weights]
        assert min(moves) > 0  # Not more: the steps of a single bias can nearly cancel.
        assert np.median(moves) > 1e-4


REPLAYED = {  # None of these draws noise within its update.
    "dqn": {"num_envs": 2, "warmup_frames": 8, "prioritized": True, "backend": "fused"},
    "ddpg": {"num_envs": 2, "warmup_frames": 8, "backend": "torch"},
    "iql": {"backend": "fused"},
}


def small_table(folder, ranks):
    seen = np.random.default_rng(0).normal(size=(40, 3))
    np.savez(file := folder / f"steps-{ranks.rank}.npz", obs=seen, action=seen[:, 0], reward=seen[:, 1])
    return str(file)


def check_replayed_update(ranks, name, folder):
    """Each rank draws half a batch of its own. One process then learns from both halves."""
    settings = algorithm_class(name).Settings(
        batch_size=8, hidden=(8,), device="cpu", threads=1, **REPLAYED[name]
    )
    env = {"dqn": "CartPole-v1", "ddpg": "Pendulum-v1"}.get(name) or small_table(folder, ranks)
    source = open_source(env, vars(settings))
    torch.manual_seed(ranks.rank)
    with (
        made_algorithm(name, own_settings(settings, ranks), source, ranks) as shared,
        made_algorithm(name, settings, source, ALONE) as single,
    ):
        if name == "iql":
            sample = shared.experience.sample()
        else:
            while (sample := next(shared.replay.due(), None)) is None:
                shared.replay.collect()
        parts = ranks.gather(sample)
        assert len(sample["action"]) == 4
        assert not np.array_equal(*(part["observation"] for part in parts))
        single._load_weights(before := copy.deepcopy(shared._state()["networks"]))
        for _ in range(3):
            shared.learner.step(dict(sample))
            single.experience._progress = shared.experience._progress
            single.learner.step({key: np.concatenate([part[key] for part in parts]) for key in sample})
        weights = {name: weight.detach() for name, weight in shared._weights().items()}
        torch.testing.assert_close(weights, single._weights(), rtol=0, atol=1e-5)
        torch.testing.assert_close(*ranks.gather(weights), rtol=0, atol=0)
        assert max((weights[key] - before[key]).abs().max() for key in weights) > 1e-4


def check_replaying_ranks(folder):
    ranks = joined_ranks()
    for name in REPLAYED:
        check_replayed_update(ranks, name, folder)
    brief = {
        "frames": 96,
        "hidden": [8],
        "batch_size": 8,
        "log_every": 16,
        "eval_episodes": 1,
        "progress": False,
    }
    runs = {
        "stride": ("tests.toy_applied:BitFlipping", {"her": True, "warmup_frames": 16}),
        "td3": ("Pendulum-v1", {"n_step": 3, "warmup_frames": 16}),
        "cql": (ranks.led(small_table, folder, ranks), {}),
    }
    for name, (env, settings) in runs.items():
        whole = canter.train(name, env, out=folder / f"whole-{name}", **brief, **settings)
        part = canter.train(
            name, env, out=folder / name, **brief, **settings, callback=lambda row: row["frames"] < 48
        )
        resumed = canter.resume(part, progress=False)
        torch.testing.assert_close(resumed.policy.state_dict(), whole.policy.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(*ranks.gather(whole.policy.state_dict()), rtol=0, atol=0)
    assert whole.summary["updates"] == 96


def check_ranks(folder):
    ranks = joined_ranks()
    assert ranks.size == 2
    for size in (3, 300_000):
        assert (ranks.sum(np.arange(size) + ranks.rank) == 2 * np.arange(size) + 1).all()
    for case in UPDATES:
        check_update(ranks, *case)

    def train(name, **options):
        return canter.train("ppo", "CartPole-v1", out=folder / name, progress=False, **options)

    agent = train("learns", frames=150_000)
    assert agent.summary["return"] >= 450
    assert ranks.gather(agent.summary) == [agent.summary] * 2
    rows = RunFolder(agent.run).read_metrics()
    assert [row["frames"] for row in rows] == list(range(2048, agent.summary["frames"] + 1, 2048))
    assert sum(row.get("episodes", 0) * row.get("length", 0) for row in rows) > 150_000 - 16 * 500

    def interrupt_the_second_rank(row):
        if row["frames"] == 128:
            os.kill(pids[1], signal.SIGTERM)

    pids = ranks.gather(os.getpid())
    for backend in ("fused", "torch"):
        brief = {"frames": 512, "num_envs": 4, "rollout_steps": 16, "epochs": 2, "backend": backend}
        whole = train(f"whole-{backend}", **brief)
        with pytest.raises(KeyboardInterrupt):
            train(f"broken-{backend}", callback=interrupt_the_second_rank, **brief)
        assert RunFolder(folder / f"broken-{backend}").read_metrics()[-1]["frames"] < 512
        resumed = canter.resume(folder / f"broken-{backend}", progress=False)
        torch.testing.assert_close(resumed.policy.state_dict(), whole.policy.state_dict(), rtol=0, atol=0)

    assert train("stopped", callback=lambda row: row["frames"] < 128, **brief).summary["frames"] == 128
    assert train("reached", stop_at=1, **brief).summary["frames"] == 64
    with pytest.raises(Exception, match="division by zero"):
        train("failed", callback=lambda row: 1 / 0, **brief)
    with pytest.raises(SystemExit if ranks.rank == 0 else KeyboardInterrupt):
        train("exited", callback=sys.exit, **brief)
    with pytest.raises(UsageError, match="already holds a run"):
        train("stopped")


def actor_processes():
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] * "".join(process.cmdline()).startswith("ray::Host")
    return found


def check_ray(folder):
    import ray

    warnings.simplefilter("ignore")
    handler = signal.getsignal(signal.SIGTERM)
    policy, makers = MLP(3, 1, num_cells=[8]), [lambda: GymEnv("Pendulum-v1")] * 2
    with RayCollector(makers, policy, frames_per_batch=20, sync=True, timeout=300) as collector:
        assert signal.getsignal(signal.SIGTERM) is handler
        started = psutil.Process().children(recursive=True)
        before = next(iter(collector))
        (victim, survivor) = actor_processes()
        victim.kill()
        torch.nn.init.normal_(next(policy.parameters()))
        after = next(iter(collector))
        assert (before["collector", "traj_ids"] == after["collector", "traj_ids"]).all(-1).sum() == 1
        assert (after["collector", "policy_version"] == 1).all()
        torch.testing.assert_close(policy(after["observation"]), after["action"])
        after["observation"].zero_()
        ours = actor_processes()
        assert survivor in ours

        with pytest.raises(UsageError, match="already connected"):
            RayCollector(makers, frames_per_batch=20, address="127.0.0.1:1")

        with RayCollector(makers, policy, frames_per_batch=10) as again:
            for total in (30, 60):  # As the benchmark does.
                again.total_frames = total
                assert len(list(again)) == 3

        def kill_an_actor(row):
            if row["frames"] == 20 * 2048:
                next(process for process in actor_processes() if process not in ours).kill()

        agent = canter.train(
            "ppo", "CartPole-v1", out=folder / "run", ray="local", frames=200_000, callback=kill_an_actor
        )
        rows = RunFolder(agent.run).read_metrics()
        assert [row["frames"] for row in rows] == list(itertools.accumulate([2048] * 98))
        assert (rows[19]["actors_replaced"], rows[-1]["actors_replaced"]) == (0, 1)
        assert max(row["policy_lag"] for row in rows) >= 1
        assert agent.summary["return"] >= 450, agent.summary
        print(agent.summary)
    assert not ray.is_initialized()
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(started, 10)[1])


def check_replaying_ray(folder):
    def kill_an_actor(row):
        if row["frames"] == 2560:
            actor_processes()[0].kill()

    warnings.simplefilter("ignore")
    agent = canter.train(
        "sac", "Pendulum-v1", out=folder / "sac", ray="local", log_every=256, callback=kill_an_actor
    )
    assert RunFolder(agent.run).read_metrics()[-1]["actors_replaced"] == 1
    assert agent.summary["return"] > -250, agent.summary
    print(agent.summary)
    played = canter.train("alphazero", "tic_tac_toe", out=folder / "game", ray="local", frames=20_000)
    assert played.move([0, 3, 1]) == 2
    study = canter.tune(
        "a2c", "CartPole-v1", out=folder / "study", ray="local", trials=3, frames=1000, backend="torch"
    )
    assert (study["trials"]["finished"], len(study["tuned"]["returns"])) == (3, 5)


if __name__ == "__main__":
    require_isolation()
    globals()[f"check_{sys.argv[1]}"](Path(sys.argv[2]))
