"""Finding a stretch of the log that is in the data twice, as when exports overlap or a file was copied.

Split in file order, one copy would be trained on and the other tested on, and a model that had only
memorised its rows would pass the gate. Split by time, both copies fall on the same side.
"""

from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np
import pyarrow as pa

from ctrflow.data.columns import Column
from ctrflow.data.identity import mix, row_hashes
from ctrflow.data.spill import Spill
from ctrflow.threads import in_threads

# Single rows repeat in any log. This many clicks, nearly all different, again and in order, are no chance.
RUN_CLICKS, RUN_DISTINCT = 20, 16
MAX_COPIES = 5  # a run that comes more often is a cycle of the log itself


def find_copy(
    tables: Iterable[pa.Table], columns: Sequence[Column], label: Column, cuts: Sequence[float], spill: Spill
) -> tuple[int, int] | None:
    """The positions at which an original and its copy in a later part begin, if there is such a pair."""
    hashes, rows, start = np.empty(0, np.uint64), np.empty(0, np.int64), 0

    def hash_clicks(table: pa.Table) -> tuple[np.ndarray, np.ndarray, int]:
        clicks = np.flatnonzero(table[label.key].to_numpy())
        return row_hashes(table.take(clicks), columns), clicks, len(table)

    for more, clicks, count in in_threads(hash_clicks, tables):
        hashes = np.concatenate([hashes[1 - RUN_CLICKS :], more])
        rows, start = np.concatenate([rows[1 - RUN_CLICKS :], start + clicks]), start + count
        if (count := len(rows) - RUN_CLICKS + 1) > 0:
            runs = reduce(mix, (hashes[step : step + count] for step in range(RUN_CLICKS)))
            is_varied = _distinct_in_runs(hashes) >= RUN_DISTINCT
            spill.add(runs[is_varied], rows[:count][is_varied])

    pairs = []
    for runs, copies in spill.buckets():
        first, end = np.searchsorted(runs, runs), np.searchsorted(runs, runs, "right")
        part = np.searchsorted(cuts, copies, "right")
        if len(leaks := np.flatnonzero((part[first] < part) & (end - first <= MAX_COPIES))):
            leak = leaks[copies[leaks].argmin()]
            pairs.append((int(copies[first[leak]]), int(copies[leak])))
    return min(pairs, key=lambda pair: pair[1], default=None)


def _distinct_in_runs(hashes: np.ndarray) -> np.ndarray:
    """A run has one distinct value fewer for each click whose last equal is in the run too."""
    since_equal = np.full(len(hashes), RUN_CLICKS, np.int8)
    for gap in range(RUN_CLICKS - 1, 0, -1):
        since_equal[gap:][hashes[gap:] == hashes[:-gap]] = gap
    count = len(hashes) - RUN_CLICKS + 1
    return np.sum([since_equal[step : step + count] > step for step in range(RUN_CLICKS)], axis=0)
