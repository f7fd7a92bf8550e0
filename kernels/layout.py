"""Where each table lies in memory, and the records that both back ends share."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

import torch

MAX_DIM = 4096  # a kernel holds a whole row in registers

Optimizer = Literal["sgd", "rowwise_adagrad"]


@dataclass(frozen=True)
class Table:
    """An embedding table of `rows` vectors of length `dim`. An empty bag pools to zeros."""

    rows: int
    dim: int
    pooling: Literal["sum", "mean"] = "sum"

    def __post_init__(self) -> None:
        if self.rows < 1 or not 1 <= self.dim <= MAX_DIM:
            raise ValueError(f"A table needs at least one row and a dim from 1 to {MAX_DIM}, not {self}.")
        if self.pooling not in ("sum", "mean"):
            raise ValueError(f"Pooling is 'sum' or 'mean', not {self.pooling!r}.")


class Layout:
    """Tables lie one after another, row-major, in one flat buffer. Rows are also numbered across tables.

    Each `first_*` list has one entry for each table, and then the total.
    """

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tuple(tables)
        self.first_element = [0, *accumulate(table.rows * table.dim for table in tables)]
        self.first_row = [0, *accumulate(table.rows for table in tables)]
        self.first_column = [0, *accumulate(table.dim for table in tables)]
        self.max_dim = max(table.dim for table in tables)

    def describe(self) -> torch.Tensor:
        """[tables, 6] int64, for the device: rows, dim, is mean, first element, first row, first column."""
        starts = zip(self.first_element, self.first_row, self.first_column, strict=True)
        return torch.tensor(
            [
                [t.rows, t.dim, t.pooling == "mean", *start]
                for t, start in zip(self.tables, starts, strict=False)
            ]
        )

    # A fault is one integer, so that a kernel can report it with one atomic: 0 for none,
    # t + 1 for a bad id in table t, and this, the largest, for bad offsets.
    @property
    def offsets_fault(self) -> int:
        return len(self.tables) + 1

    def error(self, fault: int) -> Exception:
        if fault == self.offsets_fault:
            return ValueError("Offsets must start at 0, never fall, and end at the number of indices.")
        rows = self.tables[fault - 1].rows
        return IndexError(f"Table {fault - 1} has {rows} rows, but was given an id outside 0 to {rows - 1}.")


class Storage(NamedTuple):
    layout: Layout
    description: torch.Tensor  # Layout.describe(), on the device
    weight: torch.Tensor  # [elements] float32
    squares: torch.Tensor  # [rows] float32: Adagrad's running sum; empty under SGD
    fault: torch.Tensor  # [1] int32: the worst fault since the last check


class Step(NamedTuple):
    optimizer: Optimizer
    lr: float
    eps: float


class Lookups(NamedTuple):
    """What forward leaves for backward, with one entry for each id."""

    row: torch.Tensor  # numbered across tables
    bag: torch.Tensor  # table * batch + sample
    scale: torch.Tensor  # 1, or 1 / length under mean pooling
    fault: torch.Tensor  # [1] int32: this batch's fault; a faulty batch updates nothing
