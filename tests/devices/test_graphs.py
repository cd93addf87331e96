"""Whole trainings as CUDA graphs: on a GPU where there is one, and everywhere on the graphs' stand-in."""

import pytest
import torch

import canter
from canter.capturing.running import graphs, plan
from tests.capturing.test_cuda import device  # noqa: F401
from tests.runs.applied import assert_same_run, until

PENDULUM = "examples.torch_pendulum:TorchPendulum"
SMALL = {
    "hidden": (8,),
    "num_envs": 8,
    "frames": 640,
    "log_every": 64,
    "eval_episodes": 1,
    "lr_schedule": "linear",
}
REPLAY = SMALL | {"warmup_frames": 32, "batch_size": 8, "updates_per_frame": 1 / 8}
RUNS = {
    "ppo": SMALL | {"rollout_steps": 8, "epochs": 2, "minibatch_size": 32, "clip_schedule": "linear"},
    "sac": REPLAY | {"n_step": 3},
    "stride": REPLAY,
}
on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.filterwarnings("error")  # Such as that of a function that could not be captured.
@pytest.mark.parametrize("algorithm", RUNS)
def test_schedules_cause_no_new_graph(train, device, monkeypatch, algorithm):  # noqa: F811
    for module in (graphs, plan) if device == "cpu" else ():  # Here single numbers lie on the device too.
        monkeypatch.setattr(module, "on_device", lambda buffers: set(range(len(buffers))))
    made, counts, make = [], [], graphs._Graph.__init__
    monkeypatch.setattr(graphs._Graph, "__init__", lambda *given: made.append(0) or make(*given))
    settings = RUNS[algorithm] | {"backend": "fused", "env_args": {"device": device}}
    train(algorithm, PENDULUM, **settings, callback=lambda row: counts.append(len(made)))
    assert counts[3] == counts[-1] >= 3  # Before the env's step, after it, and the update.


@on_a_gpu
@pytest.mark.parametrize("algorithm", RUNS)
@pytest.mark.parametrize("env", [PENDULUM, "Pendulum-v1"])
def test_on_a_gpu_a_resumed_run_equals_the_unbroken_one(train, algorithm, env):
    settings = RUNS[algorithm] | {"backend": "fused", "device": "cuda"}
    settings |= {"env_args": {"device": "cuda"}} if env == PENDULUM else {}
    whole, broken = train(algorithm, env, **settings), train(algorithm, env, **settings, callback=until(320))
    canter.resume(broken.run, progress=False)
    assert_same_run(whole.run, broken.run)
