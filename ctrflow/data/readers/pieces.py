"""Pieces of one large file, which several processes can read side by side."""

import os
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from ctrflow.data.readers.text import MAX_ROW_BYTES
from ctrflow.data.values.columns import Column
from ctrflow.jit import jit
from ctrflow.threads import in_threads

_SCANNED_BYTES = 4 << 20  # at a time


@dataclass(frozen=True)
class Piece:
    """Some consecutive rows of a file."""

    span: range  # the bytes of a text file, or the row groups of a Parquet file
    before: int  # how many lines of text, or how many rows, come before it
    # For each label, the first row with 0 and the first with -1. Reading fills this.
    non_clicks: dict[Column, dict[int, int]] = field(default_factory=dict)


def text_pieces(path: Path, size: int, allows_commas: bool) -> list[Piece]:
    """Cuts a file into pieces of whole lines, of about `size` bytes. Returns none if lines depend on others.

    They may do so if the file has a quote, which can hold a line break, or a comma that may mark decimals.
    A carriage return without a line feed ends a line too, so it would upset the count of lines.
    """
    with path.open("rb") as file:
        total, starts = os.fstat(file.fileno()).st_size, [0]
        while starts[-1] + size + size // 2 < total:
            file.seek(starts[-1] + size)
            if not file.readline(MAX_ROW_BYTES + 1).endswith(b"\n"):
                return []
            starts.append(file.tell())
        spans = [range(start, stop) for start, stop in pairwise([*starts, total]) if start < stop]

        def count_lines(span: range) -> int | None:
            counts = np.zeros(4, np.int64)
            for at in span[::_SCANNED_BYTES]:
                count = min(_SCANNED_BYTES, span.stop - at)
                counts += _scan(np.frombuffer(os.pread(file.fileno(), count + 1, at), np.uint8), count)
            lines, quotes, commas, lone_returns = counts.tolist()
            return None if quotes or lone_returns or (commas and not allows_commas) else lines

        lines = []
        for found in in_threads(count_lines, spans):
            if found is None:
                return []
            lines.append(found)
    return list(map(Piece, spans, accumulate(lines, initial=0)))


@jit(nogil=True)
def _scan(data: np.ndarray, count: int) -> tuple[int, int, int, int]:
    """Counts the line feeds, quotes, commas and lone carriage returns in the first `count` bytes."""
    lines = quotes = commas = returns = np.int32(0)
    for at in range(min(count, len(data))):
        lines, quotes = np.int32(lines + (data[at] == 10)), np.int32(quotes + (data[at] == 34))
        commas = np.int32(commas + (data[at] == 44))
    for at in range(min(count, len(data) - 1)):
        returns = np.int32(returns + ((data[at] == 13) & (data[at + 1] != 10)))
    return int(lines), int(quotes), int(commas), int(returns)
