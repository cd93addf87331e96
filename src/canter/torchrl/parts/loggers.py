"""TorchRL's loggers, on the trackers and the video writer of canter's runs."""

import collections
import datetime
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase

from canter.core.errors import UsageError
from canter.core.video import write_video
from canter.runs import trackers

__all__ = ["CSVLogger", "Logger", "TensorboardLogger", "WandbLogger", "generate_exp_name", "get_logger"]

Folder = str | os.PathLike[str]


class Logger:
    """A subclass defines `log_scalar`, `log_video` and `log_hparams`, and may define `_create_experiment`."""

    def __init__(self, exp_name: str, log_dir: Folder) -> None:
        self.exp_name, self.log_dir = exp_name, log_dir
        self.experiment = self._create_experiment()

    def _create_experiment(self) -> Any:
        return None

    def log_scalar(self, name: str, value: Any, step: int | None = None) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define log_scalar.")

    def log_video(
        self, name: str, video: torch.Tensor, step: int | None = None, fps: float | None = None
    ) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define log_video.")

    def log_hparams(self, cfg: Mapping[str, Any]) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define log_hparams.")

    def log_metrics(self, metrics: Any, step: int | None = None, *, keys_sep: str = "/") -> dict[str, Any]:
        """Log each entry of a dict or a TensorDict, and return them as Python's numbers and lists."""
        if isinstance(metrics, TensorDictBase):
            metrics = metrics.flatten_keys(keys_sep)
        figures = {name: _plain(value) for name, value in metrics.items()}
        self._log_figures({name: value for name, value in figures.items() if value is not None}, step)
        return figures

    def _log_figures(self, figures: Mapping[str, Any], step: int | None) -> None:
        for name, value in figures.items():
            for number in value if isinstance(value, list) else [value]:
                self.log_scalar(name, number, step)

    def close(self) -> None:
        return None

    def __repr__(self) -> str:
        return f"{type(self).__name__}(exp_name={self.exp_name!r}, log_dir={str(self.log_dir)!r})"


class _Counting(Logger):
    """Numbers what is logged under each name, where no step is given."""

    def __init__(self, exp_name: str, log_dir: Folder) -> None:
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._folder = Path(log_dir, exp_name).absolute()
        super().__init__(exp_name, log_dir)

    def _step(self, kind: str, name: str, given: int | None) -> int:
        self._counts[kind, name] += 1
        return self._counts[kind, name] - 1 if given is None else int(given)

    def _file(self, kind: str, name: str) -> Path:
        path = self._folder / kind / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


class CSVLogger(_Counting):
    """Writes `scalars/NAME.csv`, with a step and a value in each row, and `videos` and `texts`."""

    def __init__(
        self, exp_name: str, log_dir: Folder | None = None, video_format: str = "pt", video_fps: int = 30
    ) -> None:
        if video_format not in ("pt", "mp4"):
            raise UsageError(f'video_format must be "pt" or "mp4", not {video_format!r}.')
        self.video_format, self.video_fps = video_format, video_fps
        super().__init__(exp_name, "csv_logs" if log_dir is None else log_dir)
        for kind in ("scalars", "videos", "texts"):
            (self._folder / kind).mkdir(parents=True, exist_ok=True)

    def log_scalar(self, name: str, value: Any, step: int | None = None) -> None:
        with self._file("scalars", f"{name}.csv").open("a") as file:
            file.write(f"{self._step('scalars', name, step)},{float(_plain(value))}\n")

    def log_video(
        self, name: str, video: torch.Tensor, step: int | None = None, fps: float | None = None
    ) -> None:
        path = self._file("videos", f"{name}_{self._step('videos', name, step)}.{self.video_format}")
        if self.video_format == "pt":
            torch.save(video, path)
        else:
            write_video(_frames(video), path, fps or self.video_fps)

    def log_hparams(self, cfg: Mapping[str, Any]) -> None:
        text = "\n".join(f"{name}: {value}" for name, value in sorted(cfg.items()))
        self._file("texts", f"hparams{self._step('texts', 'hparams', None)}.txt").write_text(text)


class TensorboardLogger(_Counting):
    """Videos go beside TensorBoard's events, as `videos/NAME_STEP.mp4`."""

    def __init__(self, exp_name: str, log_dir: Folder = "tb_logs") -> None:
        super().__init__(exp_name, log_dir)

    def _create_experiment(self) -> Any:
        self._tracker = trackers.TensorBoard(self._folder)
        return self._tracker.client

    def log_scalar(self, name: str, value: Any, step: int | None = None) -> None:
        self._tracker.log({name: _plain(value)}, self._step("scalars", name, step))

    def log_video(
        self, name: str, video: torch.Tensor, step: int | None = None, fps: float | None = None
    ) -> None:
        write_video(
            _frames(video), self._file("videos", f"{name}_{self._step('videos', name, step)}.mp4"), fps or 30
        )

    def log_hparams(self, cfg: Mapping[str, Any]) -> None:
        self._tracker.describe(cfg)

    def log_histogram(self, name: str, data: Any, step: int | None = None, bins: Any = "tensorflow") -> None:
        self.experiment.add_histogram(name, data, step, bins)

    def close(self) -> None:
        self._tracker.close()


