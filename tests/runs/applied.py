"""What the tests of callbacks, wrappers, tables and the like share."""

import json

import torch

from canter.runs.folder import RunFolder

TINY = {"frames": 256, "num_envs": 2, "rollout_steps": 16, "hidden": [8], "eval_episodes": 4, "log_every": 32}
REPLAY = {
    "frames": 96,
    "warmup_frames": 32,
    "batch_size": 16,
    "hidden": [8],
    "eval_episodes": 2,
    "log_every": 16,
}
CORRIDOR = "tests.toy_applied:Corridor"


def rows_of(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in row.items() if name != "seconds"} for row in rows]


def assert_same_run(one, other):
    assert rows_of(one) == rows_of(other)
    weights = [RunFolder(run).load_checkpoint()["algorithm"]["networks"] for run in (one, other)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def until(frames):
    return lambda row: row["frames"] < frames
