"""The statistics of a comparison, on simulated noise."""

import math

import numpy as np
import pytest
from scipy import stats

from benchmarks.compare import verdicts

MARKS = ("improved", "worsened")


def simulate(ratios, noise):
    """Judge rows of these true ratios. `noise(count)` is what a pair of processes adds to their logarithms."""
    truth = {str(row): math.log(ratio) for row, ratio in enumerate(ratios)}

    def pair(rows, suspect):
        return {row: truth[row] + error for row, error in zip(rows, noise(len(rows)).tolist(), strict=True)}

    return [change.verdict for change in verdicts.judge(list(truth), pair).values()]


def test_the_interval_is_students():
    samples = [0.21, 0.26, 0.19, 0.3, 0.22]
    expected = np.exp(stats.ttest_1samp(samples, 0).confidence_interval(0.99))
    change = verdicts.interval(samples, 0.01)
    assert (change.low, change.high) == pytest.approx(expected)
    assert change.ratio == pytest.approx(math.exp(np.mean(samples)))


def test_rows_right_at_the_threshold_are_marked_within_the_stated_risk():
    rng, ratios = np.random.default_rng(0), [1.05, 1 / 1.05] * 5
    runs = [simulate(ratios, lambda count: rng.normal(0, 0.05, count)) for _ in range(200)]
    assert np.mean([any(verdict in MARKS for verdict in run) for run in runs]) <= verdicts.RISK


@pytest.mark.parametrize(("spread", "rows", "comparisons"), [(0.03, 190, 10), (0.3, 10, 100)])
def test_heavy_tailed_noise_is_marked_within_the_stated_risk(spread, rows, comparisons):
    rng = np.random.default_rng(0)
    runs = [simulate([1] * rows, lambda count: spread * rng.standard_t(3, count)) for _ in range(comparisons)]
    assert np.mean([any(verdict in MARKS for verdict in run) for run in runs]) <= verdicts.RISK


def test_a_change_of_a_quarter_is_marked_among_many_rows():
    rng = np.random.default_rng(0)
    for _ in range(10):
        found = simulate([1.25, 0.8] + [1] * 188, lambda count: rng.normal(0, 0.06, count))
        assert found[:2] == ["worsened", "improved"]
        assert not set(MARKS) & set(found[2:])


def test_screening_alone_marks_nothing():
    changes = verdicts.judge(["lucky"], lambda rows, suspect: {"lucky": 0.0 if suspect else 0.5})
    assert changes["lucky"].verdict == ""


def test_only_suspects_are_timed_again_and_a_failed_row_is_dropped():
    asked = []

    def pair(rows, suspect):
        asked.append(rows)
        logs = {"same": 0.0, "slower": 0.2, "noisy": 0.2 + 0.8 * (-1) ** len(asked) * suspect, "breaks": 0.2}
        return {row: logs[row] for row in rows if not (suspect and row == "breaks")}

    changes = verdicts.judge(["same", "slower", "noisy", "breaks"], pair)
    found = {row: (change.verdict, change.pairs) for row, change in changes.items()}
    assert found == {"same": ("", 3), "slower": ("worsened", 4), "noisy": ("undecided", 15)}
    assert asked[3:5] == [["slower", "noisy", "breaks"], ["slower", "noisy"]]
