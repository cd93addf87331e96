import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

from canter.cli import main
from canter.core.errors import UsageError
from canter.runs.catalogue import algorithm_class
from canter.runs.config import RunConfig
from canter.runs.folder import RunFolder
from canter.runs.reports.curves import interquartile_mean, learning_curves, summary


@pytest.fixture
def run(tmp_path):
    """Writes a run that logged these values, ten frames apart. None is a row without the figure."""

    def write(name, values, algorithm="ppo", env="CartPole-v1", metric="return", **settings):
        folder = RunFolder(tmp_path / name)
        folder.create(RunConfig(algorithm, env, algorithm_class(algorithm).Settings(**settings)))
        for index, value in enumerate(values, 1):
            folder.append_metrics(
                {"frames": 10 * index, "seconds": index / 2} | ({} if value is None else {metric: value})
            )
        return folder.path

    return write


@pytest.mark.parametrize("count", range(1, 14))
def test_the_interquartile_mean_is_scipys(count):
    values = np.random.default_rng(count).standard_cauchy((5, count))
    np.testing.assert_allclose(interquartile_mean(values), stats.trim_mean(values, 0.25, axis=1))


def test_the_band_is_scipys_bootstrap_interval():
    values = np.random.default_rng(0).normal(size=20)
    _, _, low, high, _ = summary([np.array([[1.0, value]]) for value in values])
    expected = stats.bootstrap(
        [values], lambda v, axis: stats.trim_mean(v, 0.25, axis), method="percentile", rng=0
    )
    assert (low[0], high[0]) == pytest.approx(expected.confidence_interval, abs=0.04)


def test_seeds_form_one_curve_and_labels_show_what_differs(run, tmp_path):
    for seed, value in enumerate([0, 2, 4, 1000]):
        run(f"slow/seed-{seed}", [value], seed=seed, lr=1e-4, threads=seed + 1)
    run("fast", [1], lr=0.01)
    run("other", [1], "a2c")
    curves = learning_curves([tmp_path, tmp_path / "slow"], "frames", None)
    assert [(c.label, c.runs[0], c.middle[0]) for c in curves] == [
        ("ppo, lr=0.01", 1, 1),
        ("a2c", 1, 1),
        ("ppo, lr=0.0001", 4, 3),
    ]


def test_a_shorter_run_is_not_extended(run):
    (curve,) = learning_curves([run("a", [1, None]), run("b", [3, 5, 7], seed=1)], "seconds", None)
    assert (curve.x.tolist(), curve.middle.tolist(), curve.runs.tolist()) == (
        [0.5, 1, 1.5],
        [2, 3, 7],
        [2, 2, 1],
    )


def test_many_rows_are_averaged(run):
    _, middle, *_ = summary([np.stack([np.arange(4000.0), np.arange(4000) % 2], 1)])
    assert middle == pytest.approx(0.5)


def test_runs_that_are_still_being_written(run):
    paths = [run("a", [1, 2]), run("b", [], seed=1)]
    with (paths[0] / "metrics.jsonl").open("a") as file:
        file.write('{"frames": 30, "ret')
    with pytest.warns(UserWarning, match="Left out"):
        assert learning_curves(paths, "frames", None)[0].middle.tolist() == [1, 2]
    with pytest.raises(UsageError, match="logged a row yet"):
        learning_curves(paths[1:], "frames", None)


def test_the_metric_falls_back_to_evaluations_and_a_misspelt_one_gets_the_nearest(run):
    path = run("a", [4], "iql", metric="eval_return")
    assert learning_curves([path], "frames", None)[0].metric == "eval_return"
    with pytest.raises(UsageError, match="Did you mean eval_return"):
        learning_curves([path], "frames", "eval_retrun")


def test_a_missing_extra_is_named_first(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["plot", "no such run"]) == 2
    assert "'plot' extra" in capsys.readouterr().err


def test_the_command_writes_png_and_svg(run, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    runs = [
        str(path) for path in (run("a", [1, 2]), run("b", [2], seed=1), run("c", [5], "sac", "Pendulum-v1"))
    ]
    for name in ("c.png", "c.svg"):
        assert main(["plot", *runs, "--out", str(tmp_path / name)]) == 0
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")
    texts = set(ElementTree.parse(tmp_path / "c.svg").getroot().itertext())
    assert {"CartPole-v1", "Pendulum-v1", "ppo (2 seeds)", "sac", "frames", "return"} <= texts
    assert main(["plot", *runs, "--out", str(tmp_path / "c.jpg")]) == 2
    assert main(["plot", str(tmp_path / "nowhere"), "--out", str(tmp_path / "d.png")]) == 2
    assert "does not exist" in capsys.readouterr().err
