"""Times the working tree against a git revision, and prints a Markdown report."""

import argparse
import contextlib
import subprocess
import sys
from pathlib import Path

import filelock

from benchmarks.compare import trees
from benchmarks.compare.pairs import Pairs, RowError, Side, ask
from benchmarks.compare.report import Comparison
from benchmarks.compare.verdicts import judge

# One needs a network namespace, and the other minutes for each sample; `updates` stands in for it.
_NEVER = {"__init__", "ray", "training"}


def compare(repository: Path, revision: str, chosen: list[str]) -> Comparison:
    """Both sides run the working tree's workloads, so that an edit to one cannot pass for a change of speed."""
    try:
        commit = trees.git(
            repository, "rev-parse", "--verify", "--quiet", "--short", f"{revision}^{{commit}}"
        )
    except subprocess.CalledProcessError:
        sys.exit(
            f"git knows no revision {revision!r}. Name a branch, tag or commit, and fetch it if need be."
        )
    base, head = trees.committed(repository, commit.decode().strip()), trees.working(repository)
    if unknown := set(chosen) - {"all", *_modules(head)}:
        sys.exit(
            f"Cannot compare {', '.join(sorted(unknown))}; choose from all, {', '.join(_modules(head))}."
        )
    workloads, own = trees.under("benchmarks", head), trees.under("benchmarks", base)
    folder = repository / "build" / "compare"
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        trees.write(folder / "base", trees.under("src", base) | workloads)
        trees.write(folder / "head", trees.under("src", head) | workloads)
        pairs = Pairs(folder)
        known = before = _rows(folder / "head", _modules(head, chosen), pairs.failures)
        if own != workloads:
            trees.write(folder / "listed", trees.under("src", base) | own)
            before = _rows(folder / "listed", _modules(base, chosen), {})
        changes = judge([row for row, quick in known.items() if quick or chosen], pairs)
    added = [row for row in known if row not in before]
    removed = [row for row in before if row not in known and row.partition(":")[0] not in pairs.failures]
    # The base may well lack what a new row times.
    failures = {row: errors for row, errors in pairs.failures.items() if "head" in errors or row not in added}
    return Comparison(commit.decode().strip(), changes, pairs.seconds, failures, added, removed)


def _modules(files: trees.Files, chosen: list[str] | None = None) -> list[str]:
    names = {Path(name).stem for name in trees.under("benchmarks/groups", files) if name.endswith(".py")}
    return sorted(name for name in names - _NEVER if not chosen or {name, "all"} & set(chosen))


def _rows(root: Path, modules: list[str], failures: dict[str, dict[str, str]]) -> dict[str, bool]:
    rows: dict[str, bool] = {}
    if modules:
        with contextlib.closing(Side(root)) as side:
            for module in modules:
                try:
                    rows |= ask({"head": side}, "load", module)["head"]
                except RowError as error:
                    failures[module] = error.args[0]
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("revision")
    parser.add_argument(
        "groups", nargs="*", metavar="GROUP", help="all rows of these; default the quick rows"
    )
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the report here too")
    arguments = parser.parse_args()
    comparison = compare(Path(__file__).resolve().parents[2], arguments.revision, arguments.groups)
    print(report := comparison.markdown())
    if arguments.report:
        arguments.report.write_text(report, "utf-8")
    return any("head" in errors for errors in comparison.failures.values())


if __name__ == "__main__":
    sys.exit(main())
