"""A device cannot be registered once autograd has run, so its tests get a process of their own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

QUICK = "counts_and_refuses or never_waits or (nothing_moves and not auto)"


@pytest.mark.skipif(not shutil.which("c++"), reason="the stand-in device needs a C++ compiler")
@pytest.mark.parametrize(
    "chosen", [QUICK, pytest.param(f"not ({QUICK})", marks=pytest.mark.slow)], ids=["costs", "rest"]
)
def test_on_a_stand_in_device(chosen):
    tests = Path(__file__).with_name("on_stand_in.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, tests],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
