"""The package as users get it: installed outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_trains(origin, tmp_path):
    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    package = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", site, package], check=True)
    assert (site / "canter" / "py.typed").exists()

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    assert str(site) in subprocess.check_output(
        [sys.executable, "-c", "import canter; print(canter.__file__)"], **options
    )
    command = [sys.executable, "-m", "canter", "train", "ppo", "CartPole-v1", "--json"]
    summary = json.loads(subprocess.check_output(command, **options))
    assert summary["frames"] < 200_000  # Only the preset, a data file, makes it so few.
    assert summary["return"] >= 490
