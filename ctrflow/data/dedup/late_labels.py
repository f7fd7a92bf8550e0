"""Keeping a label that only a row's copy has, such as a purchase that came after the first export.

This module handles the labels after the main one, and `matching` handles the main label. A 1 wins over a 0,
and either wins over a null.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.data.dedup.identity import Identity
from ctrflow.data.dedup.matching import RowStatus
from ctrflow.data.storage.partitions import read_partition
from ctrflow.data.tasks import NO_LABEL, label_matrix, with_labels
from ctrflow.data.values.columns import Column


class LateLabels:
    """The labels of the copies that deduplication drops, ready to be merged into the rows that it keeps.

    A row takes a copy's labels only if no other kept row has the same identity, and only if that identity
    includes `data.id` or the time. Otherwise the copy could belong to another, equal row. The memory needed
    is 8 bytes for each copy, and one more for each of its labels.
    """

    def __init__(
        self, paths: Sequence[Path], statuses: np.ndarray, identity: Identity, labels: Sequence[Column]
    ) -> None:
        """`paths` are the partitions of all rows, and `statuses` has a RowStatus for each of those rows.

        `labels` are the label columns after the main one.
        """
        self._identity, self._columns = identity, labels
        self._hashes = np.empty(0, np.uint64)  # the sorted identities that have a copy
        self._labels = np.empty((0, len(labels)), np.int8)  # [identities, labels]: the highest of the copies

        def rows_with(*wanted: RowStatus) -> Iterator[pa.Table]:
            start = 0
            for table in map(read_partition, paths):
                chosen = np.isin(statuses[start : start + len(table)], wanted)
                start += len(table)
                if chosen.any():
                    yield table.filter(chosen)

        if not (labels and (identity.is_declared or identity.time)):
            return
        copies = [
            (identity.of(rows), label_matrix(rows, labels))
            for rows in rows_with(RowStatus.COPY, RowStatus.REPEAT)
        ]
        if not copies:
            return
        hashes, found = map(np.concatenate, zip(*copies, strict=True))
        self._hashes, indices = np.unique(hashes, return_inverse=True)
        self._labels = np.full((len(self._hashes), len(labels)), NO_LABEL, np.int8)
        np.maximum.at(self._labels, indices, found)
        originals = np.zeros(len(self._hashes), np.int64)
        for rows in rows_with(RowStatus.KEPT, RowStatus.RELABELLED):
            indices, has_copy = self._find(rows)
            np.add.at(originals, indices[has_copy], 1)
        self._hashes, self._labels = self._hashes[originals == 1], self._labels[originals == 1]

    @property
    def has_copies(self) -> bool:
        """Whether `apply` may change any label."""
        return bool(len(self._hashes))

    def apply(self, table: pa.Table) -> pa.Table | None:
        """Returns the rows with their copies' labels merged in, or None if no label changes."""
        if not self.has_copies:
            return None
        indices, has_copy = self._find(table)
        own = label_matrix(table, self._columns)
        merged = np.where(has_copy[:, None], np.maximum(own, self._labels[indices]), own)
        return None if np.array_equal(merged, own) else with_labels(table, self._columns, merged)

    def _find(self, table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's index in `_hashes`, and whether the row's identity is really at that index."""
        hashes = self._identity.of(table)
        indices = np.minimum(np.searchsorted(self._hashes, hashes), len(self._hashes) - 1)
        return indices, self._hashes[indices] == hashes
