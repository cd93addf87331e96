"""Tells a change from noise.

One pair of fresh processes gives one sample for a row: the logarithm of its new time over its old time. A few
pairs screen every row. Only new pairs judge the suspects, so the luck that made a row suspect cannot also mark
it, and the correction is for the suspects alone.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from scipy.special import stdtrit

THRESHOLD = 0.05
RISK = 0.05  # That a comparison marks any row whose true change is within the threshold.
SCREENING_PAIRS = 3
LOOKS = (4, 6, 8, 12)  # The numbers of new pairs after which a suspect may be marked.

_BAR = math.log1p(THRESHOLD)

# Given rows and whether they are suspects, a new pair's samples. A row that failed is left out.
Pair = Callable[[list[str], bool], dict[str, float]]


class Change(NamedTuple):
    """Ratios of the new time to the old."""

    ratio: float
    low: float
    high: float
    pairs: int
    verdict: str = ""  # Or "improved", "worsened", "undecided".


def judge(rows: Sequence[str], pair: Pair) -> dict[str, Change]:
    """The change of each row that never failed."""
    samples: dict[str, list[float]] = {row: [] for row in rows}

    def sample(chosen: Sequence[str], suspect: bool) -> list[str]:
        found = pair(list(chosen), suspect) if chosen else {}
        for row in chosen:
            if row in found:
                samples[row].append(found[row])
            else:
                del samples[row]
        return list(found)

    for _ in range(SCREENING_PAIRS):
        sample(list(samples), False)
    suspects = [row for row, values in samples.items() if abs(statistics.median(values)) > _BAR]
    risk = RISK / len(LOOKS) / max(len(suspects), 1)  # Bonferroni's correction.
    marked = {}
    for count in range(1, LOOKS[-1] + 1):
        for row in sample(suspects, True):
            fresh = samples[row][SCREENING_PAIRS:]
            if count in LOOKS and (verdict := _verdict(change := interval(fresh, risk))):
                marked[row] = change._replace(verdict=verdict)
        # Giving up on a row can lose a mark but never make one, so it costs none of the risk.
        suspects = [
            row
            for row in suspects
            if row in samples and row not in marked and _promising(samples[row][SCREENING_PAIRS:])
        ]
    return {
        row: marked.get(row) or interval(values, RISK)._replace(verdict="undecided" * (row in suspects))
        for row, values in samples.items()
    }


def interval(samples: list[float], risk: float) -> Change:
    """Student's two-sided interval."""
    count, mean = len(samples), statistics.fmean(samples)
    margin = stdtrit(count - 1, 1 - risk / 2) * statistics.stdev(samples) / math.sqrt(count)
    return Change(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin), count)


def _verdict(change: Change) -> str:
    if change.low > 1 + THRESHOLD:
        return "worsened"
    return "improved" if change.high < 1 / (1 + THRESHOLD) else ""


def _promising(fresh: list[float]) -> bool:
    return len(fresh) < 2 or abs(statistics.fmean(fresh)) > _BAR
