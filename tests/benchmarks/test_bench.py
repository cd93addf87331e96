"""`make bench`: the harness, the store and the pages."""

import importlib
import json
import shutil
import sys
import types

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import groups, harness, measure, pages
from benchmarks.groups import estimators, losses, replay, training
from benchmarks.harness import Group, Workload


@pytest.fixture
def clock(monkeypatch):
    """Work that is queued takes time only when its device is waited for."""
    clock = types.SimpleNamespace(now=0.0, queued=0.0)

    def synchronize():
        clock.now, clock.queued = clock.now + clock.queued, 0.0

    monkeypatch.setattr(harness, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(harness.gc, "collect", lambda: 0)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    return clock


@pytest.fixture
def docs(tmp_path, monkeypatch):
    (tmp_path / "images").mkdir()
    for page in ("performance.md", "measurements.md"):
        shutil.copy(pages.DOCS / page, tmp_path)
    monkeypatch.setattr(pages, "DOCS", tmp_path)
    monkeypatch.setattr(pages, "RESULTS", tmp_path / "results.json")
    return tmp_path


def result(name, target, ratios, row_target=None):
    rows = [{"name": f"row {r}", "ours": 1e-6, "theirs": r * 1e-6, "target": row_target} for r in ratios]
    table = {
        "kind": "parts",
        "name": name,
        "peer": "torchrl",
        "device": "cpu",
        "target": target,
        "rows": rows,
    }
    facts = {"date": "2026-01-02", "hardware": "an abacus", "versions": {"torch": "2.11"}, "failures": []}
    return facts | {"tables": [table | {"threads": 1, "turns": 7}]}


def test_the_clock_waits_for_the_device_and_a_failed_group_stops_no_other(clock):
    def setup(library):
        yield lambda: setattr(clock, "queued", clock.queued + {"canter": 2.0, "other": 6.0}[library])

    rows = [Workload("row", setup, units=2, target=5), Workload("left out", setup)]
    both = [Group(peer, 1, rows, peer, turn_seconds=0, device="cuda", threads=2) for peer in ("bad", "other")]
    before = torch.get_num_threads()
    found = measure.measure(both, "row", 0)
    assert found["failures"] == ["bad: KeyError('bad')"]
    (table,) = found["tables"]
    assert table["rows"] == [{"name": "row", "ours": 1.0, "theirs": 3.0, "target": 5}]
    assert (table["threads"], torch.get_num_threads()) == (2, before)
    assert torch.__version__.startswith(found["versions"]["torch"])


def test_a_module_with_a_launcher_is_measured_only_through_it(tmp_path, monkeypatch):
    note = "import sys; open(sys.argv[5], 'w').write(' '.join(sys.argv[2:5] + sys.argv[-1:]))"
    module = types.SimpleNamespace(LAUNCHER=[sys.executable, "-c", note])
    monkeypatch.setitem(sys.modules, "benchmarks.groups.toy", module)
    assert measure.main("toy", str(tmp_path / "out"), "", "0") == 0
    assert (tmp_path / "out").read_text() == "-m benchmarks.measure toy launched"


def test_a_run_replaces_only_the_groups_that_it_measured(docs, monkeypatch, capsys):
    monkeypatch.setattr(pages, "_chart", lambda scores, file: None)
    monkeypatch.setattr(command, "measure", lambda name, only, turns: results[name])
    page = docs / "performance.md"
    page.write_text(page.read_text("utf-8") + "Prose stays.\n", "utf-8")
    results = {
        "envs": result("light", 10, [4, 16]),
        "replay": result("rings", 6, [7]),
        "losses": result("a", 1, [2]),
    }
    assert command.main(list(results)) == 0
    results |= {"replay": {"tables": [], "failures": ["it broke"]}, "losses": result("own", None, [2, 4], 3)}
    assert command.main(["replay", "losses"]) == 1
    assert "it broke" in capsys.readouterr().err
    results["envs"] = result("partial", 1, [1])
    assert command.main(["envs", "--only", "row"]) == 0

    text = page.read_text("utf-8")
    assert (
        "| light | TorchRL | **8×, missed** | 10× | 4× |\n"
        "| own: row 2 | TorchRL | **2×, missed** | 3× |  |\n"
        "| own: row 4 | TorchRL | **4×** | 3× |  |\n"
        "| rings | TorchRL | **7×** | 6× | 7× |\n\n<!-- end of parts -->"
    ) in text
    assert "| envs, losses, replay | 2026-01-02 | an abacus | torch 2.11 |" in text
    assert text.endswith("Prose stays.\n")
    assert "| row 16 | 1 µs | 16 µs | 16× |  |" in (docs / "measurements.md").read_text("utf-8")


@pytest.mark.slow
def test_training_is_tabled_and_charted_with_its_turns(docs, monkeypatch):
    def train(self, trainer, seed, threads, share):
        rate = {"stable_baselines3": 100 / threads, "rejax": 200, "sbx": 150}.get(trainer, 200 + 20 * seed)
        return {"rate": rate, "process": 9.0, "return": -150.0 - seed}

    monkeypatch.setattr(training.Race, "_train", train)
    pages.publish({"training": measure.measure(training.GROUPS, "sac", 2)})
    text = (docs / "performance.md").read_text("utf-8")
    assert (
        "| SAC 256 × 256, Pendulum, 6,000 frames | Stable-Baselines3, 1 thread(s) | 100 |  | 0.5× |" in text
    )
    assert "Gymnasium's env | 210 | **2.1×, missed** (target 2.5×) | 1.05× | −150, −151 | 9.0 s |" in text
    assert "|  | SBX | 150 | 1.5× | 0.75× |" in text
    chart = (docs / "images" / "performance.svg").read_text("utf-8")
    assert "on the compiled env / Rejax" in chart
    assert "target missed" in chart


def test_results_of_another_format_are_left_alone(docs):
    pages.RESULTS.write_text(json.dumps({"format": 99}))
    with pytest.raises(SystemExit, match="not of format 1"):
        command.main(["envs"])


@pytest.mark.slow
def test_workloads_put_their_tensors_on_the_device():
    (call,) = estimators.estimator("GAE", 2, 4, "meta", tensor_gamma=True).setup("canter")
    assert call()[0].is_meta
    assert (
        replay.make_buffer("canter", "tensor", "random", 10, replay.images, "meta").sample()["state"].is_meta
    )


@pytest.mark.slow
# TD3 and CQL read their bounds, which a meta tensor does not have.
@pytest.mark.parametrize("name", sorted({*losses.OFF_POLICY, *losses.ON_POLICY} - {"TD3Loss", "CQLLoss"}))
def test_losses_are_put_on_the_device(name):
    (call,) = losses.workload(name, False, None, "meta").setup("canter")
    assert all(term.is_meta for term in call().values())


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(groups.names()) - {"ray", "training"}))
def test_every_quick_row_runs_under_a_name_of_its_own(name):
    tables = importlib.import_module(f"benchmarks.groups.{name}").GROUPS
    rows = {id(row): row for group in tables if group.device == "cpu" for row in group.workloads}.values()
    assert len({row.name for row in rows}) == len(rows)
    for row in rows:
        for call in row.setup("canter") if row.quick else ():
            call()
