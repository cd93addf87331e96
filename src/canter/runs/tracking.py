"""Hands a run's rows to its trackers. Each has a thread, so one that fails or hangs never holds up the run."""

import json
import queue
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

from canter.core.atomic import atomic_write
from canter.runs.config import FORMAT, RunConfig
from canter.runs.folder import RunFolder
from canter.runs.trackers import MLflow, TensorBoard, Tracker, WandB

_SECONDS_OF_SILENCE = 30.0  # At the end, after which a tracker is given up.


class Tracking:
    def __init__(self, config: RunConfig | None, folder: RunFolder, frames: int) -> None:
        """Without a `config` nothing is tracked, as on all ranks but the first."""
        self._folder, self._lines = folder.path.absolute(), list[_Line]()
        if config is None:
            return
        settings = {name: list(v) if isinstance(v, tuple) else v for name, v in vars(config.settings).items()}
        self._described = {"algorithm": config.algorithm, "env": config.env} | settings
        for name in dict.fromkeys(["tensorboard"] * config.settings.tensorboard + [*config.settings.track]):
            self._lines.append(_Line(name, lambda name=name: self._open(name, frames)))  # type: ignore[misc]

    def log(self, row: Mapping[str, Any], frames: int) -> None:
        for line in self._lines:
            line.send(dict(row), frames)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *error: object) -> None:
        for line in self._lines:
            line.close(has_failed=kind is not None and issubclass(kind, Exception))

    def _open(self, name: str, frames: int) -> Tracker:
        if name == "tensorboard":
            return TensorBoard(self._folder / name, frames + 1)
        file = self._folder / f"{name}.json"
        earlier = json.loads(file.read_bytes())["id"] if file.exists() else None
        title = "/".join(self._folder.parts[-2 if self._folder.match("seed-*") else -1 :])
        tracker: Tracker = WandB(self._folder, title, earlier) if name == "wandb" else MLflow(title, earlier)
        with atomic_write(file) as stream:
            stream.write(json.dumps({"format": FORMAT, "id": str(tracker.id)}).encode())
        tracker.describe(self._described)
        return tracker


class _Line:
    """To one tracker. A row that it fails to take is lost to it, and its first failure is reported."""

    def __init__(self, name: str, make: Callable[[], Tracker]) -> None:
        self._name, self._rows = name, queue.SimpleQueue[Any]()
        self._failure: str | None = None
        self._has_warned, self._last_word = False, time.monotonic()
        self._thread = threading.Thread(target=self._serve, args=[make], name=name, daemon=True)
        self._thread.start()

    def send(self, row: dict[str, Any], frames: int) -> None:
        self._rows.put((row, frames))
        self._warn()

    def close(self, has_failed: bool) -> None:
        self._run_has_failed = has_failed
        self._rows.put(None)
        self._last_word = time.monotonic()
        while (
            self._thread.is_alive() and (left := self._last_word + _SECONDS_OF_SILENCE - time.monotonic()) > 0
        ):
            self._thread.join(left)
        if self._thread.is_alive():
            self._failure, self._has_warned = (
                f"it has not answered for {_SECONDS_OF_SILENCE:g} seconds",
                False,
            )
        self._warn()

    def _serve(self, make: Callable[[], Tracker]) -> None:
        if tracker := self._attempt(make):
            for arguments in iter(self._rows.get, None):
                self._attempt(tracker.log, *arguments)
            self._attempt(tracker.close, self._run_has_failed)

    def _attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            result = action(*arguments)
        except BaseException as error:  # A client may even call sys.exit.
            self._failure = self._failure or f"{type(error).__name__}: {error}"
            return None
        self._last_word = time.monotonic()
        return result

    def _warn(self) -> None:
        if self._failure and not self._has_warned:
            self._has_warned = True
            message = (
                f"Tracking with {self._name} failed ({self._failure}). The run's metrics.jsonl has every row."
            )
            warnings.warn(message, stacklevel=2)
