"""The clicks that have come before their rows."""

import numpy as np

from ctrflow.features.live.state.hash_index import ABSENT, HashIndex, with_room

_SPARE_CLICKS = 1024  # this many may come beyond doubling before those that were taken are deleted


class WaitingClicks:
    """Keeps at least the newest `most` clicks whose rows are still to come.

    A click is an int64 row of a matrix, whose first column is the hash of its `data.id`.
    """

    def __init__(self, clicks: np.ndarray, most: int) -> None:
        self._most = most
        self._hold(clicks)

    def _hold(self, clicks: np.ndarray) -> None:
        self._clicks, self._ids = clicks[-self._most :], HashIndex()
        # The number of each click's id in `_ids`, or ABSENT once the click has been taken.
        self._numbers = self._ids.add(self._clicks[:, 0].view(np.uint64))
        self._size = self._size_when_held = len(self._clicks)

    @property
    def clicks(self) -> np.ndarray:
        """The clicks that wait, in their order of arrival."""
        return np.asarray(self._clicks[: self._size][self._numbers[: self._size] != ABSENT])

    def add(self, clicks: np.ndarray) -> None:
        """Lets these clicks wait too."""
        start, self._size = self._size, self._size + len(clicks)
        self._clicks, self._numbers = (
            with_room(self._clicks, self._size),
            with_room(self._numbers, self._size),
        )
        self._clicks[start : self._size] = clicks
        self._numbers[start : self._size] = self._ids.add(clicks[:, 0].view(np.uint64))
        if self._size > 2 * self._size_when_held + _SPARE_CLICKS:
            self._hold(self.clicks)

    def take(self, ids: np.ndarray) -> np.ndarray:
        """Removes and returns the clicks of the rows with these uint64 ids, in their order of arrival."""
        if not self._size:
            return self._clicks[:0]
        numbers = self._ids.find(ids)
        if not len(numbers := numbers[numbers != ABSENT]):
            return self._clicks[:0]
        taken = np.flatnonzero(np.isin(self._numbers[: self._size], numbers))
        self._numbers[taken] = ABSENT
        return np.asarray(self._clicks[taken])
