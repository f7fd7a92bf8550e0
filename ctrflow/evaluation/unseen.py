"""Which test rows a model was neither trained nor tuned on."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ctrflow.bundle.manifest import SEEN_ROWS, Manifest
from ctrflow.data.columns import Column
from ctrflow.data.identity import row_hashes
from ctrflow.data.parts import Part, unit_changes
from ctrflow.data.split import SplitSummary, read_column, read_part


def record_seen_rows(split: Path, columns: Sequence[Column], bundle: Path) -> None:
    """With a time column, the manifest's `tuned_until` says it all. Without one, keep a hash of each row."""
    if SplitSummary.read(split).time is None:
        np.save(bundle / SEEN_ROWS, np.sort(_hashes(split, columns, "train", "validation")))


def unseen_rows(bundle: Path, columns: Sequence[Column], split: Path) -> np.ndarray:
    """A mask over the test rows of `split`, which holds the bundle's feature `columns` and its time."""
    data = Manifest.read(bundle).data
    if data.time is not None and data.tuned_until is not None:
        times = read_column(split, "test", data.time)
        return (times > data.tuned_until) & ~unit_changes(data.tuned_until, times)
    # Logs repeat rows, and equal rows cannot be told apart, so they are counted: if the model saw
    # n copies, the first n copies in the data are those, and later ones are new. The label is not
    # hashed, so that which rows remain never depends on their outcome.
    test = _hashes(split, columns, "test")
    order = np.argsort(test, kind="stable")
    earlier_in_test = np.empty(len(test), np.int64)
    earlier_in_test[order] = np.arange(len(test)) - np.searchsorted(test[order], test[order])
    earlier = earlier_in_test + _count(test, np.sort(_hashes(split, columns, "train", "validation")))
    return earlier >= _count(test, np.load(bundle / SEEN_ROWS, mmap_mode="r"))


def _hashes(split: Path, columns: Sequence[Column], *parts: Part) -> np.ndarray:
    return np.concatenate([row_hashes(table, columns) for table in read_part(split, *parts)])


def _count(values: np.ndarray, among_sorted: np.ndarray) -> np.ndarray:
    return np.searchsorted(among_sorted, values, "right") - np.searchsorted(among_sorted, values, "left")
