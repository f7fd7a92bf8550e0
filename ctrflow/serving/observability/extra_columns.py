"""The columns of a request that the model does not read, which the request log keeps for later models.

Nothing has checked these values, so they may be of any type, and a caller may send any number of names.
"""

import json
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import msgpack
import numpy as np
import pyarrow as pa

from ctrflow.data.sources.request_logs import PREFIX
from ctrflow.data.values.columns import fold

log = logging.getLogger(__name__)

MAX_COLUMNS, MAX_NAME_LENGTH, MAX_DEPTH = 1000, 256, 8
# A column that few rows have still takes memory in all the others. These are the most such nulls.
MAX_NULLS_IN_REQUEST, MAX_NULLS_IN_FILE = 1 << 20, 1 << 24
VALUE_BYTES = 64  # about what a Python value takes
BYTES_PER_PACKED_BYTE = 8  # about what a byte of MessagePack takes as a part of Python lists and texts
RENAMED = "sent_"  # goes before a caller's name that starts as the log's own names do

_ODD_VALUE = (pa.ArrowException, ValueError, TypeError, OverflowError, RecursionError)


class ExtraColumns(NamedTuple):
    """One request's unread columns."""

    values: dict[str, list[Any]]  # by name, with a value for each row, or one that all rows share
    size: int  # an estimate of their bytes in memory, in which a shared value counts once for each row


