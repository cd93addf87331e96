"""Whole comparisons in a toy repository, whose clock moves only when its `canter` works."""

import subprocess

import pytest

from benchmarks.compare import pairs, trees
from benchmarks.compare.__main__ import compare

LIBRARY = """
import timeit

now = 0.0
Timer = timeit.Timer
timeit.Timer = lambda call="pass", timer=None: Timer(call, timer=lambda: now)
COSTS = {costs}

def work(name):
    global now
    now += COSTS[name]

def where():
    return __file__
"""
GROUP = """
import multiprocessing, os, types
from concurrent.futures import ProcessPoolExecutor
import canter

def row(name):
    def setup(library):
        print("Not an answer.")
        if name == "crashes" and name not in canter.COSTS:
            os._exit(7)
        if name == "spawns":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                raise RuntimeError(pool.submit(canter.where).result().split(os.sep)[-4])
        yield lambda: canter.work(name)

    return types.SimpleNamespace(name=name, setup=setup, units=2, quick=name != "lengthy")

GROUPS = [types.SimpleNamespace(workloads=[row(name) for name in {names}])]
"""


def lay_out(root, costs, names):
    files = {
        "src/canter/__init__.py": LIBRARY.format(costs=costs),
        "benchmarks/__init__.py": "",
        "benchmarks/groups/__init__.py": "",
        "benchmarks/groups/toy.py": GROUP.format(names=names),
        "benchmarks/groups/ray.py": "raise SystemExit('A comparison must not import this.')",
        ".gitignore": "/build/",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def commit(root, costs, names):
    lay_out(root, costs, names)
    author = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Base"]):
        subprocess.run(["git", "-C", root, *words], check=True)


@pytest.fixture(autouse=True)
def _few_turns(monkeypatch):
    monkeypatch.setattr(pairs, "_PAIR_SECONDS", 0)


def test_the_report_tells_what_became_of_each_row(tmp_path):
    both = ["crashes", "spawns", "same", "slower", "faster", "breaks", "lengthy"]
    commit(tmp_path, dict.fromkeys([*both, "old"], 0.004), [*both, "old"])
    costs = {"same": 0.004, "slower": 0.005, "faster": 0.002, "new": 0.004, "lengthy": 1}
    lay_out(tmp_path, costs, [*both, "new"])
    (tmp_path / "benchmarks/groups/untracked.py").write_text("import missing")

    comparison = compare(tmp_path, "HEAD", [])
    assert comparison.failures == {
        "untracked": {"head": "ModuleNotFoundError: No module named 'missing'"},
        "toy: crashes": {"head": "its process ended with status 7"},
        "toy: spawns": {"base": "RuntimeError: base", "head": "RuntimeError: head"},
        "toy: breaks": {"head": "KeyError: 'breaks'"},
    }
    report = comparison.markdown()
    assert "3 compared: 1 improved, 1 worsened, 0 undecided, 1 added, 1 removed, 4 failed." in report
    assert (
        "| `toy: slower` | 2 ms | 2 ms | 500 | 2.5 ms | 2.5 ms | 400 | **+25.0%, worsened** | +25.0% to +25.0% | 4 |"
        in report
    )
    assert "**−50.0%, improved**" in report
    assert "### Added\n\n- `toy: new`\n\n### Removed\n\n- `toy: old`\n" in report
    assert "- `toy: breaks`, on head: `KeyError: 'breaks'`" in report


@pytest.mark.slow
def test_a_group_that_is_named_has_its_slow_rows_timed(tmp_path):
    commit(tmp_path, {"lengthy": 1}, ["lengthy"])
    assert compare(tmp_path, "HEAD", ["toy"]).changes == {"toy: lengthy": (1, 1, 1, 3, "")}


@pytest.mark.parametrize(
    ("revision", "groups", "message"),
    [("nowhere", [], "no revision 'nowhere'"), ("HEAD", ["ray"], "Cannot compare ray; choose from all, toy")],
)
def test_bad_arguments_are_refused(tmp_path, revision, groups, message):
    commit(tmp_path, {}, [])
    with pytest.raises(SystemExit, match=message):
        compare(tmp_path, revision, groups)


def test_a_side_refuses_a_canter_from_elsewhere(tmp_path, capfd):
    side = pairs.Side(tmp_path)
    with pytest.raises(pairs.RowError):
        pairs.ask({"head": side}, "close")
    side.close()
    assert "canter would not come from" in capfd.readouterr().err


def test_only_unchanged_files_keep_their_caches(tmp_path):
    trees.write(tmp_path, {"kept.py": b"1", "edited.py": b"1", "gone.py": b"1"})
    (tmp_path / "__pycache__").mkdir()
    for name in ("kept", "edited", "gone"):
        (tmp_path / "__pycache__" / f"{name}.kernel.nbi").touch()
    trees.write(tmp_path, {"kept.py": b"1", "edited.py": b"2"})
    left = {path.name: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert left == {"kept.py": b"1", "edited.py": b"2", "kept.kernel.nbi": b""}
