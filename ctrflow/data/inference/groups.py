"""Finding the column that identifies the rows which were shown together, such as a request."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ctrflow.data.inference.roles import Guess, words_of

MIN_SHARED_ROWS = 20  # the sample needs this many rows whose group has an earlier row
MIN_GROUPS = 20
MAX_SECONDS, MIN_BRIEF_SHARE = 60, 0.9  # that share of those rows must be this near their group's first row
_GROUP_WORDS = {"impression", "imp", "request", "req", "query", "qid", "search", "srch", "slate", "session"}


def find_group(
    columns: Mapping[str, Sequence[Any]], guesses: Mapping[str, Guess], seconds: np.ndarray | None
) -> str | None:
    """Returns the name of the best of these sampled columns, if any identifies a group.

    A group's rows come at one moment. Without times, or with a name such as `request_id`, it is enough that
    they lie together in the files. Such a name wins over others, and then more values do.
    """
    found = []
    for name, guess in guesses.items():
        values, is_named = columns.get(name, ()), not _GROUP_WORDS.isdisjoint(words_of(name))
        # Requests that are numbered in order look like a dense column, or like one that follows the time.
        is_numbered = (
            is_named and not guess.dates and values and all(str(value).isdigit() for value in values)
        )
        if guess.role != "categorical" and not is_numbered:
            continue
        texts = pa.array([None if value in (None, "") else str(value) for value in values], pa.string())
        known = texts.is_valid().to_numpy(zero_copy_only=False)
        groups = np.asarray(texts.drop_null().dictionary_encode().indices)
        firsts = np.unique(groups, return_index=True)[1]
        later = np.setdiff1d(np.arange(len(groups)), firsts)
        if known.mean() < MIN_BRIEF_SHARE or len(later) < MIN_SHARED_ROWS or len(firsts) < MIN_GROUPS:
            continue
        runs = 1 + np.count_nonzero(np.diff(groups))
        is_group = is_named and len(firsts) >= MIN_BRIEF_SHARE * runs
        if seconds is not None and not is_group:
            times = seconds[known]
            is_brief = (
                np.abs(times[later] - times[firsts[groups[later]]]) <= MAX_SECONDS
            ).mean() >= MIN_BRIEF_SHARE
            # Where times are coarse, a day's campaign would look like one moment.
            is_group = is_brief and (is_named or np.diff(np.unique(times)).min(initial=np.inf) < MAX_SECONDS)
        if is_group:
            found.append((is_named, len(firsts), name))
    return max(found)[2] if found else None
