"""`--track`. The real clients run offline."""

import json
import sys
import threading
import types

import pytest

import canter
from tests.runs.applied import CORRIDOR, TINY, assert_same_run, rows_of, until


def fake_wandb(monkeypatch, init):
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=init))


def client(log):
    config = types.SimpleNamespace(update=lambda *_, **__: None)
    return types.SimpleNamespace(id="first", config=config, log=log, finish=lambda exit_code: None)


def fail(*_, **__):
    raise SystemExit("no route")


@pytest.mark.parametrize("init", [fail, lambda **_: client(fail)], ids=["to start", "to log"])
def test_a_tracker_that_fails_changes_nothing_and_is_named_once(train, monkeypatch, init):
    fake_wandb(monkeypatch, init)
    with pytest.warns(UserWarning, match=r"Tracking with wandb failed \(SystemExit: no route") as caught:
        tracked = train("a2c", CORRIDOR, **TINY, track="wandb")
    assert len(caught) == 1
    assert_same_run(tracked.run, train("a2c", CORRIDOR, **TINY).run)


def test_a_tracker_that_hangs_is_given_up(train, monkeypatch):
    released = threading.Event()
    fake_wandb(monkeypatch, lambda **_: client(lambda *_, **__: released.wait()))
    monkeypatch.setattr("canter.runs.tracking._SECONDS_OF_SILENCE", 0.05)
    with pytest.warns(UserWarning, match="has not answered"):
        assert train("a2c", CORRIDOR, **TINY, track="wandb").summary["frames"] == 256
    released.set()


def test_a_missing_client_is_named_before_training(train, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(canter.UsageError, match="'mlflow' extra"):
        train("a2c", CORRIDOR, track="mlflow")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_mlflow_gets_the_settings_and_every_row_in_one_run(train, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow")
    part = train(
        "a2c",
        CORRIDOR,
        **TINY,
        track="mlflow",
        callback=lambda row: row.update({"a:b": 1}) or row["frames"] < 96,
    )
    agent, tracker = canter.resume(part, frames=320, progress=False), mlflow.MlflowClient()
    (run,) = tracker.search_runs([tracker.get_experiment_by_name("canter").experiment_id])
    assert (run.data.params["algorithm"], run.data.params["hidden"], run.info.status) == (
        "a2c",
        "[8]",
        "FINISHED",
    )
    assert (run.data.metrics["a_b"], run.data.metrics["final_return"]) == (1, agent.summary["return"])
    history = tracker.get_metric_history(run.info.run_id, "success_rate")
    assert sorted((each.step, each.value) for each in history) == [
        (row["frames"], row["success_rate"]) for row in rows_of(agent.run)
    ]


@pytest.mark.slow
def test_wandb_gets_every_row_under_one_id(train, recwarn):
    pytest.importorskip("wandb")
    agent = canter.resume(train("a2c", CORRIDOR, **TINY, track="wandb", callback=until(96)), progress=False)
    assert not [each for each in recwarn if "Tracking" in str(each.message)]
    files = sorted(agent.run.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {
        f"run-{json.loads((agent.run / 'wandb.json').read_text())['id']}.wandb"
    }
    written = b"".join(file.read_bytes() for file in files)
    assert b"rollout_steps" in written
    assert all(repr(row["loss_critic"])[:10].encode() in written for row in rows_of(agent.run))
