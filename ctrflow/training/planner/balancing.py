"""Which tables are replicated, placed whole or split, so that processes have even work and memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ctrflow.config.train import Sharding
from ctrflow.training.planner.demand import Demand
from ctrflow.training.planner.plan import ProcessPlan, TablePlan

SENT_COST = 8  # a byte to another GPU takes about as long as this many from a GPU's own memory
# A process may hold this many times its share of the tables, and this many bytes more.
MOST_MEMORY, SLACK_BYTES = 1.25, 32 << 20


class Sharded(NamedTuple):
    tables: tuple[TablePlan, ...]
    processes: tuple[ProcessPlan, ...]


@dataclass(frozen=True)
class Balancer:
    demand: Demand
    count: int  # of processes
    wire_bytes: int  # of one value
    has_gpu: bool

    def balance(self, chosen: Mapping[int, Sharding], capacity: float) -> Sharded:
        """The quickest of several tries that fits and is even in memory. `chosen` are the config's, by table.

        Splitting evens both memory and lookups out, but every process then sends a vector for every row.
        """
        tables = self.demand.tables
        small = {n: "replicated" for n, table in enumerate(tables) if self._is_small(table)}
        fixed: dict[int, Sharding] = {**small, **chosen}  # type: ignore[dict-item]
        free = sorted(set(range(len(tables))) - set(fixed), key=lambda n: (-self._weight(tables[n]), n))
        sizes = {min(size, len(free)) for size in [*range(16), *(2**n for n in range(4, 15))]}
        tries = [self._place(fixed | dict.fromkeys(free[:size], "split")) for size in sorted(sizes)]
        return min(tries, key=lambda placed: self._rank(placed, capacity))

    @property
    def _rows(self) -> int:
        """Of a batch, for each process."""
        return -(-self.demand.batch_size // self.count)

    def _is_small(self, table: TablePlan) -> bool:
        """Whether summing all its gradients moves fewer bytes than sending its vectors and theirs."""
        return 4 * table.rows <= self.wire_bytes * table.lookups * self._rows

    def _work(self, table: TablePlan) -> float:
        """The bytes that its lookups and their step move for a row of the data."""
        return table.dim * (table.ids_per_row * (4 + self.wire_bytes) + table.lookups * self.wire_bytes)

    def _weight(self, table: TablePlan) -> float:
        """Its share of all memory or of all work, whichever is larger."""
        return max(table.size / self._totals[0], self._work(table) / self._totals[1])

    @cached_property
    def _totals(self) -> tuple[float, float]:
        return sum(table.size for table in self.demand.tables), sum(map(self._work, self.demand.tables))

    def _place(self, places: Mapping[int, Sharding]) -> Sharded:
        """Whole tables go, heaviest first, to the process that is then least loaded. Ties go to the first."""
        tables = [
            t.model_copy(update={"place": places.get(n, "whole")}) for n, t in enumerate(self.demand.tables)
        ]
        loads = np.zeros((self.count, 2))
        for number in sorted(range(len(tables)), key=lambda n: -self._weight(tables[n])):
            if (table := tables[number]).place == "whole":
                load = np.divide([table.size, self._work(table)], self._totals)
                process = int((loads + load).max(axis=1).argmin())
                loads[process] += load
                tables[number] = table.model_copy(update={"process": process})
        return Sharded(tuple(tables), self._count(tables))

    def _count(self, tables: Sequence[TablePlan]) -> tuple[ProcessPlan, ...]:
        count, rows, others = self.count, self._rows, self.count - 1
        # For each process: memory, ids and bags of a row of the data, and the width that it pools.
        memory, ids, bags, width = np.zeros((4, count))
        local_ids, copies = 0.0, [table for table in tables if table.place == "replicated"]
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
        summed = self.demand.dense_weights + sum(t.rows for t in copies) * (
            max((t.dim for t in copies), default=0) + 1
        )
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

    def _rank(self, placed: Sharded, capacity: float) -> tuple[float, bool, float]:
        """Lower is better."""
        processes, memory = placed.processes, [process.table_bytes for process in placed.processes]
        lacking = max(max(process.table_bytes + process.working_bytes for process in processes) - capacity, 0)
        is_uneven = max(memory) > MOST_MEMORY * sum(memory) / self.count + SLACK_BYTES
        id_bytes = self._totals[1] / max(sum(table.ids_per_row for table in placed.tables), 1e-9)
        sent = max(process.sent_ids + process.sent_vectors for process in processes)
        return lacking, is_uneven, id_bytes * max(process.ids for process in processes) + SENT_COST * sent
