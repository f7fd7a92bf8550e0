"""Choosing which tables go to host memory, and how many cache slots the GPU keeps for their rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctrflow.errors import InputError
from ctrflow.kernels.embedding.layout import MAX_ROWS
from ctrflow.training.planner.demand import Demand
from ctrflow.training.planner.plan import Pool, TablePlan
from ctrflow.training.tables.host_rows import padded

# A pool has slots for the ids of this many batches: one that trains, two ahead, and room for longer bags.
BATCHES = 3.4
ROW_BYTES, SLOT_BYTES = 4, 12  # what the cache's directory takes on the GPU, for each row and for each slot


class Cached(NamedTuple):
    """The place of each table, the pools of cache slots, and the memory that the tables then take."""

    tables: tuple[TablePlan, ...]
    pools: tuple[Pool, ...]
    gpu_bytes: int
    host_bytes: int


def cache_tables(demand: Demand, percent: float | None, room: float) -> Cached:
    """Move the large tables to host memory, and size a pool of GPU slots for those of each dim and pooling.

    The GPU holds `percent` of the rows, or if that is None, as many as fit in `room` bytes. A pool never has
    fewer slots than BATCHES batches need.
    """
    tables = demand.tables
    groups: dict[tuple[int, str], list[int]] = {}
    for number, table in enumerate(tables):
        # A table of dim 1 stays on the GPU, since its directory would be as large as its weights.
        if table.dim > 1 and table.rows > _least_slots(demand, [table]):
            groups.setdefault((table.dim, table.pooling), []).append(number)
    on_host = {number for group in groups.values() for number in group}
    members = [[tables[number] for number in group] for group in groups.values()]
    rows = np.array([sum(table.rows for table in group) for group in members])
    if (rows > MAX_ROWS).any():
        raise InputError(f"Tables of one dim in host memory can have {MAX_ROWS:,} rows, not {rows.max():,}.")
    values = np.array([demand.matrices * dim + demand.scalars for dim, _ in groups])
    resident = [table for number, table in enumerate(tables) if number not in on_host]
    fixed = sum(table.size for table in resident) + ROW_BYTES * rows.sum()
    slot_bytes = 4 * values + SLOT_BYTES
    # Each pool gets its least number of slots, and then slots for the same share of its other rows.
    least = np.array([_least_slots(demand, group) for group in members])
    if percent is None:
        share = (room - fixed - least @ slot_bytes) / max((rows - least) @ slot_bytes, 1)
    else:
        wanted = percent / 100 * sum(table.rows for table in tables if table.dim > 1)
        held = least.sum() + sum(table.rows for table in resident if table.dim > 1)
        share = (wanted - held) / max((rows - least).sum(), 1)
    slots = least + (rows - least) * np.clip(share, 0, 1) // 1
    host_values = [
        padded(demand.matrices * dim) + demand.scalars + demand.is_averaged * dim for dim, _ in groups
    ]
    return Cached(
        tuple(t.model_copy(update={"place": "host"}) if n in on_host else t for n, t in enumerate(tables)),
        tuple(
            Pool(tables=group, slots=int(n))
            for group, n in zip(map(tuple, groups.values()), slots, strict=True)
        ),
        int(fixed + slots @ slot_bytes),
        int(4 * rows @ host_values),
    )


def _least_slots(demand: Demand, tables: Sequence[TablePlan]) -> int:
    """The fewest slots that these tables need. Each counts for an id a row, even if the sample had fewer."""
    return sum(int(BATCHES * demand.batch_size * max(table.ids_per_row, 1)) for table in tables)
