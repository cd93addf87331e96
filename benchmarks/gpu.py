"""PPO and SAC on a GPU, beside Stable-Baselines3 and TorchRL: `python -m benchmarks.gpu`.

All three train on the same tensor env with the same hyperparameters, each in a process of its own. The time is that of
the training, with any recording of graphs, after a brief training that has loaded the libraries' kernels.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.gpu_peers import train_sb3, train_torchrl
from examples.torch_pendulum import TorchPendulum

_COMMON = {"lr": 1e-3, "gamma": 0.95}
WORK = {
    "ppo": _COMMON
    | {"frames": 40 * 2**14, "num_envs": 1024, "rollout_steps": 16, "epochs": 10, "minibatch_size": 4096}
    | {"hidden": (64, 64)},
    "sac": _COMMON
    | {"frames": 2**15, "num_envs": 32, "rollout_steps": 1, "updates_per_frame": 1 / 8, "batch_size": 256}
    | {"hidden": (256, 256), "warmup_frames": 1024},
}
TARGETS = {"Stable-Baselines3": 5, "TorchRL": 2}
_EPISODES = 256


def train_canter(algorithm: str, work: dict, device: str):
    import canter

    plain = {"lr_schedule": "constant", "normalize_observations": False, "normalize_rewards": False}
    plain |= {"entropy_coeff": 0} if algorithm == "ppo" else {"alpha": 1.0, "n_step": 1}
    with tempfile.TemporaryDirectory() as out:
        options = {"out": out, "preset": False, "eval_episodes": 1, "progress": False}
        agent = canter.train(
            algorithm, TorchPendulum, env_args={"device": device}, **work, **plain, **options
        )
    return agent.summary["train_seconds"], lambda seen: torch.as_tensor(agent.act(seen.cpu().numpy()))


TRAINERS = {"canter": train_canter, "Stable-Baselines3": train_sb3, "TorchRL": train_torchrl}


@torch.no_grad()
def score(act, device: str) -> float:
    torch.manual_seed(1)
    env, total = TorchPendulum(_EPISODES, device), 0.0
    seen = env.reset()[0]
    for _ in range(env.max_episode_steps):
        seen, reward, *_ = env.step(act(seen).to(device))
        total += float(reward.mean())
    return total


def measure(trainer: str, algorithm: str, device: str, share: float) -> tuple[float, float]:
    """Frames a second, and the return."""
    work = WORK[algorithm]
    batch = work["num_envs"] * work["rollout_steps"]
    least = work.get("warmup_frames", 0) + batch
    for frames in least, max(round(work["frames"] * share / batch) * batch, least):
        torch.manual_seed(0)
        seconds, act = TRAINERS[trainer](algorithm, work | {"frames": frames}, device)
    return frames / seconds, score(act, device)


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries this program without a GPU")
    parser.add_argument("--share", type=float, default=1.0, help="of the frames")
    arguments = parser.parse_args(words)
    if (is_cuda := arguments.device.startswith("cuda")) and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    start = time.perf_counter()
    print(f"On {torch.cuda.get_device_name(arguments.device) if is_cuda else arguments.device}:\n")
    print(
        "| algorithm | trainer | frames/s | return | canter's speed-up | target on a GPU |\n"
        + "| --- " * 6
        + "|"
    )
    for algorithm in WORK:
        rates = {}
        for trainer in TRAINERS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                job = pool.submit(measure, trainer, algorithm, arguments.device, arguments.share)
                rates[trainer], earned = job.result()
            ratio = (
                f"{rates['canter'] / rates[trainer]:.1f} | {TARGETS[trainer]}"
                if trainer in TARGETS
                else " | "
            )
            print(f"| {algorithm} | {trainer} | {rates[trainer]:,.0f} | {earned:.0f} | {ratio} |", flush=True)
    print(f"\nThis took {time.perf_counter() - start:.0f} s.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
