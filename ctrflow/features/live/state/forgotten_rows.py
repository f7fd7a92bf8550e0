"""What is still known of the rows that have left the recent events, so that their copies do not count.

A day's log file may bring rows that were posted many millions of rows ago. Those cannot be recognised one by
one any more, so only counts are kept. If 100 rows of a minute were posted and none came from a file, then the
first 100 rows that files bring for that minute are taken for copies. Clicks are counted in the same way.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from ctrflow.features.live.events import LONG_AGO, Channel
from ctrflow.features.live.state.hash_index import ABSENT

_MINUTE = 60_000


@dataclass
class ForgottenRows:
    """A summary of the forgotten rows.

    Attributes:
        minutes: [minutes] int64, sorted: the minutes since 1970 in which forgotten rows lie.
        missing_copies: [minutes, 1 + labels, channels] int32: the rows and clicks that may yet come again.
        trained_until: The newest time of a row that training has forgotten. The training log is taken to
            hold every row up to this time.
    """

    minutes: np.ndarray
    missing_copies: np.ndarray
    trained_until: int = LONG_AGO

    @classmethod
    def empty(cls, labels: int) -> Self:
        """Returns the summary of no rows."""
        return cls(np.zeros(0, np.int64), np.zeros((0, 1 + labels, len(Channel)), np.int32))

    def add_training_rows(self, times: np.ndarray) -> None:
        """Adds rows that are forgotten during training, when no feed has begun yet."""
        self.trained_until = int(times.max(initial=self.trained_until))

    def add(self, times: np.ndarray, counts: np.ndarray, expired_before: int) -> None:
        """Adds rows that are forgotten while a feed runs, and drops the minutes that have expired.

        `counts` is [rows, 1 + labels, channels]: how often each channel has brought a row and its clicks.
        """
        minutes = np.append(self.minutes, times // _MINUTE)
        order = np.argsort(minutes, kind="stable")
        order = order[minutes[order] >= expired_before // _MINUTE]
        self.minutes, starts = np.unique(minutes[order], return_index=True)
        missing = np.concatenate([self.missing_copies, counts.max(axis=2, keepdims=True) - counts])
        self.missing_copies = np.add.reduceat(missing[order], starts, dtype=np.int32)

    def find(self, times: np.ndarray, horizon: int) -> np.ndarray:
        """Returns each row time's index in `minutes`, or ABSENT if no row of that time is forgotten."""
        found = np.full(len(times), ABSENT)
        if len(self.minutes):
            old = np.flatnonzero(times < horizon)
            minutes = times[old] // _MINUTE
            places = np.minimum(self.minutes.searchsorted(minutes), len(self.minutes) - 1)
            found[old] = np.where(self.minutes[places] == minutes, places, ABSENT)
        return found

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays from which `restored` makes this summary again."""
        return {
            "minutes": self.minutes,
            "missing": self.missing_copies,
            "trained": np.array([self.trained_until]),
        }

    def restored(self, arrays: Mapping[str, np.ndarray]) -> Self:
        """Returns a summary with as many labels as this one, from writable arrays that may be flat."""
        missing = arrays["missing"].reshape(-1, *self.missing_copies.shape[1:])
        return type(self)(arrays["minutes"], missing, int(arrays["trained"][0]))
