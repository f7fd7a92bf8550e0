"""Counting rows once although some of them cannot be told apart.

A stored row is *unidentified* if it lacks the columns that identify a row today, as when `data.id` was set
after the row was posted. All unidentified rows of one moment share an id. At such a moment, rows cannot be
matched one by one, so as many count as the one channel that brought the most has brought. The same goes for
each label's clicks.
"""

import numpy as np

from ctrflow.features.live.events import NEVER, Events


def most_brought(moments: np.ndarray, times: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns [moments, 1 + labels]: the most rows, and the most clicks, that any one channel has brought.

    `moments` are sorted and distinct. `times` and `counts` are those of all rows in `RecentEvents`.
    """
    rows = np.flatnonzero((times >= moments[0]) & (times <= moments[-1]))
    rows = rows[np.isin(times[rows], moments)]
    sums = np.zeros((len(moments), *counts.shape[1:]), counts.dtype)
    np.add.at(sums, moments.searchsorted(times[rows]), counts[rows])
    return np.asarray(sums.max(axis=2))


def clear_surplus(events: Events, moments: np.ndarray, allowed: np.ndarray) -> None:
    """Clears each moment's rows and clicks but for the last `allowed`, which is [moments, 1 + labels]."""
    backwards = np.flatnonzero(np.isin(events.times, moments))[::-1]
    backwards = backwards[np.argsort(events.times[backwards], kind="stable")]

    def surplus(is_new: np.ndarray, limits: np.ndarray) -> np.ndarray:
        new = backwards[is_new[backwards]]
        places = moments.searchsorted(events.times[new])
        return np.asarray(new[np.arange(len(new)) - places.searchsorted(places) >= limits[places]])

    events.is_row[surplus(events.is_row, allowed[:, 0])] = False
    for clicks, limits in zip(events.clicks, allowed[:, 1:].T, strict=True):
        clicks[surplus(clicks != NEVER, limits)] = NEVER
