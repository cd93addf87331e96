"""Return against CPU seconds, beside Stable-Baselines3's defaults: `python -m benchmarks.learning.time_to_score`.

Stable-Baselines3 gets ten minutes of one core, and canter a twentieth of that. A finished run is only read.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.markdown import fill, number, table

FOLDER = Path("runs/learning/time-to-score")
SUMMARY = Path(__file__).with_name("time_to_score.json")
DOCS = Path(__file__).parents[2] / "docs"
ENVS = "Hopper-v5", "Walker2d-v5", "LunarLander-v3"
PEER, PEER_SECONDS, OUR_SECONDS = "Stable-Baselines3", 600, 30
EPISODES, POINTS = 20, 30
JOBS = [(env, f"{PEER} PPO", 0) for env in ENVS]
JOBS += [(env, "canter auto", seed) for env in ENVS for seed in range(3)]
JOBS += [(env, f"canter {name}", 0) for env in ENVS for name in ("sac", "ppo")]


def train_peer(algorithm: str, env: str, seed: int) -> dict:
    import stable_baselines3
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(1)
    model = getattr(stable_baselines3, algorithm)("MlpPolicy", env, seed=seed, device="cpu")
    episodes, start = [], time.process_time()

    def watch(variables: dict, _: dict) -> bool:
        seconds = time.process_time() - start
        episodes.extend(
            (seconds, info["episode"]["r"], 1) for info in variables["infos"] if "episode" in info
        )
        return seconds < PEER_SECONDS

    model.learn(10**9, callback=watch)
    score, _ = evaluate_policy(model, make_vec_env(env, EPISODES, seed + 1000), EPISODES)
    return {"return": float(score), "frames": model.num_timesteps, "episodes": episodes}


def train_ours(algorithm: str, env: str, seed: int) -> dict:
    import canter

    episodes = []

    def watch(row: dict) -> None:
        if "return" in row:
            episodes.append((row["seconds"], row["return"], row["episodes"]))

    settings = {"minutes": OUR_SECONDS / 60, "threads": 1, "preset": False, "eval_episodes": EPISODES}
    with tempfile.TemporaryDirectory() as out:
        agent = canter.train(algorithm, env, out=out, seed=seed, callback=watch, progress=False, **settings)
    return {"return": agent.summary["return"], "frames": agent.summary["frames"], "episodes": episodes}


def result_file(env: str, trainer: str, seed: int) -> Path:
    return FOLDER / f"{env} {trainer} {seed}.json".replace(" ", "-")


def run(env: str, trainer: str, seed: int) -> None:
    library, algorithm = trainer.split()
    result = (train_peer if library == PEER else train_ours)(algorithm, env, seed)
    seconds, returns, counts = np.array(result.pop("episodes")).T
    edges = np.geomspace(1, PEER_SECONDS if library == PEER else OUR_SECONDS, POINTS)
    spans = np.searchsorted(edges, seconds).clip(max=POINTS - 1)
    curve = [
        [round(edges[span], 2), round(np.average(returns[spans == span], weights=counts[spans == span]), 1)]
        for span in np.unique(spans)
    ]
    FOLDER.mkdir(parents=True, exist_ok=True)
    result_file(env, trainer, seed).write_text(json.dumps(result | {"curve": curve}))
    print(f"{env}, {trainer}, seed {seed}: {result['return']:,.0f} after {result['frames']:,} frames")


def publish(results: dict[str, dict[str, list[dict]]]) -> None:
    from matplotlib.figure import Figure

    figure, rows = Figure(figsize=(11, 3.3), layout="constrained"), []
    trainers = list(dict.fromkeys(trainer for _, trainer, _ in JOBS))
    for axes, (env, by_trainer) in zip(figure.subplots(1, len(results)), results.items(), strict=True):
        scores = {name: statistics.median(run["return"] for run in runs) for name, runs in by_trainer.items()}
        best_peer = max(score for name, score in scores.items() if name.startswith(PEER))
        for name, runs in by_trainer.items():
            colour, is_peer = f"C{trainers.index(name)}", name.startswith(PEER)
            for place, each in enumerate(runs):
                axes.plot(
                    *np.array(each["curve"]).T, color=colour, linewidth=1.2, label=None if place else name
                )
                axes.plot(PEER_SECONDS if is_peer else OUR_SECONDS, each["return"], "o", color=colour)
            verdict = ("met" if scores[name] >= best_peer else "**missed**") * (name == "canter auto")
            frames = statistics.median(run["frames"] for run in runs)
            returns = ", ".join(f"{run['return']:,.0f}" for run in runs).replace("-", "−")
            seconds = PEER_SECONDS if is_peer else OUR_SECONDS
            rows.append([env * (name == trainers[0]), name, str(seconds), number(frames), returns, verdict])
        axes.set(title=env, xscale="log", xlabel="CPU seconds")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("return")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(DOCS / "images" / "time-to-score.png", dpi=110)
    header = ["env", "trainer", "seconds", "frames", "return of each seed", "target"]
    fill(DOCS / "auto.md", "time to score", table(header, rows, left=2))


def main(words: list[str]) -> None:
    """With `words`, only the runs whose name has them all."""
    results: dict = {env: {} for env in ENVS}
    for job in JOBS:
        if set(words) <= {job[0], *job[1].split()} and not result_file(*job).exists():
            run(*job)
    if all(result_file(*job).exists() for job in JOBS):
        for env, trainer, seed in JOBS:
            results[env].setdefault(trainer, []).append(
                json.loads(result_file(env, trainer, seed).read_text())
            )
        SUMMARY.write_text(json.dumps(results) + "\n")
        publish(results)


if __name__ == "__main__":
    main(sys.argv[1:])
