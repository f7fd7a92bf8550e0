"""Finding a stretch of the log that is in the data twice, as when exports overlap or a file was copied.

Split in file order, one copy would be trained on and the other tested on, and a model that had only
memorised its rows would pass the gate. Split by time, both copies fall on the same side.
"""

from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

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
        if len(rows) >= RUN_CLICKS:
            runs = sliding_window_view(hashes, RUN_CLICKS)
            varied = np.flatnonzero(np.count_nonzero(np.diff(np.sort(runs)), axis=1) + 1 >= RUN_DISTINCT)
            spill.add(reduce(mix, np.ascontiguousarray(runs[varied].T)), rows[varied])

    pairs = []
    for runs, copies in spill.buckets():
        first, end = np.searchsorted(runs, runs), np.searchsorted(runs, runs, "right")
        part = np.searchsorted(cuts, copies, "right")
        if len(leaks := np.flatnonzero((part[first] < part) & (end - first <= MAX_COPIES))):
            leak = leaks[copies[leaks].argmin()]
            pairs.append((int(copies[first[leak]]), int(copies[leak])))
    return min(pairs, key=lambda pair: pair[1], default=None)
