"""One run of one row. A run that was stopped goes on from its checkpoint, and a finished one is only read."""

import hashlib
import json
import os
import re
import statistics
import time
from pathlib import Path

import gymnasium

import canter
from benchmarks.learning.rows import DATASET, DATASET_ENV, Row
from canter.runs.config import presets
from canter.sources.envs.evaluation import LONGEST_EPISODE

FOLDER = Path("runs/learning")
EPISODES = 100
EVALUATION_SEED = 1000  # Plus the run's seed.

os.environ["MINARI_DATASETS_PATH"] = str(FOLDER.resolve() / "datasets")


def row_folder(row: Row) -> Path:
    """Named after the row's settings too, so that a changed preset is run again."""
    env = DATASET_ENV if row.env.startswith("minari:") else row.env
    preset = presets(row.algorithm).get(env) if row.table == "presets" else None
    digest = hashlib.sha256(repr((row.settings, preset)).encode()).hexdigest()[:6]
    return FOLDER / re.sub(r"[^\w.-]+", "-", f"{row.name} {digest}")


def make_dataset() -> None:
    from benchmarks import pendulum_dataset

    if not (FOLDER / "datasets" / DATASET).exists():
        pendulum_dataset.make_dataset(DATASET)


def run_job(job: tuple[Row, int]) -> tuple[Row, int, dict]:
    row, seed = job
    run = row_folder(row) / f"seed-{seed}"
    result_file = run.with_suffix(".json")
    result = json.loads(result_file.read_text()) if result_file.exists() else {"seconds": 0.0}
    if "return" in result:
        return row, seed, result
    run.parent.mkdir(parents=True, exist_ok=True)
    start = time.process_time()
    try:
        if (run / "config.toml").exists():
            agent = canter.resume(run, progress=False)
        else:
            agent = canter.train(row.algorithm, row.env, out=run, seed=seed, progress=False, **row.settings)
    finally:
        result["seconds"] = round(result["seconds"] + time.process_time() - start, 1)
        result_file.write_text(json.dumps(result))
    score = agent.summary["return"]  # Of 20 episodes, which is what auto's targets are for.
    if row.table != "auto":
        score = canter.evaluate(agent, episodes=EPISODES, seed=EVALUATION_SEED + seed)["return"]
    result |= {
        "return": round(score, 2),
        "frames": agent.summary["frames"],
        "updates": agent.summary["updates"],
    }
    if (baseline := _baseline(row, seed)) is not None:
        result["baseline"] = round(baseline, 2)
    result_file.write_text(json.dumps(result))
    return row, seed, result


def _baseline(row: Row, seed: int) -> float | None:
    """What behaviour cloning gets from the same dataset, or random actions in the same env."""
    if row.env.startswith("minari:"):
        from benchmarks import pendulum_dataset

        known = FOLDER / f"cloning-{seed}.json"  # Both offline rows need it.
        if not known.exists():
            known.write_text(json.dumps(pendulum_dataset.behaviour_cloning_return(DATASET, seed)))
        return json.loads(known.read_text())
    if row.table != "defaults":
        return None
    with gymnasium.make(row.env) as env:
        env.action_space.seed(seed)
        return statistics.fmean(_random_episode(env, EVALUATION_SEED + index) for index in range(EPISODES))


def _random_episode(env: gymnasium.Env, seed: int) -> float:
    env.reset(seed=seed)
    total = 0.0
    for _ in range(LONGEST_EPISODE):
        _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        total += float(reward)
        if terminated or truncated:
            break
    return total
