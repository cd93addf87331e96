"""Runs the chosen rows, one run to a core, and rewrites the summary and the tables and curves in docs/."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from benchmarks.learning import jobs, report
from benchmarks.learning.rows import ROWS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument(
        "words",
        nargs="*",
        metavar="WORD",
        help="run the rows whose name has every WORD, as in: dqn Acrobot-v1",
    )
    parser.add_argument("--cores", type=int, default=os.cpu_count(), help="runs at once; default all cores")
    arguments = parser.parse_args()
    rows = [row for row in ROWS if set(arguments.words) <= set(row.name.split())]
    if not rows:
        parser.error("no such row; the rows are:\n" + "\n".join(row.name for row in ROWS))
    if any(row.env.startswith("minari:") for row in rows):
        jobs.make_dataset()

    work = [(row, seed) for row in rows for seed in range(row.seeds)]
    results: dict = {row: [] for row in rows}
    with ProcessPoolExecutor(arguments.cores, multiprocessing.get_context("spawn")) as pool:
        for row, seed, result in pool.map(jobs.run_job, work):
            print(f"{row.name}, seed {seed}: {result['return']} in {result['seconds']} s", flush=True)
            results[row].append(result)
            if len(results[row]) == row.seeds:
                report.record(row, results[row])


if __name__ == "__main__":
    main()
