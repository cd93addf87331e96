"""One whole training in this process: `python -m benchmarks.trainers WORK TRAINER SEED THREADS SHARE`.

Every trainer uses Stable-Baselines3's hyperparameters. The last line printed is a JSON object.
"""

import importlib
import json
import pkgutil
import sys
import tempfile
import time
from typing import NamedTuple

from benchmarks.rejax_trainer import train_rejax

EPISODES = 20


class Work(NamedTuple):
    algorithm: str
    env: str
    frames: int
    ours: dict
    theirs: dict


_COMMON = {"lr": 1e-3, "lr_schedule": "constant", "normalize_observations": False, "normalize_rewards": False}
WORK = {
    "ppo": Work(
        "ppo",
        "CartPole-v1",
        204_800,
        {"num_envs": 16, "rollout_steps": 128, "epochs": 4, "minibatch_size": 256, "entropy_coeff": 0},
        {"n_steps": 128, "n_epochs": 4, "batch_size": 256},
    ),
    "dqn": Work(
        "dqn",
        "CartPole-v1",
        50_000,
        {
            "num_envs": 1,
            "hidden": (64, 64),
            "batch_size": 64,
            "warmup_frames": 1000,
            "updates_per_frame": 0.25,
        }
        | {"double": False, "dueling": False, "n_step": 1, "target_every": 2500}
        | {"final_epsilon": 0.05, "epsilon_frames": 5000},
        {"batch_size": 64, "learning_starts": 1000, "train_freq": 4, "policy_kwargs": {"net_arch": [64, 64]}}
        | {"target_update_interval": 10_000, "exploration_fraction": 0.1},
    ),
    "sac": Work(
        "sac",
        "Pendulum-v1",
        6000,
        {"num_envs": 1, "hidden": (256, 256), "batch_size": 256, "warmup_frames": 500, "alpha": 1.0},
        {"batch_size": 256, "learning_starts": 500, "policy_kwargs": {"net_arch": [256, 256]}},
    ),
}
WORK["small sac"] = WORK["sac"]._replace(ours=WORK["sac"].ours | {"hidden": (64, 64)}, theirs={})
WORK["inventory"] = WORK["ppo"]._replace(env="examples.inventory:Inventory")


def canter_settings(name: str, backend: str) -> dict:
    return _COMMON | WORK[name].ours | {"backend": backend, "preset": False}


def train_canter(name: str, frames: int, seed: int, variant: str) -> dict:
    import canter

    work = WORK[name]
    env = f"gym:{work.env}" if variant == "gym" else work.env
    settings = canter_settings(name, "torch" if variant == "torch" else "fused")
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "out": folder,
            "frames": frames,
            "seed": seed,
            "eval_episodes": EPISODES,
            "progress": False,
        }
        return canter.train(work.algorithm, env, **options, **settings).summary


def train_peer(library: str, name: str, frames: int, seed: int, threads: int) -> dict:
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(threads)
    work = WORK[name]
    make_env = pkgutil.resolve_name(work.env) if ":" in work.env else work.env
    env = make_vec_env(make_env, work.ours["num_envs"], seed)
    make = getattr(importlib.import_module(library), work.algorithm.upper())
    model = make("MlpPolicy", env, learning_rate=_COMMON["lr"], seed=seed, device="cpu", **work.theirs)
    start = time.perf_counter()
    model.learn(frames)
    seconds = time.perf_counter() - start
    score, _ = evaluate_policy(model, make_vec_env(make_env, EPISODES, seed + 1000), EPISODES)
    return {"frames": model.num_timesteps, "train_seconds": seconds, "return": float(score)}


def main(name: str, trainer: str, seed: str, threads: str, share: str) -> None:
    frames = round(WORK[name].frames * float(share))
    library, _, variant = trainer.partition(":")
    if library == "canter":
        print(json.dumps(train_canter(name, frames, int(seed), variant)))
    elif library == "rejax":
        given = WORK[name].algorithm, canter_settings(name, ""), frames, int(seed), int(threads), EPISODES
        print(json.dumps(train_rejax(*given)))
    else:
        print(json.dumps(train_peer(library, name, frames, int(seed), int(threads))))


if __name__ == "__main__":
    main(*sys.argv[1:])
