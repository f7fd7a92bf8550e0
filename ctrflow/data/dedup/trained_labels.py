"""Learning a trained row again when a label after the main one has changed, such as a late purchase.

`matching` finds the corrections of the main label. As in `late_labels`, a 1 wins over a 0, and either wins
over a null. Only a table's update takes a 1 back.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.data.dedup.matching import RowStatus
from ctrflow.data.incremental.ingest_log import LABELS, OTHER_LABELS, Past
from ctrflow.data.tasks import NO_LABEL, label_matrix, with_labels
from ctrflow.data.values.columns import Column

# In a split's folder: the indices, among its corrected rows, of those whose main label has not changed.
SAME_MAIN_LABEL = "same-main-label.npy"
_UNKNOWN_ROW = -1


class TrainedLabels:
    """The other labels (those after the main one) of trained rows, which a copy of a row may correct.

    Args:
        history: The model's training history.
        keys: The entries of its ingest log whose rows the current files hold.
        labels: All label columns, with the main one first.
        fixed: The names of the labels that no copy overrules.
        is_table: Whether the rows are a table's, so that another label is an update and no stale copy.
    """

    def __init__(
        self,
        history: Past,
        keys: Collection[str],
        labels: Sequence[Column],
        fixed: Collection[str],
        is_table: bool,
    ) -> None:
        self._history, self._entries = history, [history.entries[key] for key in keys]
        self._main, *self._others = labels
        self._is_table = is_table
        self._can_change = np.array([label.name not in fixed for label in self._others])
        self._learnt = np.load(history.folder / OTHER_LABELS)  # [trained rows, other labels]
        self._same_main = [np.zeros(0, bool)]  # whether each corrected row so far has kept its main label

    def correct(self, table: pa.Table, statuses: np.ndarray) -> pa.Table:
        """Gives the status CORRECTION to each trained row of a partition that has a new label.

        Returns the table, in which a corrected row keeps only those of its other labels that are new.
        """
        rows = np.flatnonzero(np.isin(statuses, [RowStatus.TRAINED, RowStatus.CORRECTION]))
        places = self._find(table.take(rows))
        rows, places = rows[places != _UNKNOWN_ROW], places[places != _UNKNOWN_ROW]
        labels, before = label_matrix(table, self._others), self._learnt[places]
        is_taken_back = (labels[rows] == 0) & (before == 1) & self._is_table
        is_new = ((labels[rows] > before) | is_taken_back) & self._can_change
        for label, column in enumerate(is_new.T):  # of two copies of a row, only one brings the label
            new = np.flatnonzero(column)
            new = new[np.argsort(-labels[rows[new], label], kind="stable")]
            column[new] = False
            column[new[np.unique(places[new], return_index=True)[1]]] = True
        labels[rows] = np.where(is_new, labels[rows], NO_LABEL)
        changed, tasks = np.nonzero(is_new)
        self._learnt[places[changed], tasks] = labels[rows[changed], tasks]

        is_late = is_new.any(axis=1) & (statuses[rows] == RowStatus.TRAINED)
        main, has_same_main = label_matrix(table, [self._main]), np.zeros(len(table), bool)
        # The copy may lack a click that the model has learnt.
        main[rows[is_late], 0] = np.load(self._history.folder / LABELS, mmap_mode="r")[places[is_late]]
        statuses[rows[is_late]], has_same_main[rows[is_late]] = RowStatus.CORRECTION, True
        self._same_main.append(has_same_main[statuses == RowStatus.CORRECTION])
        return with_labels(table, [self._main, *self._others], np.hstack([main, labels]))

    def _find(self, rows: pa.Table) -> np.ndarray:
        """Returns each row's index in the ingest log, unless its identity fits no row or several."""
        identity, places = self._history.ingest_log.identity, np.full(len(rows), _UNKNOWN_ROW)
        if not (len(rows) and (identity.is_declared or identity.time)):
            return places
        hashes, matches = identity.of(rows), np.zeros(len(rows), np.int64)
        for entry in self._entries:
            known = self._history.hashes(entry)
            first, end = known.searchsorted(hashes), known.searchsorted(hashes, "right")
            places, matches = np.where(end > first, (entry.start or 0) + first, places), matches + end - first
        return np.where(matches == 1, places, _UNKNOWN_ROW)

    def write(self, split: Path) -> None:
        """Writes the corrected OTHER_LABELS, and SAME_MAIN_LABEL, to a split's folder."""
        np.save(split / OTHER_LABELS, self._learnt)
        np.save(split / SAME_MAIN_LABEL, np.flatnonzero(np.concatenate(self._same_main)))