class WandbLogger(_Counting):
    """A figure `group/name` is drawn against `group/step`. Further keywords go to `wandb.init`."""

    def __init__(
        self,
        exp_name: str,
        offline: bool = False,
        save_dir: Folder | None = None,
        id: str | None = None,
        project: str | None = None,
        *,
        log_dir: Folder | None = None,
        video_fps: int = 32,
        **options: Any,
    ) -> None:
        if save_dir is not None and log_dir is not None:
            raise UsageError("Give WandbLogger either save_dir or log_dir, not both.")
        options |= {"project": project} if project else {}
        self._options = {"id": id, **options, **({"mode": "offline"} if offline else {})}
        self.video_fps = video_fps
        self._with_axis: set[str] = set()
        super().__init__(exp_name, save_dir or log_dir or ".")

    def _create_experiment(self) -> Any:
        Path(self.log_dir).mkdir(parents=True, exist_ok=True)
        self._tracker = trackers.WandB(Path(self.log_dir), self.exp_name, **self._options)
        return self._tracker.client

    def _log_figures(self, figures: Mapping[str, Any], step: int | None) -> None:
        # W&B drops a row whose own step lies before the last, so steps go in as figures.
        axes = {name: f"{name.rpartition('/')[0]}/step".lstrip("/") for name in figures}
        for name in axes.keys() - self._with_axis:
            self.experiment.define_metric(name, step_metric=axes[name])
            self._with_axis.add(name)
        steps = {axis: self._step("scalars", axis, step) for axis in set(axes.values())}
        self._tracker.log({**steps, **figures}, None)

    def log_scalar(self, name: str, value: Any, step: int | None = None, commit: bool = True) -> None:
        self._log_figures({name: _plain(value)}, step)

    def log_video(
        self, name: str, video: torch.Tensor, step: int | None = None, fps: float | None = None
    ) -> None:
        import wandb

        path = self._file("videos", f"{name}_{self._step('videos', name, step)}.mp4")
        write_video(_frames(video), path, fps or self.video_fps)
        self._log_figures({name: wandb.Video(str(path), format="mp4")}, step)

    def log_hparams(self, cfg: Mapping[str, Any]) -> None:
        self._tracker.describe(cfg)

    def close(self) -> None:
        self._tracker.close()


def get_logger(
    logger_type: str | None,
    logger_name: str,
    experiment_name: str,
    *,
    wandb_kwargs: Mapping[str, Any] | None = None,
    mlflow_kwargs: object = None,
    trackio_kwargs: object = None,
) -> Logger | None:
    """A logger of that type in the folder `logger_name`; None if no type is named."""
    match logger_type:
        case "" | None:
            return None
        case "csv":
            return CSVLogger(experiment_name, logger_name, video_format="mp4")
        case "tensorboard":
            return TensorboardLogger(experiment_name, logger_name)
        case "wandb":
            return WandbLogger(experiment_name, log_dir=logger_name, **wandb_kwargs or {})
    raise UsageError(f'canter has the loggers "csv", "tensorboard" and "wandb", but not {logger_type!r}.')


def generate_exp_name(model_name: str, experiment_name: str) -> str:
    """The two names, a random word and the time."""
    return (
        f"{model_name}_{experiment_name}_{uuid.uuid4().hex[:8]}_{datetime.datetime.now():%y_%m_%d-%H_%M_%S}"
    )


def _plain(value: Any) -> Any:
    """A tensor or an array as a number, or as a flat list of several."""
    if not hasattr(value, "tolist"):
        return value
    numbers = value.reshape(-1).tolist()
    return numbers[0] if len(numbers) == 1 else numbers


def _frames(video: torch.Tensor) -> Any:
    """`[time, height, width, 3]`, from `[videos, time, colours, height, width]`, of which several lie side by side."""
    if video.ndim not in (4, 5) or video.shape[-3] not in (1, 3) or video.dtype is not torch.uint8:
        raise UsageError(
            f"A video is uint8 [videos, time, 3, height, width], not {video.dtype} of shape {list(video.shape)}."
        )
    joined = torch.cat(video.unbind(), -1) if video.ndim == 5 else video
    return joined.cpu().expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
