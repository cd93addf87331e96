"""Finds out how a run has read its env's spaces, so that its networks go on meaning the same."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from canter.core.errors import UsageError
from canter.runs.folder import RunFolder
from canter.sources.reader import OF_UNKNOWN_RUN, READER, Reader


def with_reader(settings: Mapping[str, Any], kind: Any, checkpoint: Any = None, folder: Any = None) -> dict[str, Any]:
    """`settings` by name, as the opener of a source takes them for a new run or for one that has a `checkpoint`."""
    takes_parts = "multi-part" in kind.actions
    if checkpoint is not None:
        return {**settings, READER: Reader("resume", takes_parts, _stored_interface(folder, checkpoint))}
    earlier = None
    if origin := settings.get("init_from"):
        earlier = _stored_interface(RunFolder(origin), None)
    return {**settings, READER: Reader("start", takes_parts, earlier)}


def _stored_interface(folder: RunFolder, checkpoint: Any) -> Mapping[str, Any]:
    """From the checkpoint if that is at hand. The first ones held none, but the policies beside them did."""
    if checkpoint and (text := checkpoint["algorithm"]["experience"].get("interface")):
        return json.loads(text)
    for best in (False, True):
        with contextlib.suppress(UsageError):
            return folder.read_policy(best)[0]
    if checkpoint is None:
        with contextlib.suppress(UsageError):  # Starting from that run will say what is wrong with it.
            return _stored_interface(folder, folder.load_checkpoint() or False)
    return OF_UNKNOWN_RUN