def extra_columns(sent: Any, rows: int, read: Collection[str]) -> ExtraColumns:
    """Returns the columns of a list of records, or of a dict of columns, that are not among those `read`.

    As in a file, a nested object gives columns such as `user.city`.
    """
    is_records = isinstance(sent, list | tuple)
    if not (names := (set().union(*sent) if is_records else set(sent)).difference(read)):
        return ExtraColumns({}, 0)
    if is_records:
        found = _of_records(sent, names)
    else:
        found = ((name, _as_list(cells)) for name, cells in sent.items() if name in names)
    values: dict[str, list[Any]] = {}
    size, taken = 0, set(map(fold, read))
    for name, cells in _flattened(found, rows):
        name = RENAMED + name if fold(name).startswith(PREFIX) and fold(name) not in taken else name
        if fold(name) in taken or not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
            continue
        if len(values) == MAX_COLUMNS:
            _warn_of_lost_columns()
            break
        try:
            packed = len(msgpack.packb(cells, default=str, unicode_errors="replace"))
        except _ODD_VALUE:  # nested too deeply
            continue
        per_byte = 1 if set(map(type, cells)).isdisjoint((list, dict)) else BYTES_PER_PACKED_BYTE
        size += VALUE_BYTES * rows + per_byte * packed * (rows // len(cells))
        taken.add(fold(name))
        values[name] = cells
    return ExtraColumns(values, size)


def extra_arrays(
    requests: Sequence[ExtraColumns], counts: np.ndarray, taken: Iterable[str]
) -> Iterator[tuple[str, pa.Array]]:
    """Yields each column that any of the requests has, as an array with all their rows.

    `counts` is [requests]: each one's rows. Names that differ only in letter case are one column, as they are
    to a reader, and the `taken` names are left out.
    """
    pieces: dict[str, list[tuple[int, list[Any]]]] = {}
    spellings, filled, left_out = dict[str, str](), Counter[str](), set(map(fold, taken))
    for number, request in enumerate(requests):
        for name, cells in request.values.items():
            if (folded := fold(name)) not in left_out:
                name = spellings.setdefault(folded, name)
                pieces.setdefault(name, []).append((number, cells))
                filled[name] += int(counts[number])
    request_of_row = np.arange(len(counts)).repeat(counts)
    row = np.arange(len(request_of_row)) - (counts.cumsum() - counts)[request_of_row]
    for name in sorted(_most_filled(filled, len(row), MAX_NULLS_IN_FILE)):
        lengths = np.zeros(len(counts), np.int64)
        lengths[[number for number, _ in pieces[name]]] = [len(cells) for _, cells in pieces[name]]
        own = lengths[request_of_row]
        places = (lengths.cumsum() - lengths)[request_of_row] + np.minimum(row, own - 1)
        values = _as_array(list(chain.from_iterable(cells for _, cells in pieces[name])))
        yield name, values.take(pa.array(places, mask=own == 0))


def _of_records(records: Sequence[Mapping[Any, Any]], names: set[Any]) -> Iterator[tuple[Any, list[Any]]]:
    filled = Counter(chain.from_iterable(records))
    wanted = Counter({name: count for name, count in filled.items() if name in names})
    for name in _most_filled(wanted, len(records), MAX_NULLS_IN_REQUEST):
        yield name, [record.get(name) for record in records]


def _flattened(
    columns: Iterable[tuple[Any, list[Any]]], rows: int, depth: int = 0
) -> Iterator[tuple[str, list[Any]]]:
    """Yields the columns that fit the request's rows, and in place of objects, a column for each field."""
    for name, cells in columns:
        if len(cells) not in (1, rows):
            continue
        if depth < MAX_DEPTH and dict in set(map(type, cells)):
            objects = [cell if type(cell) is dict else {} for cell in cells]
            fields = _of_records(objects, set().union(*objects))
            yield from _flattened(((f"{name}.{field}", own) for field, own in fields), rows, depth + 1)
            cells = [None if type(cell) is dict else cell for cell in cells]
            if cells.count(None) == len(cells):
                continue
        yield str(name), cells


def _most_filled(filled: Counter[Any], rows: int, max_nulls: int) -> list[Any]:
    """Returns the names that most rows have, as far as the limits on columns and on nulls allow."""
    ranked = filled.most_common(MAX_COLUMNS)
    nulls = np.cumsum([rows - count for _, count in ranked])
    names = [name for (name, _), total in zip(ranked, nulls, strict=True) if total <= max_nulls]
    if len(names) < len(filled):
        _warn_of_lost_columns()
    return names


@cache
def _warn_of_lost_columns() -> None:
    log.warning("Warning: callers send too many columns, so the request log leaves out the rarest.")


def _as_list(cells: Any) -> list[Any]:
    """Returns a column as Python values. A lone value becomes a column that all rows share."""
    if isinstance(cells, pa.Array):
        if pa.types.is_floating(cells.type):  # by way of text, so that 0.1 does not become 0.10000000149
            cells = cells.cast(pa.float32()) if cells.type == pa.float16() else cells
            cells = cells.cast(pa.string()).cast(pa.float64())
        elif pa.types.is_list(cells.type) and cells.type.value_type == pa.float16():
            cells = cells.cast(pa.list_(pa.float32()))
        return list(cells.to_pylist())
    try:
        cells = cells.tolist() if hasattr(cells, "tolist") else cells
    except _ODD_VALUE:  # packed values that are not valid
        return []
    return cells if isinstance(cells, list) else [cells]


def _as_array(values: list[Any]) -> pa.Array:
    """Returns numbers, booleans, texts or lists of those in their own type, and any mixture as text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {list}:
        lists = [value or () for value in values]
        items = list(chain.from_iterable(lists))
        if set(map(type, items)).isdisjoint((list, dict)):
            offsets = np.cumsum([0, *map(len, lists)], dtype=np.int32)
            is_null = pa.array([value is None for value in values])
            return pa.ListArray.from_arrays(offsets, _as_array(items), mask=is_null)
    elif kinds in ({str}, {bool}, {int}, {float}, {int, float}):
        try:
            return pa.array(values)  # Arrow refuses an integer that a float would round
        except _ODD_VALUE:
            pass
    return pa.array(list(map(_as_text, values)), pa.string())


def _as_text(value: Any) -> str | None:
    """Returns a value as valid Unicode. Any value but a text is written as JSON."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if value is None:
        return None
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_unknown)
    except _ODD_VALUE:
        return None
    return text.encode(errors="replace").decode()


def _unknown(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
