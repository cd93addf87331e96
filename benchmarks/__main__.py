"""Times the modules of `benchmarks/groups/` beside their peers, and rewrites the figures in docs/."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import groups, pages


def measure(name: str, only: str, turns: int) -> dict:
    """In a process of its own, so that no module inherits another's heap and threads, or its crash."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "result.json")
        status = subprocess.call([sys.executable, "-m", "benchmarks.measure", name, file, only, str(turns)])
        if not file.exists():
            return {"tables": [], "failures": [f"{name}: its process ended with status {status}"]}
        return json.loads(file.read_text())


def main(words: list[str] | None = None) -> int:
    names = groups.names()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("modules", nargs="*", metavar="GROUP", help=f"any of {', '.join(names)}; default all")
    parser.add_argument(
        "--only", metavar="TEXT", help="time the rows whose name holds TEXT, and store nothing"
    )
    parser.add_argument("--turns", type=int, default=0, metavar="N", help="seeds of each whole training")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.modules) - set(names):
        parser.error(f"no group {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    if arguments.turns < 0:
        parser.error("--turns must be positive")
    results, failures = pages.load(), []
    for name in arguments.modules or names:
        start = time.perf_counter()
        result = measure(name, arguments.only or "", arguments.turns)
        print(*pages.details(result["tables"]), f"{name} took {time.perf_counter() - start:.0f} s.", sep="\n")
        sys.stdout.flush()
        if result["failures"]:  # What was stored for it stays, with its own date.
            failures += result["failures"]
        elif not result["tables"]:
            print(f"{name} had nothing to time beside a peer here.", file=sys.stderr)
        elif arguments.only is None:
            results[name] = result
            pages.publish({each: results[each] for each in names if each in results})
    for failure in failures:
        print(f"Failed, and not stored: {failure}", file=sys.stderr)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
