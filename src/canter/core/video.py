"""Writes frames as an MP4 or a GIF, with ffmpeg."""

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.atomic import atomic_write
from canter.core.errors import UsageError, import_extra

_FASTEST_GIF = 50  # Browsers slow down a GIF with more frames a second.
_SHORTEST_SIDE = 256  # Smaller frames are enlarged by a whole factor.


def write_video(frames: Iterable[np.ndarray], path: Path, fps: float) -> None:
    """Encode `[height, width, 3]` frames as they come, so that only one is ever in memory."""
    frames, as_gif = iter(frames), path.suffix.lower() == ".gif"
    first = next(frames)
    height, width, _ = first.shape
    factor = -(-_SHORTEST_SIDE // min(height, width))
    scale = f"scale=iw*{factor}:ih*{factor}:flags=neighbor"
    raw = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", str(fps), "-i", "-"]

    def checked() -> Iterator[bytes]:
        yield first.tobytes()
        for frame in frames:
            if frame.shape != first.shape:
                raise UsageError(
                    f"The env rendered {list(first.shape)} and then {list(frame.shape)}: keep one size."
                )
            yield frame.tobytes()

    with tempfile.TemporaryDirectory() as folder:
        if as_gif:  # Its palette depends on all frames, which wait on disk.
            slowed = f"{scale},fps={min(fps, _FASTEST_GIF)}" if fps > _FASTEST_GIF else scale
            _encode([*raw, "-vf", slowed, "-c:v", "qtrle", "frames.mov"], folder, checked())
            _encode(["-i", "frames.mov", "-vf", "palettegen", "-update", "1", "palette.png"], folder)
            use = "paletteuse=dither=none:diff_mode=rectangle"
            _encode(["-i", "frames.mov", "-i", "palette.png", "-lavfi", use, "video.gif"], folder)
        else:  # The pixel format that every player shows, which needs even sides.
            even = f"{scale},pad=ceil(iw/2)*2:ceil(ih/2)*2"
            playable = ["-c:v", "libx264", "-pix_fmt", "yuv420p", "-crf", "18", "-movflags", "+faststart"]
            _encode([*raw, "-vf", even, *playable, "video.mp4"], folder, checked())
        with Path(folder, f"video{path.suffix.lower()}").open("rb") as video, atomic_write(path) as file:
            shutil.copyfileobj(video, file)


def ffmpeg_program() -> str:
    try:
        return import_extra("imageio_ffmpeg", "video").get_ffmpeg_exe()
    except RuntimeError:
        raise UsageError("A video needs the ffmpeg program on this platform. Install it.") from None


def _encode(arguments: list[str], folder: str, data: Iterable[bytes] = ()) -> None:
    log = Path(folder, "log")
    with log.open("wb") as errors:
        command = [ffmpeg_program(), "-loglevel", "error", *arguments]
        process: Any = subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stderr=errors)
        with contextlib.suppress(BrokenPipeError), process:  # If it stopped reading, its log says why.
            for chunk in data:
                process.stdin.write(chunk)
    if process.wait():
        raise UsageError(f"ffmpeg could not write the video: {log.read_text(errors='replace').strip()}")
