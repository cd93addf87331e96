"""The files of a run. `docs/runs.md` gives their format."""

import contextlib
import itertools
import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from canter.core.archive import DamagedArchiveError, read_archive, write_archive
from canter.core.atomic import atomic_write
from canter.core.errors import UsageError
from canter.core.terminal import shell_word
from canter.runs.catalogue import algorithm_class
from canter.runs.config import FORMAT, RunConfig
from canter.runs.migration import CHECKPOINT_FORMAT, migrated
from canter.runs.policy_files import MODEL_FOLDERS, PolicyFiles

STUDY = "study.toml"  # It marks the folder of `canter tune`, whose config.toml is no run's.
_SUMMARY = "final-figures.json"
_WEIGHTS = [f"{name}.safetensors" for name in ("policy", "best", "critics", "best-critics")]
_RUN_FILES = (STUDY, "config.toml", "metrics.jsonl", *_WEIGHTS, "checkpoint", _SUMMARY)
_CHECKPOINT_KIND = "checkpoint"


class LostCheckpointsError(UsageError):
    """A run has started, but has no checkpoint that is whole."""


class RunFolder(PolicyFiles):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._named = Path(path).expanduser()
        self._absolute = self._named.absolute()

    @property
    def path(self) -> Path:  # type: ignore[override]
        """As it was named, unless the working directory has changed since, as some simulators change it."""
        return self._named if self._named.absolute() == self._absolute else self._absolute

    @property
    def _config(self) -> Path:
        return self.path / "config.toml"

    @property
    def _metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def _checkpoints(self) -> Path:
        return self.path / "checkpoint"

    @classmethod
    def new_default(cls, algorithm: str, env: str) -> "RunFolder":
        """A new, empty folder under `runs/`."""
        env = Path(env).stem if os.path.isfile(env) else env
        stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", f"{re.split('[:.]', algorithm)[-1]} {env}").strip("-")
        Path("runs").mkdir(exist_ok=True)
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                (path := Path("runs", f"{stem}-{number}")).mkdir()
                break
        return cls(path)

    def runs(self) -> list["RunFolder"]:
        """This run, or the runs of the seeds that this folder holds."""
        if (self.path / STUDY).exists():
            return []
        if self._config.is_file():
            return [self]
        seeds = sorted(self.path.glob("seed-*/config.toml"), key=lambda path: (len(str(path)), path))
        return [RunFolder(config.parent) for config in seeds]

    def resume_command(self) -> str:
        """The command that finishes this run, and the seeds beside it."""
        is_seed = self.path.match("seed-*") and len(RunFolder(self.path.parent).runs()) > 1
        return f"canter resume {shell_word(self.path.parent if is_seed else self.path)}"

    def refuse_if_used(self, further: tuple[str, ...] = ()) -> None:
        if self.runs():
            raise UsageError(
                f"{self.path} already holds a run. Go on with `{self.resume_command()}`, or choose another --out."
            )
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"--out {self.path} is a file. Name a folder.")
        if taken := [name for name in _RUN_FILES + further if (self.path / name).exists()]:
            raise UsageError(
                f"{self.path} already holds {taken[0]}, which a run would overwrite. Choose another --out."
            )

    def make(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(
                f"The folder {self.path} cannot be made: {error.strerror}. Choose another --out."
            ) from None

    def create(self, config: RunConfig) -> None:
        from canter.training import Prompts

        self.make()
        with self.locked():
            self.refuse_if_used(
                MODEL_FOLDERS if algorithm_class(config.algorithm).Experience is Prompts else ()
            )
            self.write_config(config)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the one process that writes this run. The lock ends with the process, however that ends."""
        self._refuse_links()
        lock = filelock.FileLock(self._absolute / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UsageError(f"Another process is writing {self.path}. Wait for it, or stop it.") from None
        try:
            yield
        finally:
            lock.release()

    def _refuse_links(self) -> None:
        """These are written in place, so a link that came with a run would have us write elsewhere."""
        models = [self.path / name for each in MODEL_FOLDERS for name in (each, f".{each}.partial")]
        models = [path for folder in models for path in (folder, *folder.glob("*/"))]
        for path in (self._metrics, self.path / ".lock", *(models if self._config.exists() else ())):
            if path.is_symlink() and (path.is_dir() or path.parent == self.path):
                raise UsageError(
                    f"{path} is a link, which the run would write through. Replace it by a copy."
                )

    def read_config(self) -> RunConfig:
        if (self.path / STUDY).exists():
            raise UsageError(
                f"{self.path} is a study. To take it up, repeat `canter tune` with --out {shell_word(self.path)}."
            )
        if self._config.is_file():
            return RunConfig.from_file(self._config)
        if seeds := self.runs():
            raise UsageError(f"{self.path} holds a run for each seed. Name one, such as {seeds[0].path}.")
        if self.path.is_file():
            raise UsageError(f"{self.path} is a file. Name the run's folder.")
        problem = "has no config.toml" if self.path.is_dir() else "does not exist"
        raise UsageError(f"{self.path} is no run: it {problem}. Name a folder that `canter train` wrote.")

    def write_config(self, config: RunConfig) -> None:
        with atomic_write(self._config) as file:
            file.write(config.to_toml().encode())

    def read_metrics(self) -> list[dict[str, Any]]:
        """The whole rows. A killed run may have left half of one more."""
        try:
            return [json.loads(line) for line in self._metric_lines()]
        except ValueError as error:
            raise UsageError(
                f"{self._metrics} is damaged: {error}. Remove the line that is not JSON."
            ) from None

    def append_metrics(self, row: dict[str, Any], in_place_of: dict[str, Any] | None = None) -> None:
        with self._metrics.open("ab") as file:
            if in_place_of:
                file.truncate(file.tell() - len(json.dumps(in_place_of)) - 1)
            file.write(json.dumps(row).encode() + b"\n")

    def keep_metrics(self, rows: int) -> int:
        """Drop what was logged after the first `rows` rows, and say how many are left."""
        kept = self._metric_lines()[:rows]
        with self._metrics.open("ab") as file:
            file.truncate(sum(map(len, kept)))
        return len(kept)

    def _metric_lines(self) -> list[bytes]:
        lines = self._metrics.read_bytes().splitlines(keepends=True) if self._metrics.exists() else []
        return [line for line in lines if line.endswith(b"\n")]

    def write_summary(self, summary: dict[str, Any]) -> None:
        with atomic_write(self.path / _SUMMARY) as file:
            file.write(
                json.dumps({"format": FORMAT} | {k: v for k, v in summary.items() if k != "run"}).encode()
            )

    def read_summary(self) -> dict[str, Any]:
        """That of the run's last ending, if it has ended."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            summary = json.loads((self.path / _SUMMARY).read_bytes())
            if summary.pop("format", None) == FORMAT:
                return {"run": str(self.path)} | summary
        return {}

    def save_checkpoint(self, state: dict[str, Any], frames: int) -> None:
        """Write a checkpoint, and then drop all others but the one before it."""
        with self._metrics.open("ab") as file:
            os.fsync(file.fileno())  # The checkpoint counts on these rows.
        write_archive(
            self._checkpoints / f"{frames:012d}.ckpt", state, kind=_CHECKPOINT_KIND, version=CHECKPOINT_FORMAT
        )
        for outdated in self._checkpoint_files()[2:]:
            outdated.unlink()

    def load_checkpoint(self, set_aside: bool = False) -> dict[str, Any] | None:
        """The newest checkpoint that is whole; None for a run that never started.

        With `set_aside`, newer ones that are damaged are renamed, so that they do not outlive good ones.
        """
        damaged: list[tuple[Path, str]] = []
        for path in self._checkpoint_files():
            try:
                state = read_archive(path, kind=_CHECKPOINT_KIND, version=CHECKPOINT_FORMAT, mapped=True)
            except DamagedArchiveError as error:
                damaged.append(
                    (path, str(error))
                )  # The error keeps it mapped, and Windows could not rename it.
                continue
            for broken, _ in damaged:
                warnings.warn(f"{broken} is damaged. Going back to {path.name}.", stacklevel=2)
                if set_aside:
                    broken.replace(broken.with_suffix(".damaged"))
            return migrated(state)
        if damaged:
            raise LostCheckpointsError(
                f"No checkpoint of {self.path} is whole. {damaged[0][1]}{self._way_on()}"
            )
        if self._metric_lines() or self._way_on():
            raise LostCheckpointsError(
                f"{self.path} has lost its checkpoints, so it cannot go on.{self._way_on()}"
            )
        return None

    def _way_on(self) -> str:
        """How to build on a policy that has no checkpoint, led by a space; empty if there is no policy."""
        for model in (self.path / name for name in MODEL_FOLDERS):
            if (model / "model.safetensors").exists():
                return f" Start a new run from its model with --model {shell_word(model)}."
        if self.policy_file(best=False).exists() or self.policy_file(best=True).exists():
            return f" Start a new run from its policy with --init-from {shell_word(self.path)}."
        return ""

    def _checkpoint_files(self) -> list[Path]:
        return sorted(self._checkpoints.glob("[0-9]*.ckpt"), reverse=True)
