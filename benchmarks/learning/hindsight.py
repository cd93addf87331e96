"""Goal envs with and without `--her`: `python -m benchmarks.learning.hindsight`. A finished run is only read."""

from pathlib import Path

import canter
from benchmarks.markdown import fill, table

FOLDER = Path("runs/learning/hindsight")
DOCS = Path(__file__).parents[2] / "docs"
SEEDS, EPISODES = (0, 1, 2), 100
# Each task's algorithm, env, settings and figure of success.
TASKS = {
    "bit-flipping": (
        "dqn",
        "examples.bit_flipping:BitFlipping",
        {"frames": 30_000, "hidden": [128, 128], "num_envs": 4, "n_step": 1, "normalize_rewards": False},
        "success_rate",
    ),
    "point-maze": (
        "sac",
        "gymnasium_robotics:PointMaze_Medium-v3",
        {"frames": 60_000, "env_args": {"continuing_task": False}, "alpha": 0.01, "normalize_rewards": False},
        "info/success",
    ),
}


def main() -> None:
    rows = []
    for name, (algorithm, env, settings, figure) in TASKS.items():
        cells = []
        for her in (True, False):
            out = FOLDER / name / ("with" if her else "without")
            if not out.exists():
                common = {"threads": 1, "eval_episodes": EPISODES, "log_every": settings["frames"] // 20}
                canter.train(algorithm, env, her=her, seeds=SEEDS, out=out, **settings, **common)
            cells.append(
                "; ".join(f"{canter.load(out / f'seed-{seed}').summary[figure]:.0%}" for seed in SEEDS)
            )
        rows.append([env, algorithm, f"{settings['frames']:,}", *cells])
        canter.plot(FOLDER / name, DOCS / "images" / f"her-{name}.png", metric=figure)
    header = ["env", "algorithm", "frames", "success with `--her`", "without"]
    fill(DOCS / "goals.md", "hindsight", table(header, rows))


if __name__ == "__main__":
    main()
