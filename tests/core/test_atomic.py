import errno
import os
import subprocess
import sys

import pytest

from canter.core.atomic import DiskFullError, atomic_write

STALLED_WRITER = """
import pathlib, sys
from canter.core.atomic import atomic_write
with atomic_write(pathlib.Path(sys.argv[1])) as file:
    file.write(b"half")
    file.flush()
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    return tmp_path / "file"


def write(path, content, size=0):
    with atomic_write(path, size) as file:
        file.write(content)


def test_an_error_keeps_the_old_file(path):
    with pytest.raises(TypeError):
        write(path, "not bytes")
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_a_killed_writer_leaves_the_old_file_and_the_next_writer_cleans_up(path):
    command = [sys.executable, "-c", STALLED_WRITER, str(path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        writer.kill()
    assert path.read_bytes() == b"old"
    assert len(list(path.parent.iterdir())) == 2
    write(path.with_name("other"), b"new")
    assert sorted(entry.name for entry in path.parent.iterdir()) == ["file", "other"]


def test_a_living_writer_is_not_cleaned_up(path):
    with atomic_write(path) as file:
        file.write(b"slow")
        write(path, b"quick")
        assert path.read_bytes() == b"quick"
    assert path.read_bytes() == b"slow"


def test_a_size_that_cannot_fit_is_refused_at_once(path):
    with pytest.raises(DiskFullError, match=r"too full.*needs 1,000,000\.0 TB"):
        write(path, b"new", size=10**18)
    assert path.read_bytes() == b"old"


def test_a_disk_that_fills_up_meanwhile_loses_nothing(path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(DiskFullError, match="disk is full"):
        write(path, b"new")
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]
