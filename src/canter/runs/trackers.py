"""Sends a run's settings and metrics to TensorBoard, W&B or MLflow, each through its own client."""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from canter.core.errors import import_extra

_PROJECT = "canter"  # Unless the client's own environment variable names another.
_LONGEST_PARAMETER = 6000  # MLflow's limit.


class Tracker(Protocol):
    id: str | None  # With which a resumed run goes on in the same record.

    def describe(self, settings: Mapping[str, Any]) -> None: ...

    def log(self, figures: Mapping[str, Any], step: int | None) -> None: ...

    def close(self, has_failed: bool = False) -> None: ...


class TensorBoard:
    """From `first_step` on, it replaces what an earlier writer has left in the folder."""

    id: str | None = None

    def __init__(self, folder: Path, first_step: int | None = None) -> None:
        import_extra("tensorboard", "tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        self.client = SummaryWriter(folder, purge_step=first_step)

    def describe(self, settings: Mapping[str, Any]) -> None:
        self.client.add_text("settings", "\n".join(f"    {name} = {each}" for name, each in settings.items()))

    def log(self, figures: Mapping[str, Any], step: int | None) -> None:
        for name, value in figures.items():
            self.client.add_scalar(name, value, step)

    def close(self, has_failed: bool = False) -> None:
        self.client.close()


class WandB:
    """`options` go to `wandb.init`."""

    def __init__(self, folder: Path, name: str, id: str | None = None, **options: Any) -> None:
        wandb = import_extra("wandb", "wandb")
        defaults = {
            "project": os.environ.get("WANDB_PROJECT", _PROJECT),
            "resume": id and "allow",
            "reinit": "create_new",  # The calling program may have a run of its own.
            "settings": {"console": "off"},  # It would take over the streams that the progress bar draws on.
        }
        self.client = wandb.init(dir=str(folder), name=name, id=id, **defaults | options)
        self.id: str | None = self.client.id

    def describe(self, settings: Mapping[str, Any]) -> None:
        self.client.config.update(dict(settings), allow_val_change=True)

    def log(self, figures: Mapping[str, Any], step: int | None) -> None:
        self.client.log(dict(figures), step=step)

    def close(self, has_failed: bool = False) -> None:
        self.client.finish(exit_code=int(has_failed))


class MLflow:
    def __init__(self, name: str, id: str | None = None) -> None:
        self._mlflow = mlflow = import_extra("mlflow", "mlflow")
        self.client = client = mlflow.MlflowClient()
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        known = client.get_experiment_by_name(title)
        experiment = known.experiment_id if known else client.create_experiment(title)
        earlier = id and client.search_runs([experiment], f"attributes.run_id = '{id}'")
        self._run = earlier[0] if earlier else client.create_run(experiment, run_name=name)
        self.id: str | None = self._run.info.run_id

    def describe(self, settings: Mapping[str, Any]) -> None:
        parameters = [
            self._mlflow.entities.Param(name, str(value)[:_LONGEST_PARAMETER])
            for name, value in settings.items()
            if name not in self._run.data.params  # MLflow lets none be changed.
        ]
        self.client.log_batch(self.id, params=parameters)

    def log(self, figures: Mapping[str, Any], step: int | None) -> None:
        now = round(1000 * time.time())
        metrics = [
            self._mlflow.entities.Metric(re.sub(r"[^\w./ -]", "_", name), value, now, step or 0)
            for name, value in figures.items()
        ]
        self.client.log_batch(self.id, metrics=metrics)

    def close(self, has_failed: bool = False) -> None:
        self.client.set_terminated(self.id, "FAILED" if has_failed else "FINISHED")
