"""Keeping the other labels that only a row's copy has, such as a purchase that came after the first export.

`matching` does the same for the main label. A 1 wins over a 0, and either wins over a null.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.data.dedup.identity import Identity
from ctrflow.data.dedup.matching import RowStatus
from ctrflow.data.storage.partitions import read_table
from ctrflow.data.tasks import NO_LABEL, stored_labels
from ctrflow.data.values.columns import Column


class LateLabels:
    """The other labels of the copies among a run's rows. It takes 8 bytes for each copy, and one for each
    label.

    Only a row that is alone with its identity takes a copy's labels, and only if that identity has an id or a
    time in it. Otherwise the copy could be that of another, equal row.
    """

    def __init__(
        self, paths: Sequence[Path], statuses: np.ndarray, identity: Identity, labels: Sequence[Column]
    ) -> None:
        """The partitions in `paths` hold the rows, and `statuses` has a RowStatus for each."""
        self._identity, self._columns = identity, labels
        self._hashes, self._labels = np.empty(0, np.uint64), np.empty((0, len(labels)), np.int8)

        def rows_with(*wanted: RowStatus) -> Iterator[pa.Table]:
            start = 0
            for table in map(read_table, paths):
                if (chosen := np.isin(statuses[start : (start := start + len(table))], wanted)).any():
                    yield table.filter(chosen)

        if not (labels and (identity.is_declared or identity.time)):
            return
        copies = [(identity.of(rows), self._of(rows)) for rows in rows_with(RowStatus.COPY, RowStatus.REPEAT)]
        if not copies:
            return
        hashes, found = map(np.concatenate, zip(*copies, strict=True))
        self._hashes, places = np.unique(hashes, return_inverse=True)
        self._labels = np.full((len(self._hashes), len(labels)), NO_LABEL, np.int8)
        np.maximum.at(self._labels, places, found)
        originals = np.zeros(len(self._hashes), np.int64)
        for rows in rows_with(RowStatus.KEPT, RowStatus.RELABELLED):
            places, has_copy = self._find(rows)
            np.add.at(originals, places[has_copy], 1)
        self._hashes, self._labels = self._hashes[originals == 1], self._labels[originals == 1]

    def apply(self, table: pa.Table) -> pa.Table | None:
        """The rows with the labels of their copies, or None if that changes none."""
        if not len(self._hashes):
            return None
        (places, has_copy), own = self._find(table), self._of(table)
        merged = np.where(has_copy[:, None], np.maximum(own, self._labels[places]), own)
        if np.array_equal(merged, own):
            return None
        for column, labels in zip(self._columns, merged.T, strict=True):
            cells = pa.array(labels, mask=labels == NO_LABEL)
            table = table.set_column(table.column_names.index(column.key), column.key, cells)
        return table

    def _of(self, table: pa.Table) -> np.ndarray:
        return np.column_stack([stored_labels(table, column) for column in self._columns])

    def _find(self, table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """Each row's place among the copies' identities, and whether it is there at all."""
        hashes = self._identity.of(table)
        places = np.minimum(np.searchsorted(self._hashes, hashes), len(self._hashes) - 1)
        return places, self._hashes[places] == hashes
