"""Recognising a column that records another reaction to the row, such as a like or the time watched.

Such a column is not known yet when the row is scored, so a model that reads it looks good only offline. The
data alone cannot tell it from a strong feature, so the column's whole name must say what it is.
"""

from collections.abc import Iterable, Set

import numpy as np

from ctrflow.data.auc import auc

MIN_DURATION_AUC = 0.7  # a `play_time` that says less than this about the label may be the video's length
_FLAG_VALUES = {"0", "1", "0.0", "1.0", "false", "true", "no", "yes", "n", "y", "f", "t"}
_REACTIONS = (
    "bookmark bookmarked bought buy cart checkout click clicked comment commented complete completed "
    "conversion convert converted dislike disliked favorite favourite finish finished follow forward hate "
    "install like liked order ordered purchase purchased share shared skip skipped view watched"
)
_AROUND_REACTIONS = "add added did effective flag full is label long to valid was"
_ATTENTION = "dwell listen play read scroll stay view watch"
_AROUND_ATTENTION = "depth duration ms percent percentage ratio s sec seconds time"


def why_it_is_an_outcome(
    name: str, words: Set[str], values: Iterable[str], numbers: np.ndarray | None, labels: np.ndarray
) -> str | None:
    """Returns why the column seems to be known only after its row was shown, or None if it does not.

    `words` are those of its name, and `values` are its distinct values that are not null. `numbers` are its
    rows' values, if it is numeric.
    """
    if any(map(str.isdigit, name)):  # as in clicked_7, which tells of earlier days
        return None
    is_flag = _is_named(words, _REACTIONS, _AROUND_REACTIONS) and set(map(str.lower, values)) <= _FLAG_VALUES
    is_duration = (
        numbers is not None
        and _is_named(words, _ATTENTION, _AROUND_ATTENTION)
        and auc(np.nan_to_num(numbers), labels, 1 - labels) >= MIN_DURATION_AUC
    )
    if is_flag or is_duration:
        return "it seems to be another outcome of the row. Use it only if it is known when a row is scored"
    return None


def _is_named(words: Set[str], needed: str, allowed: str) -> bool:
    """Returns whether a name has one of the `needed` words, and otherwise only `allowed` ones."""
    return bool(words & set(needed.split())) and words <= {*needed.split(), *allowed.split()}
