"""The rows of a table that one process holds, and moving them to and from whole tables a piece at a time."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrflow.features.operators.coder import PADDING
from ctrflow.kernels import Table
from ctrflow.kernels.embedding.layout import Layout
from ctrflow.stages import flush
from ctrflow.training.distributed.process_group import ProcessGroup

PIECE_VALUES = 1 << 22


class RowRange(NamedTuple):
    """A table that is split deals its rows out in turn, since the first ones are the most read."""

    values: Tensor  # writable, with a row for each of `rows`
    rows: range  # of the whole. A scalar counts as one row
    is_copy: bool = False  # the leader has the same, and stores it

    @classmethod
    def common(cls, values: Tensor, group: ProcessGroup) -> "RowRange":
        """What every process has all of."""
        return cls(values, range(len(torch.atleast_1d(values))), not group.leads)

    def pieces(self, values: int = PIECE_VALUES) -> Iterator["RowRange"]:
        size = max(values // max(self.values.shape[1:].numel(), 1), 1)
        for start in range(0, len(self.rows), size):
            piece = slice(start, start + size)
            yield self._replace(values=torch.atleast_1d(self.values)[piece], rows=self.rows[piece])

    def take_from(self, other: "RowRange") -> None:
        """Copy the rows that both have."""
        if both := common_rows(self.rows, other.rows):
            torch.atleast_1d(self.values)[_places(both, self.rows)].copy_(
                other.values[_places(both, other.rows)]
            )


def common_rows(some: range, others: range) -> range:
    period, start = int(np.lcm(some.step, others.step)), max(some.start, others.start)
    first = next((row for row in range(start, start + period) if row in some and row in others), None)
    return range(0) if first is None else range(first, min(some.stop, others.stop), period)


def _places(some: range, rows: range) -> slice:
    return slice(rows.index(some[0]), rows.index(some[-1]) + 1, some.step // rows.step)


def fill_at_random(shapes: Sequence[Table], weights: Mapping[int, RowRange], device: torch.device) -> None:
    """Every process draws all tables in the same pieces, and keeps its rows, so placing changes none."""
    layout, drawn, done = Layout(shapes, None), torch.empty(0, device=device), 0
    for number, (table, first) in enumerate(zip(shapes, layout.first_element, strict=True)):
        size = PIECE_VALUES // table.dim
        for row in range(0, table.rows, size):
            rows = range(row, min(row + size, table.rows))
            start, stop = first + rows.start * table.dim, first + rows.stop * table.dim
            while done < stop:  # `drawn` holds the values just before `done`
                new = torch.empty(min(PIECE_VALUES, layout.elements - done), device=device).normal_(std=0.01)
                drawn, done = torch.cat([drawn[len(drawn) - max(done - start, 0) :], new]), done + len(new)
            values = drawn[start - done :][: stop - start].view(-1, table.dim)
            if PADDING in rows:
                values[PADDING] = 0  # training never reads it; the exported graph pads bags with it
            if number in weights:
                weights[number].take_from(RowRange(values, rows))


def write_whole(path: Path, own: RowRange, group: ProcessGroup) -> None:
    """As a .npy file. Every process that has a slice of it calls this."""
    pieces = _gathered(own, group) if own.rows.step > 1 else (piece.values for piece in own.pieces())
    if own.is_copy:
        return
    if own.rows.step > 1 and not group.leads:
        for _ in pieces:
            pass
        return
    kind = np.lib.format.dtype_to_descr(own.values[:0].cpu().numpy().dtype)
    header = {"descr": kind, "fortran_order": False, "shape": (own.rows.stop, *own.values.shape[1:])}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for piece in pieces:
            file.write(piece.cpu().contiguous().numpy().data)
    flush(path)  # another machine may publish the folder


def _gathered(own: RowRange, group: ProcessGroup) -> Iterator[Tensor]:
    """The leader gets the whole in pieces, and the others get nothing."""
    size = max(PIECE_VALUES // own.values.shape[1:].numel() // group.count, 1)
    longest = -(-own.rows.stop // group.count)
    for start in range(0, longest, size):
        piece = torch.zeros(min(size, longest - start), *own.values.shape[1:], dtype=own.values.dtype)
        values = own.values[start : start + size]
        piece[: len(values)] = values
        if (of_each := group.gather(piece)) is not None:
            yield torch.stack(of_each, dim=1).flatten(0, 1)[: own.rows.stop - start * group.count]
