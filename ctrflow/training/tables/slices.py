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

PIECE_VALUES = 1 << 22  # tables are drawn, copied and written this many values at a time, to bound memory


class RowRange(NamedTuple):
    """The rows of a tensor that one process holds.

    A split table gives its rows to the processes in turn, since its first rows are the most read. So `rows`
    may have a step.
    """

    values: Tensor  # writable, with a row for each of `rows`
    rows: range  # the rows' numbers in the whole tensor. A scalar counts as one row
    is_copy: bool = False  # whether the leader holds the same rows, and so is the one to store them

    @classmethod
    def common(cls, values: Tensor, group: ProcessGroup) -> "RowRange":
        """The range of a tensor that every process holds whole."""
        return cls(values, range(len(torch.atleast_1d(values))), not group.leads)

    def pieces(self, values: int = PIECE_VALUES) -> Iterator["RowRange"]:
        """Yield views of consecutive rows. Each has at most `values` values, but at least one row."""
        size = max(values // max(self.values.shape[1:].numel(), 1), 1)
        for start in range(0, len(self.rows), size):
            piece = slice(start, start + size)
            yield self._replace(values=torch.atleast_1d(self.values)[piece], rows=self.rows[piece])

    def take_from(self, other: "RowRange") -> None:
        """Copy from `other` the rows that both ranges have."""
        if both := common_rows(self.rows, other.rows):
            torch.atleast_1d(self.values)[_places(both, self.rows)].copy_(
                other.values[_places(both, other.rows)]
            )


def common_rows(rows_a: range, rows_b: range) -> range:
    """The intersection of two rising ranges."""
    period = int(np.lcm(rows_a.step, rows_b.step))
    start = max(rows_a.start, rows_b.start)
    first = next((row for row in range(start, start + period) if row in rows_a and row in rows_b), None)
    return range(0) if first is None else range(first, min(rows_a.stop, rows_b.stop), period)


def _places(subset: range, rows: range) -> slice:
    """The positions in `rows` of a subset of them."""
    return slice(rows.index(subset[0]), rows.index(subset[-1]) + 1, subset.step // rows.step)


def fill_at_random(shapes: Sequence[Table], weights: Mapping[int, RowRange], device: torch.device) -> None:
    """Give the rows in `weights`, which is keyed by table number, their initial random values.

    Every process draws all the tables in `shapes` in the same pieces, and keeps its own rows. So the values
    do not depend on the placement.
    """
    layout = Layout(shapes, None)
    drawn, done = torch.empty(0, device=device), 0  # the last values that were drawn, and the count of all
    for number, (table, first) in enumerate(zip(shapes, layout.first_element, strict=True)):
        size = PIECE_VALUES // table.dim
        for row in range(0, table.rows, size):
            rows = range(row, min(row + size, table.rows))
            start, stop = first + rows.start * table.dim, first + rows.stop * table.dim
            while done < stop:
                new = torch.empty(min(PIECE_VALUES, layout.elements - done), device=device).normal_(std=0.01)
                drawn = torch.cat([drawn[len(drawn) - max(done - start, 0) :], new])
                done += len(new)
            values = drawn[start - done :][: stop - start].view(-1, table.dim)
            if PADDING in rows:
                values[PADDING] = 0  # training never reads this row, and the exported graph pads bags with it
            if number in weights:
                weights[number].take_from(RowRange(values, rows))


def write_whole(path: Path, part: RowRange, group: ProcessGroup) -> None:
    """Write the whole tensor of which `part` is this process's range, as a .npy file.

    Every process that holds a range of the tensor must call this. The leader writes a split tensor.
    """
    pieces = _gathered(part, group) if part.rows.step > 1 else (piece.values for piece in part.pieces())
    if part.is_copy:
        return
    if part.rows.step > 1 and not group.leads:
        for _ in pieces:  # each turn sends a piece to the leader
            pass
        return
    kind = np.lib.format.dtype_to_descr(part.values[:0].cpu().numpy().dtype)
    header = {"descr": kind, "fortran_order": False, "shape": (part.rows.stop, *part.values.shape[1:])}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for piece in pieces:
            file.write(piece.cpu().contiguous().numpy().data)
    flush(path)  # another machine may publish the folder


def _gathered(part: RowRange, group: ProcessGroup) -> Iterator[Tensor]:
    """Gather a split tensor.

    On the leader this yields all its rows in pieces, and elsewhere it yields nothing.
    """
    size = max(PIECE_VALUES // part.values.shape[1:].numel() // group.count, 1)
    longest = -(-part.rows.stop // group.count)
    for start in range(0, longest, size):
        piece = torch.zeros(min(size, longest - start), *part.values.shape[1:], dtype=part.values.dtype)
        values = part.values[start : start + size]
        piece[: len(values)] = values
        if (of_each := group.gather(piece)) is not None:
            yield torch.stack(of_each, dim=1).flatten(0, 1)[: part.rows.stop - start * group.count]
