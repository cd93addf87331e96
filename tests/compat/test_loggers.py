"""Loggers, the video recorder and the timer."""

import pytest
import torch
from tensordict import TensorDict

import canter
from canter.torchrl import _utils, envs, record
from tests.compat.oracle import ours, theirs, walker

VIDEO = torch.randint(255, (1, 4, 3, 16, 16), dtype=torch.uint8)


def test_the_csv_logger_writes_torchrls_files(tmp_path):
    theirs()
    from torchrl.record import CSVLogger

    def files(kind, folder):
        logger = kind("trial", folder)
        logger.log_scalar("a/b", 0.5)
        logger.log_scalar("a/b", 2.0)
        logger.log_metrics(TensorDict(train=TensorDict(loss=torch.tensor(3.0))), 7)
        logger.log_hparams({"x": 1, "y": "z"})
        logger.log_video("film", VIDEO, step=2)
        found = {path.relative_to(folder): path for path in folder.rglob("*.*")}
        return {
            name: torch.load(path).tolist() if path.suffix == ".pt" else path.read_text().strip()
            for name, path in found.items()
        }

    assert files(record.CSVLogger, tmp_path / "ours") == files(CSVLogger, tmp_path / "theirs")


def test_several_values_get_a_row_each(tmp_path):
    logger = record.get_logger("csv", tmp_path, "trial", wandb_kwargs={"project": "unused"})
    assert logger.log_metrics({"r": torch.tensor([[1.0], [2.0]]), "speed": None}, 5)["r"] == [1, 2]
    assert (tmp_path / "trial" / "scalars" / "r.csv").read_text() == "5,1.0\n5,2.0\n"
    assert record.get_logger("", tmp_path, "trial") is None
    with pytest.raises(canter.UsageError, match="trackio"):
        record.get_logger("trackio", tmp_path, "trial")


@pytest.mark.slow
def test_tensorboard_gets_figures_and_a_video(tmp_path):
    pytest.importorskip("imageio_ffmpeg")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logger = record.get_logger("tensorboard", tmp_path, "trial")
    logger.log_metrics({"a": torch.tensor(2.0)}, 3)
    logger.log_video("film", VIDEO)
    logger.close()
    (event,) = events.EventAccumulator(str(tmp_path / "trial")).Reload().Scalars("a")
    assert (event.step, event.value) == (3, 2)
    assert (tmp_path / "trial" / "videos" / "film_0.mp4").stat().st_size


@pytest.mark.slow
def test_wandb_gets_figures_with_their_steps(tmp_path, monkeypatch):
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(name, value)
    pytest.importorskip("imageio_ffmpeg")
    wandb = pytest.importorskip("wandb")
    logger = record.WandbLogger("trial", offline=True, save_dir=tmp_path, config={"lr": 1})
    logger.log_metrics({"train/loss": torch.tensor(2.0)}, 30)
    logger.log_scalar("eval/reward", 4.0, step=10)
    logger.log_video("film", VIDEO)
    summary = dict(logger.experiment.summary)
    logger.close()
    wandb.teardown()
    assert [summary[name] for name in ("train/loss", "train/step", "eval/reward", "eval/step")] == [
        2,
        30,
        4,
        10,
    ]


class Films:
    def __init__(self):
        self.logged = []

    def log_video(self, name, video, step):
        self.logged.append((name, step, video))


def filmed():
    def paint(step):
        return step.set("pixels", step["observation"][0].to(torch.uint8).expand(4, 6, 3))

    return envs.TransformedEnv(walker(ours), paint)


def test_the_recorder_keeps_every_second_frame_of_one_env_and_a_grid_of_a_batch():
    films = Films()
    recorder = record.VideoRecorder(films, "film")
    pixels = canter.data.Unbounded((4, 6, 3), dtype=torch.uint8)

    def make():
        env = filmed()
        env.observation_spec = env.observation_spec.clone().set("pixels", pixels)
        return envs.TransformedEnv(env, auto_unwrap=False)

    for env in (envs.TransformedEnv(make(), recorder, auto_unwrap=False), envs.SerialEnv(3, make)):
        env = env.append_transform(recorder.clone()) if env.batch_size else env
        env.rollout(4)
        env.apply(lambda part: part.dump() if isinstance(part, record.VideoRecorder) else None)
    recorder.dump()
    (_, _, single), (_, _, grid) = films.logged
    assert single[0, :, 0, 0, 0].tolist() == [1, 3]
    assert (single.shape, grid.shape) == ((1, 2, 3, 4, 6), (1, 5, 3, 8, 12))


def test_timeit_adds_up_and_erases(monkeypatch):
    clock = iter([0.0, 1.0, 10.0, 13.0])
    monkeypatch.setattr(_utils.timeit, "_now", lambda _: next(clock))
    monkeypatch.setattr(_utils.timeit, "_totals", {})
    with _utils.timeit("work"):
        pass
    _utils.timeit("work")(lambda: None)()
    assert (_utils.timeit.todict(prefix="t"), _utils.timeit.todict(percall=False)) == (
        {"t/work": 2},
        {"work": 4},
    )
    _utils.timeit.erase()
    assert _utils.timeit.todict() == {"work": 0}


def test_compilation_waits_for_the_warm_up(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, mode: lambda: mode)
    call = _utils.compile_with_warmup(lambda: "plain", mode="compiled", warmup=2)
    assert [call() for _ in range(3)] == ["plain", "plain", "compiled"]
