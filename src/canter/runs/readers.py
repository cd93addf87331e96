"""Finds out how a run has read its env's spaces, so that its networks go on meaning the same."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from canter.core.errors import UsageError
from canter.runs.folder import RunFolder
from canter.sources.reader import OF_UNKNOWN_RUN, Reader
from canter.training import Dataset, Envs, Team


def reader_for(kind: Any, init_from: str | None, folder: Any = None, checkpoint: Any = None) -> Reader:
    """For a run of the algorithm `kind` that goes on from its `folder`'s `checkpoint`, or else starts."""
    takes_parts = "multi-part" in kind.actions
    if kind.Experience not in (Envs, Dataset, Team):
        return Reader()
    if checkpoint is not None:
        earlier = _in_checkpoint(checkpoint) or _in_policies(folder) or OF_UNKNOWN_RUN
        return Reader("resume", takes_parts, earlier)
    return Reader("start", takes_parts, _of_origin(RunFolder(init_from)) if init_from else None)


def _of_origin(folder: RunFolder) -> Mapping[str, Any] | None:
    if stored := _in_policies(folder):
        return stored
    with contextlib.suppress(UsageError):  # Starting from that run will say what is wrong with it.
        if checkpoint := folder.load_checkpoint():
            return _in_checkpoint(checkpoint) or OF_UNKNOWN_RUN
    return None


def _in_checkpoint(checkpoint: Any) -> Mapping[str, Any] | None:
    """The earliest checkpoints hold no interface, but the policies beside them do."""
    return json.loads(checkpoint["algorithm"]["experience"].get("interface", "null"))


def _in_policies(folder: RunFolder) -> Mapping[str, Any] | None:
    for best in (False, True):
        with contextlib.suppress(UsageError):
            return folder.read_policy(best)[0]
    return None
