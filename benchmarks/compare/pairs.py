"""Two fresh processes that take short turns at each row, so that the machine's drift reaches both alike."""

import contextlib
import json
import math
import os
import random
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

SIDES = ("base", "head")
_LOOP_SECONDS, _LOOPS = 5e-4, 3  # Most loops this short pass without being interrupted.
# The rows of a pair share these seconds on each side, so a few suspects get a long look.
_PAIR_SECONDS, _MOST_ROW_SECONDS = 2.0, 0.4


class Side:
    """A worker whose `canter` and `benchmarks` are those under `root`, as are its own children's."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._start()

    def _start(self) -> None:
        # One thread, since an idle pool spins through the other side's turn.
        variables = {f"{pool}_NUM_THREADS": "1" for pool in ("OMP", "OPENBLAS", "MKL")}
        variables |= {"PYTHONPATH": os.pathsep.join(map(str, (self._root / "src", self._root)))}
        variables |= {"PYTHONHASHSEED": "random", "NUMBA_CACHE_DIR": ""}
        command = [sys.executable, "-P", Path(__file__).with_name("worker.py"), self._root]
        self._process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | variables, bufsize=0
        )

    def send(self, *message: object) -> None:
        with contextlib.suppress(OSError):  # `receive` finds that it has died.
            self._process.stdin.write(json.dumps(message).encode() + b"\n")

    def receive(self) -> dict:
        line = b""
        while not line.endswith(b"\n"):
            if not (more := self._process.stdout.read(1 << 16)):
                self.close()
                status = self._process.returncode
                self._start()
                return {"error": f"its process ended with status {status}"}
            line += more
        return json.loads(line)

    def close(self) -> None:
        self._process.stdin.close()
        self._process.wait()
        self._process.stdout.close()


class RowError(Exception):
    """Its argument maps each side that failed to its error."""


def ask(sides: dict[str, Side], *message: object) -> dict[str, Any]:
    """All these sides work at once."""
    for side in sides.values():
        side.send(*message)
    answers = {name: side.receive() for name, side in sides.items()}
    if errors := {name: answer["error"] for name, answer in answers.items() if "error" in answer}:
        raise RowError(errors)
    return {name: answer["value"] for name, answer in answers.items()}


class Pairs:
    """Call it to time rows in a new pair. It keeps every loop's seconds, and every failure."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.count = folder, 0
        self.seconds: dict[tuple[str, str], list[float]] = defaultdict(list)  # By row and side.
        self.failures: dict[str, dict[str, str]] = {}

    def __call__(self, rows: list[str], suspect: bool) -> dict[str, float]:
        self.count += 1
        print(f"Pair {self.count}: {len(rows)} {'suspect ' * suspect}rows", file=sys.stderr)
        samples, budget = {}, min(_PAIR_SECONDS / len(rows), _MOST_ROW_SECONDS)
        with contextlib.ExitStack() as stack:
            order = random.sample(SIDES, 2)
            sides = {
                name: stack.enter_context(contextlib.closing(Side(self._folder / name))) for name in order
            }
            for row in rows:
                try:
                    try:
                        samples[row] = self._sample(sides, row, budget, fewest=4 if suspect else 2)
                    finally:
                        ask(sides, "close")
                except RowError as error:
                    self.failures[row] = error.args[0]
                    samples.pop(row, None)
        return samples

    def _sample(self, sides: dict[str, Side], row: str, budget: float, fewest: int) -> float:
        """The median over turns of the log ratio of each side's best loop, since noise only ever adds time."""
        rough, units = max(ask(sides, "open", row).values())
        calls, loops = math.ceil(_LOOP_SECONDS / rough), _LOOPS if rough < 4 * _LOOP_SECONDS else 1
        order, logs = list(sides), []
        for _ in range(max(fewest, round(budget / (loops * calls * rough)))):
            order.reverse()
            times = {name: ask({name: sides[name]}, "time", loops, calls)[name] for name in order}
            for name in order:
                self.seconds[row, name] += [seconds / units for seconds in times[name]]
            logs.append(math.log(min(times["head"]) / min(times["base"])))
        return statistics.median(logs)
