"""The numbers that a Gymnasium env gives in the `info` of an episode's last step."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

Figures = dict[str, float]
_BOOKKEEPING = ("env_id", "final_obs", "TimeLimit.truncated")


class EndedInfos:
    """For each row, those of its episodes. Nothing is kept until the first `take`, since most callers never ask."""

    def __init__(self, rows: int) -> None:
        self._rows, self._kept = rows, list[list[Figures]]()

    def add(self, row: int, info: Any) -> None:
        if self._kept:
            self._kept[row].append(_numbers_in(info))

    def add_of_batch(self, ended: np.ndarray, info: Any) -> None:
        """From a vector env's info: a list of dicts, or a dict of arrays."""
        for row in ended.nonzero()[0].tolist() if self._kept else ():
            own = info[row] if isinstance(info, list) else _of_row(info, row, self._rows)
            self.add(row, own.get("final_info", own))

    def take(self) -> list[list[Figures]]:
        kept, self._kept = self._kept, [[] for _ in range(self._rows)]
        return kept or [[] for _ in range(self._rows)]


def finite_number(value: Any) -> int | float | None:
    """Also from an array or a tensor of one number. None for anything else."""
    if getattr(value, "shape", None) in ((), (1,)) and hasattr(value, "item"):
        value = value.item()
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        return None
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _numbers_in(info: Any, prefix: str = "") -> Figures:
    """The finite ones. That under "b" in a dict under "a" is called "a/b"."""
    figures: Figures = {}
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if key in _BOOKKEEPING:
            continue
        if (number := finite_number(value)) is not None:
            figures[f"{prefix}{key}"] = float(number)
        figures |= _numbers_in(value, f"{prefix}{key}/")
    return figures


def _of_row(info: Mapping[str, Any], row: int, rows: int) -> dict[str, Any]:
    """Beside each key, "_key" may say which rows have it."""
    own = {}
    for key, column in info.items():
        if str(key).startswith("_") or (f"_{key}" in info and not info[f"_{key}"][row]):
            continue
        if isinstance(column, Mapping):
            own[key] = _of_row(column, row, rows)
        elif getattr(column, "shape", ())[:1] == (rows,):
            own[key] = column[row]
    return own
