"""How many rows to hold out when the config has no `data.split`.

A model does not learn from its held-out rows, which are the newest. So they are no more than early stopping
and the gate need.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.config.data import HeldOut
from ctrflow.data.values.columns import Column

# With these, the gate's default margin nearly always passes a challenger that is as good as the champion.
TEST_ROWS, TEST_CLASS_ROWS = 10_000, 2_000
VALIDATION_PER_TEST_ROW = 0.5  # stopping compares weights that differ little, so it needs fewer rows
# A smaller share of a large log would be a few minutes of traffic, which do not stand for the rest.
MIN_SHARE, MAX_SHARE = 0.01, 0.1


def default_sizes(tables: Iterable[pa.Table], labels: Sequence[Column]) -> HeldOut:
    """Returns the shares that give the test part enough rows, and enough of each class of every label."""
    total, classes = 0, np.zeros((len(labels), 2), np.int64)
    for table in tables:
        total += len(table)
        for counts, label in zip(classes, labels, strict=True):
            clicks = pc.sum(table[label.key], min_count=0).as_py()
            counts += pc.count(table[label.key]).as_py() - clicks, clicks
    needed = max(TEST_ROWS / max(total, 1), TEST_CLASS_ROWS / max(classes.min(), 1))
    validation, test = np.clip([needed * VALIDATION_PER_TEST_ROW, needed], MIN_SHARE, MAX_SHARE).tolist()
    return HeldOut(validation=validation, test=test)
