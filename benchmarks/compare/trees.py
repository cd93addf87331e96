"""Copies of the two revisions to run from."""

import io
import subprocess
import zipfile
from pathlib import Path

Files = dict[str, bytes]


def git(repository: Path, *words: str) -> bytes:
    return subprocess.run(["git", "-C", repository, *words], check=True, stdout=subprocess.PIPE).stdout


def committed(repository: Path, commit: str) -> Files:
    with zipfile.ZipFile(io.BytesIO(git(repository, "archive", "--format=zip", commit))) as archive:
        return {entry.filename: archive.read(entry) for entry in archive.infolist() if not entry.is_dir()}


def working(repository: Path) -> Files:
    names = (
        git(repository, "ls-files", "-z", "--cached", "--others", "--exclude-standard").decode().split("\0")
    )
    return {name: (repository / name).read_bytes() for name in names if (repository / name).is_file()}


def under(folder: str, files: Files) -> Files:
    return {name: content for name, content in files.items() if name.startswith(f"{folder}/")}


def write(root: Path, files: Files) -> None:
    """Make `root` hold these files, and keep numba's caches of those that have not changed."""
    for path in [path for path in root.rglob("*") if path.is_file() and "__pycache__" not in path.parts]:
        if path.read_bytes() != files.get(path.relative_to(root).as_posix()):
            for stale in (path, *path.parent.glob(f"__pycache__/{path.stem}.*")):
                stale.unlink()
    for name, content in files.items():
        if not (path := root / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
