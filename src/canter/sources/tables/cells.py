"""Reads a table's file, and hands out its columns as numbers."""

import csv
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import UsageError, import_extra

SUFFIXES = (".csv", ".tsv", ".parquet", ".npz")
_LINES_TO_SEARCH = 100
_WITH_MARK = re.compile(r"[-+]?\d+([.,])\d+([eE][-+]?\d+)?")
_TRUTHS = {"true": "1", "false": "0", "yes": "1", "no": "0"}


class Table:
    """Named columns of one length, each of which may hold an array in a cell.

    Args:
        is_header: whether these are the names of the columns. A CSV file may have a title above them.
    """

    def __init__(self, path: Path, is_header: Callable[[Sequence[str]], bool]) -> None:
        self.path, self._decimal = path, "."
        self._first_cells: list[tuple[str, ...]] = []  # By column, in a file whose decimal mark is in doubt.
        self._rows: Any  # Their numbers in a spreadsheet, or None.
        if not path.is_file():
            raise UsageError(f"There is no file {path}.")
        read = {".npz": self._read_arrays, ".parquet": self._read_parquet}.get(path.suffix.lower())
        try:
            self.names, self._columns, self._rows = read() if read else self._read_csv(is_header)
        except UsageError:
            raise
        except UnicodeDecodeError:
            raise UsageError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
        except (ValueError, EOFError, Warning, csv.Error, zipfile.BadZipFile) as error:
            raise UsageError(f"{path} cannot be read as {path.suffix}: {str(error).strip()}") from None

    def numbers(self, place: int) -> np.ndarray:
        """The column at that place among the `names`. A cell that is empty or no number is refused."""
        cells = self._cells(place)
        if not cells.size:
            raise UsageError(f"{self.path} holds no steps.")
        numbers = cells if cells.dtype.kind in "biuf" else self._converted(cells, place)
        with np.errstate(over="ignore"):
            is_finite = numbers.dtype.kind != "f" or np.isfinite(numbers.astype(np.float32))
        if not np.all(is_finite):
            cell = cells[index := tuple(np.argwhere(~is_finite)[0])]
            fault = (
                "is empty, or says that its number is missing"
                if cell is None or cell != cell
                else f"holds {str(cell)!r}, which is no finite number"
            )
            if _WITH_MARK.fullmatch(str(cell)):
                fault += f" in a file whose decimal mark is {self._decimal!r}"
            raise self.refusal(index[0], place, f"{fault}. Put a number there, or remove the episode")
        self._warn_of_thousands(place)
        return numbers

    def _warn_of_thousands(self, place: int) -> None:
        cells = [cell for each in self._first_cells[place : place + 1] for cell in each if cell.strip()]
        marked = [cell for cell in cells if _WITH_MARK.fullmatch(cell)]
        if 0 < len(marked) < len(cells) and all(
            re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", each) for each in marked
        ):
            warnings.warn(
                f"In column {self.names[place]!r} of {self.path}, {marked[0]} is read as a number with three "
                "decimals. If it means thousands, save the file without such separators.",
                stacklevel=2,
            )

    def labels(self, place: int) -> np.ndarray:
        """A number for each different cell, in the order in which they first appear."""
        codes = _pandas().factorize(self._cells(place).reshape(-1))[0]
        for row in np.flatnonzero(codes < 0)[:1]:
            raise self.refusal(row, place, "is empty. Fill it in")
        return codes

    def refusal(self, row: int, place: int, fault: str) -> UsageError:
        where = f"{row} (counted from 0)" if self._rows is None else self._rows[row]
        return UsageError(f"In {self.path}, row {where}, column {self.names[place]!r} {fault}.")

    def _cells(self, place: int) -> np.ndarray:
        try:
            cells = np.atleast_1d(self._columns[place]())
        except (ValueError, zipfile.BadZipFile) as error:
            raise UsageError(
                f"In {self.path}, {self.names[place]!r} is no array of numbers: {error}."
            ) from None
        if cells.dtype != object or not any(isinstance(cell, np.ndarray) for cell in cells[:2]):
            return cells
        for row in (row for row, cell in enumerate(cells) if np.shape(cell) != np.shape(cells[0])):
            raise self.refusal(row, place, "is empty, or not as long as in the first row")
        return np.stack(list(cells))

    def _converted(self, cells: np.ndarray, place: int) -> np.ndarray:
        """NaN where a cell is no number."""
        pandas = _pandas()
        if cells.dtype.kind not in "OUS" or isinstance(cells.flat[0], dict | np.ndarray):
            raise self.refusal(0, place, f"holds {cells.flat[0]!s:.40}, which is no number")
        codes, different = pandas.factorize(cells.reshape(-1))
        swap = str.maketrans(",." if self._decimal == "," else "", ".," if self._decimal == "," else "")
        texts = [
            each.strip().lower().translate(swap) if isinstance(each, str) else each for each in different
        ]
        values = pandas.to_numeric([_TRUTHS.get(text, text) for text in texts] + [np.nan], errors="coerce")
        return np.asarray(values, np.float64)[codes].reshape(cells.shape)

    def _read_arrays(self) -> tuple[list[str], list[Any], None]:
        # NumPy takes any file but a zip for a pickle, and advises to allow those.
        zipfile.ZipFile(self.path).close()
        arrays = np.load(self.path, allow_pickle=False)
        return list(arrays), [lambda name=name: arrays[name] for name in arrays], None

    def _read_parquet(self) -> tuple[list[str], list[Any], None]:
        import_extra("pyarrow", "tables")
        frame = _pandas().read_parquet(self.path)
        frame = frame.reset_index() if any(frame.index.names) else frame
        return list(map(str, frame)), [column.to_numpy for _, column in frame.items()], None

    def _read_csv(self, is_header: Callable[[Sequence[str]], bool]) -> tuple[list[str], list[Any], Any]:
        with self.path.open(encoding="utf-8-sig") as file:
            lines = list(itertools.islice(file, _LINES_TO_SEARCH))
        readings = [
            (number, separator, _cells_of(line, separator))
            for number, line in enumerate(lines, 1)
            if line.strip()
            for separator in [max(",;\t", key=line.count)]
        ]
        if not readings:
            raise UsageError(f"{self.path} is empty.")
        header, separator, names = next((each for each in readings if is_header(each[2])), readings[0])
        if separator != ",":
            rows = [_cells_of(line, separator) for line in lines[header:]]
            self._first_cells = list(itertools.zip_longest(*rows, fillvalue=""))
            marks = [mark[1] for cells in rows for cell in cells if (mark := _WITH_MARK.fullmatch(cell))]
            self._decimal = "," if marks.count(",") > marks.count(".") else "."
        with warnings.catch_warnings(action="ignore"):
            # Of a first row with too many cells, pandas would drop some.
            warnings.simplefilter("error", _pandas().errors.ParserWarning)
            frame = _pandas().read_csv(
                self.path,
                sep=separator,
                decimal=self._decimal,
                encoding="utf-8-sig",
                skiprows=header,
                names=range(len(names)),
                index_col=False,
                skipinitialspace=True,
                skip_blank_lines=False,  # So that rows keep the numbers that a spreadsheet shows.
            )
        frame = frame.dropna(how="all")
        return names, [column.to_numpy for _, column in frame.items()], frame.index + header + 1


def is_table(env: Any) -> bool:
    return isinstance(env, str) and env.lower().endswith(SUFFIXES)


def _cells_of(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _pandas() -> Any:
    return import_extra("pandas", "tables")
