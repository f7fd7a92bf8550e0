"""Finding a stretch of the log that is in the data twice, as when exports overlap or a file was copied.

Split in file order, one copy would be trained on and the other tested on, and a model that had only
memorised its rows would pass the gate. Split by time, both copies fall on the same side.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from ctrflow.data.columns import Column
from ctrflow.data.identity import row_hashes

# Single rows repeat in any log. This many rare clicks, again and in the same order, are no chance.
RUN_CLICKS = 20
MAX_COPIES = 5


def find_copy(
    tables: Iterable[pa.Table], columns: Sequence[Column], label: Column, part: np.ndarray
) -> tuple[int, int] | None:
    """The rows at which an original and its copy in a later part begin, if there is such a pair."""
    clicked, click_hashes = [], []
    for table in tables:
        clicked.append(table[label.key].to_numpy() == 1)
        if clicked[-1].any():
            click_hashes.append(row_hashes(table.filter(clicked[-1]), columns))
    rows, hashes = np.flatnonzero(np.concatenate(clicked)), np.concatenate(click_hashes)
    _, kind, copies = np.unique(hashes, return_inverse=True, return_counts=True)
    is_rare = copies[kind] <= MAX_COPIES
    rows, hashes = rows[is_rare], hashes[is_rare]
    if len(rows) <= RUN_CLICKS:
        return None
    runs = np.zeros(len(rows) - RUN_CLICKS + 1, np.uint64)
    for step in range(RUN_CLICKS):
        runs = runs * np.uint64(0x9E3779B97F4A7C15) + hashes[step : step + len(runs)]
    _, first, kind = np.unique(runs, return_index=True, return_inverse=True)
    original, copy = rows[first[kind]], rows[: len(runs)]
    leaks = np.flatnonzero(part[original] < part[copy])
    return (int(original[leaks[0]]), int(copy[leaks[0]])) if len(leaks) else None
