"""Choosing which tables are replicated, placed whole or split, so that processes get even work and memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ctrflow.config.train import Sharding
from ctrflow.training.planner.demand import Demand
from ctrflow.training.planner.plan import ProcessPlan, TablePlan

SENT_COST = 8  # sending a byte to another GPU takes about as long as reading this many from local memory
# A process may hold this many times its share of the tables, and this many bytes more.
MOST_MEMORY, SLACK_BYTES = 1.25, 32 << 20


class Sharded(NamedTuple):
    """The place of each table, and the resulting load on each process."""

    tables: tuple[TablePlan, ...]
    processes: tuple[ProcessPlan, ...]


@dataclass(frozen=True)
class Balancer:
    """Places a model's tables on `count` processes."""

    demand: Demand
    count: int  # the number of processes
    wire_bytes: int  # the size of one embedding value as it is sent between processes
    has_gpu: bool

    def balance(self, chosen: Mapping[int, Sharding], capacity: float) -> Sharded:
        """Try splitting more and more of the heaviest tables, and return the best placement by `_cost`.

        `chosen` has the placements that the config fixes, by table number. `capacity` is each process's
        memory in bytes. Splitting a table evens out memory and lookups, but every process must then send a
        partial embedding for every row of the batch.
        """
        tables = self.demand.tables
        small = {n: "replicated" for n, table in enumerate(tables) if self._is_small(table)}
        fixed: dict[int, Sharding] = {**small, **chosen}  # type: ignore[dict-item]
        free = sorted(set(range(len(tables))) - set(fixed), key=lambda n: (-self._load(tables[n]), n))
        sizes = {min(size, len(free)) for size in [*range(16), *(2**n for n in range(4, 15))]}
        tries = [self._place(fixed | dict.fromkeys(free[:size], "split")) for size in sorted(sizes)]
        return min(tries, key=lambda placed: self._cost(placed, capacity))

    @property
    def _rows(self) -> int:
        """The rows of a batch that each process trains on."""
        return -(-self.demand.batch_size // self.count)

    def _is_small(self, table: TablePlan) -> bool:
        """Whether replicating a table is cheaper than exchanging its embeddings and their gradients."""
        return 4 * table.rows <= self.wire_bytes * table.lookups * self._rows

    def _work(self, table: TablePlan) -> float:
        """The bytes that a table's lookups and updates move for one row of the data."""
        return table.dim * (table.ids_per_row * (4 + self.wire_bytes) + table.lookups * self.wire_bytes)

    def _load(self, table: TablePlan) -> float:
        """A table's share of all tables' memory or of their work, whichever is larger."""
        return max(table.size / self._totals[0], self._work(table) / self._totals[1])

    @cached_property
    def _totals(self) -> tuple[float, float]:
        """The memory and the work of all tables together."""
        return sum(table.size for table in self.demand.tables), sum(map(self._work, self.demand.tables))

    def _place(self, places: Mapping[int, Sharding]) -> Sharded:
        """Place every table that `places` leaves out whole, heaviest first, on the least loaded process.

        A tie goes to the lowest rank.
        """
        tables = [
            t.model_copy(update={"place": places.get(n, "whole")}) for n, t in enumerate(self.demand.tables)
        ]
        loads = np.zeros((self.count, 2))
        for number in sorted(range(len(tables)), key=lambda n: -self._load(tables[n])):
            table = tables[number]
            if table.place == "whole":
                load = np.divide([table.size, self._work(table)], self._totals)
                process = int((loads + load).max(axis=1).argmin())
                loads[process] += load
                tables[number] = table.model_copy(update={"process": process})
        return Sharded(tuple(tables), self._process_plans(tables))

    def _process_plans(self, tables: Sequence[TablePlan]) -> tuple[ProcessPlan, ...]:
        """Estimate each process's memory and traffic, for tables that have been placed."""
        count, rows, others = self.count, self._rows, self.count - 1
        # For each process: its tables' bytes, and the ids, bags and columns that it pools for a data row.
        memory, ids, bags, width = np.zeros((4, count))
        local_ids = 0.0  # a data row's ids in the replicated tables
        copies = [table for table in tables if table.place == "replicated"]
        for number, table in enumerate(tables):
            held = np.array([len(table.rows_of(process, count)) for process in range(count)])
            memory += held * (table.size // table.rows)
            if table.place == "replicated":
                local_ids += table.ids_per_row
                continue
            holds = np.ones(count) if table.place == "split" else held > 0
            ids += table.ids_per_row * (
                self.demand.shares(number, count) if table.place == "split" else holds
            )
            bags += holds * table.lookups
            width += holds * table.lookups * table.dim
        # The values in the all-reduce. A replicated row takes the widest dim, and one flag.
        row_values = max((table.dim for table in copies), default=0) + 1
        summed = self.demand.dense_weights + sum(table.rows for table in copies) * row_values
        looked_up = rows * (count * ids + local_ids)
        return tuple(
            ProcessPlan(
                table_bytes=int(memory[n]),
                working_bytes=self.demand.working_bytes(
                    rows, looked_up[n], count * rows * width[n], self.has_gpu
                ),
                ids=round(looked_up[n]),
                sent_ids=round(4 * rows * (ids.sum() - ids[n] + bags.sum() - bags[n])),
                sent_vectors=round(self.wire_bytes * rows * (others * width[n] + width.sum() - width[n])),
                sent_sums=round(2 * 4 * summed * others / count),
            )
            for n in range(count)
        )

    def _cost(self, placed: Sharded, capacity: float) -> tuple[float, bool, float]:
        """A sort key, lower being better: the bytes that do not fit, whether memory is uneven, and time."""
        processes = placed.processes
        memory = [process.table_bytes for process in processes]
        lacking = max(max(process.table_bytes + process.working_bytes for process in processes) - capacity, 0)
        is_uneven = max(memory) > MOST_MEMORY * sum(memory) / self.count + SLACK_BYTES
        id_bytes = self._totals[1] / max(sum(table.ids_per_row for table in placed.tables), 1e-9)
        sent = max(process.sent_ids + process.sent_vectors for process in processes)
        return lacking, is_uneven, id_bytes * max(process.ids for process in processes) + SENT_COST * sent
