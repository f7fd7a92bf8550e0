"""Where each table lies in memory, and where each feature lies in the output."""

import operator
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from math import gcd
from typing import Literal, NamedTuple, get_args

import torch

MAX_DIM = 4096  # a kernel holds a whole row in registers
MAX_ROWS = 2**31 - 1  # the sort packs an id into 31 bits
MAX_FEATURES = 8192  # the sort holds a count for each in registers
_ALIGN = 128  # elements; rows of a new dim start on a cache line, whatever came before

Pooling = Literal["sum", "mean", "none"]


@dataclass(frozen=True)
class Table:
    """An embedding table of `rows` vectors of length `dim`. An empty bag pools to zeros."""

    rows: int
    dim: int
    pooling: Pooling = "sum"

    def __post_init__(self) -> None:
        for name in ("rows", "dim"):  # NumPy's integers are welcome, but would overflow in products
            object.__setattr__(self, name, operator.index(getattr(self, name)))
        if not (1 <= self.rows <= MAX_ROWS and 1 <= self.dim <= MAX_DIM):
            raise ValueError(f"A table has 1 to {MAX_ROWS:,} rows and a dim from 1 to {MAX_DIM}, not {self}.")
        if self.pooling not in get_args(Pooling):
            raise ValueError(f"Pooling is one of {get_args(Pooling)}, not {self.pooling!r}.")


class Block(NamedTuple):
    """Neighbouring tables of one dim. They are one matrix in memory, so one torch call serves them all."""

    dim: int
    rows: int
    first_row: int
    first_element: int
    # The features that read these tables, in runs of consecutive numbers. A run is pooled wholly, or not at
    # all.
    runs: list[range]

    def matrix(self, flat: torch.Tensor) -> torch.Tensor:
        """The block's [rows, dim] view of a flat buffer that has a value for every element."""
        return flat[self.first_element : self.first_element + self.rows * self.dim].view(self.rows, self.dim)


class Layout:
    """The places of a module's tables in its buffers, and of its features in the output.

    Tables lie one after another, row-major, in one flat buffer of `elements` values. Their rows are also
    numbered across tables, up to `rows`. `first_element` and `first_row` say where each table starts.
    `features` gives each feature's table, and `first_column` its place in an output of `width` columns, of
    which the last `spare` are left unwritten.

    The first `unpooled` features are not pooled. Each of their ids is an *item*, and gets a row of `item_dim`
    values. These rows follow the pooled ones in the output. All features are unpooled if the tables' pooling
    is "none", and otherwise the first `sequences` are.
    """

    def __init__(
        self, tables: Sequence[Table], features: Sequence[int] | None, spare: int = 0, sequences: int = 0
    ) -> None:
        self.tables = tuple(tables)
        self.features = tuple(range(len(tables)) if features is None else map(operator.index, features))
        if not self.tables or len(self.features) > MAX_FEATURES:
            raise ValueError(f"Give at least one table, and at most {MAX_FEATURES:,} features.")
        if wrong := [table for table in tables if not isinstance(table, Table)]:
            raise TypeError(f"Give each table as Table(rows, dim), not as {wrong[0]!r}.")
        if unknown := set(self.features) - set(range(len(tables))):
            raise ValueError(
                f"features names tables 0 to {len(tables) - 1}, so table {min(unknown)} is not there."
            )
        if unused := set(range(len(tables))) - set(self.features):
            raise ValueError(f"features must name every table, but table {min(unused)} is left out.")
        self.pooled = self.tables[0].pooling != "none"
        if any((table.pooling != "none") != self.pooled for table in tables):
            raise ValueError("Pooled and unpooled tables have outputs of different shapes: use two modules.")

        if operator.index(spare) < 0 or (spare and not self.pooled):
            raise ValueError(f"spare_columns is for pooled tables, and cannot be negative. It is {spare}.")

        self.first_element, self.elements = [], 0
        for before, table in zip((None, *tables), tables, strict=False):
            if before and before.dim != table.dim:
                self.elements += -self.elements % _ALIGN
            self.first_element.append(self.elements)
            self.elements += table.rows * table.dim
        *self.first_row, self.rows = accumulate((table.rows for table in tables), initial=0)

        dims = [self.tables[table].dim for table in self.features]
        self.max_dim = max(dims)
        self.unit = gcd(*dims, spare)  # every feature's place in the output is a multiple of this
        self.unpooled = sequences if self.pooled else len(dims)
        self.item_dim = max(dims[: self.unpooled], default=0)
        *self.first_column, self.width = accumulate([0] * self.unpooled + dims[self.unpooled :], initial=0)
        self.width, self.spare = self.width + spare, spare
        self.has_mean = any(table.pooling == "mean" for table in tables)
        # The order in which the kernels take features: by falling dim, with those of one table together.
        self.feature_order = sorted(
            range(len(dims)), key=lambda feature: (-dims[feature], self.features[feature])
        )
        by_dim = groupby(range(len(tables)), key=lambda table: self.tables[table].dim)
        self.blocks = [self._block(set(members)) for _, members in by_dim]

    def _block(self, tables: set[int]) -> Block:
        by_use = groupby(
            range(len(self.features)), key=lambda n: (self.features[n] in tables, n < self.unpooled)
        )
        runs = [list(features) for (inside, _), features in by_use if inside]
        first, rows = min(tables), sum(self.tables[table].rows for table in tables)
        places = (self.first_row[first], self.first_element[first])
        return Block(self.tables[first].dim, rows, *places, [range(run[0], run[-1] + 1) for run in runs])

    def table_and_row(self, row: int) -> tuple[int, int]:
        """Turn a row that is numbered across tables into its table and its row there."""
        table = bisect(self.first_row, row) - 1
        return table, row - self.first_row[table]

    def table_info(self) -> torch.Tensor:
        """[tables, 4] int64, for kernels: each table's rows, dim, first element and first row."""
        places = zip(self.tables, self.first_element, self.first_row, strict=True)
        return torch.tensor([[t.rows, t.dim, element, row] for t, element, row in places], device="cpu")

    def feature_info(self) -> torch.Tensor:
        """[features, 4] int64, in `feature_order`: the feature, its table, its first column, and is mean."""
        means = [self.tables[table].pooling == "mean" for table in self.features]
        return torch.tensor(
            [[f, self.features[f], self.first_column[f], means[f]] for f in self.feature_order], device="cpu"
        )

    def split_output(self, out: torch.Tensor, samples: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The two parts of an output or its gradient: [samples, width] pooled, and [items, item_dim]."""
        size = samples * self.width
        pooled, items = out.flatten().split([size, out.numel() - size])
        return pooled.view(samples, self.width), items.view(
            len(items) // max(self.item_dim, 1), self.item_dim
        )

    def views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """Each table's [rows, dim] part of a buffer with a value for every element."""
        places = zip(self.tables, self.first_element, strict=True)
        return [flat[at : at + table.rows * table.dim].view(table.rows, table.dim) for table, at in places]
