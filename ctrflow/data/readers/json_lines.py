"""Reading JSON Lines as batches of raw cells.

Arrow's own reader would round large ids, and refuse columns of mixed types.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from ctrflow.config.data import FileFormat
from ctrflow.data.readers.file_end import FileEnd
from ctrflow.data.readers.text import EmptyLines, read_lines
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.values.cells import Cells
from ctrflow.data.values.checking import RawRows
from ctrflow.data.values.columns import MAX_COLUMNS, Column, fold
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.errors import InputError

MAX_BLOCKS_FOR_NAMES = 16
MAX_BAD_ROWS_FOR_NAMES = 100_000
MAX_BATCH_CELLS = 8 << 20  # a key that a row lacks takes no bytes of the file, and yet is a cell


class JsonLinesFile:
    """A JSON Lines file. A key that a row lacks is null, and nested objects give columns such as `user.city`.

    `names` are the keys in the first blocks, which are read until all the `wanted` names have been seen.
    """

    def __init__(self, file: DataFile, form: FileFormat, wanted: Sequence[str]) -> None:
        self._file, self._encoding = file, form.encoding
        self.end = FileEnd()
        names: dict[str, None] = {}
        lenient = Quarantine(MAX_BAD_ROWS_FOR_NAMES)
        try:
            for count, (records, _) in enumerate(self._records(lenient), 1):
                names |= dict.fromkeys(key for record in records for key in record)
                has_all = set(map(fold, wanted)) <= set(map(fold, names))
                if has_all or count == MAX_BLOCKS_FOR_NAMES or len(names) > MAX_COLUMNS or not records:
                    break
        except InputError:
            if lenient.first is None or lenient.rows <= lenient.limit:
                raise
            raise lenient.first from None
        if not names:
            try:
                next(self._records(Quarantine()), None)  # raises for the first row that is not JSON
            except InputError as error:
                raise self.end.explain(error) from None
        self.names = list(names or wanted)

    def batches(self, columns: dict[Column, int], quarantine: Quarantine) -> Iterator[RawRows]:
        """Yields the raw cells of `columns`, each of which is given with its index in `names`."""
        exact = {self.names[place] for place in columns.values()}
        size = max(MAX_BATCH_CELLS // len(columns), 1)
        pieces = (
            (records[start : start + size], numbers[start : start + size])
            for records, numbers in self._records(quarantine)
            for start in range(0, len(records), size)
        )
        for records, numbers in pieces:
            spellings: dict[str, list[str]] = {}
            for key in sorted(set[str]().union(*records) - exact):
                spellings.setdefault(fold(key), []).append(key)
            cells = {}
            for column, place in columns.items():
                name = self.names[place]
                values = [record.get(name) for record in records]
                for other in spellings.get(fold(name), []):
                    values = [
                        v if name in r else r.get(other, v) for r, v in zip(records, values, strict=True)
                    ]
                cells[column.name] = _as_array(values)
            yield RawRows(cells, np.array(numbers))

    def _records(self, quarantine: Quarantine) -> Iterator[tuple[list[dict[str, Any]], list[int]]]:
        empty_lines, count = EmptyLines(self._file), 0
        self.end.is_open = False  # the file is read more than once
        for lines in read_lines(self._file, self._encoding, end=self.end):
            is_empty = np.asarray(pc.utf8_is_space(lines))
            rows, count = count + 1 + np.flatnonzero(~is_empty), count + len(lines)
            self.end.note_rows(count)
            records, numbers = [], []
            for row, line in zip(rows.tolist(), empty_lines.drop(lines, is_empty).to_pylist(), strict=True):
                try:
                    if not isinstance(record := from_json(line[:-1]), dict):
                        raise ValueError(f"it is a {type(record).__name__}")
                except ValueError as error:
                    bad = InputError(f"this is not a JSON object: {error}.", "Write one object on each line.")
                    quarantine.add(bad.at(str(self._file), row), line[:-1])
                    continue
                records.append(flatten(record) if line.count("{") > 1 else record)
                numbers.append(row)
            yield records, numbers


def flatten(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a record with a further key, such as `user.city`, for each field of a nested object.

    The object stays too, so that a column which holds one is refused, and not taken for null.
    """
    flat = dict(record)
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": cell for inner, cell in flatten(value).items()}
    return flat


def _as_array(values: list[Any]) -> Cells:
    """Returns an Arrow array, which is checked faster, if the values have one type that it holds exactly."""
    if set(map(type, values)) - {type(None)} in ({str}, {int}, {float}):
        try:
            return pa.array(values)
        except (OverflowError, pa.ArrowInvalid):
            pass
    return values
