"""Finding the columns that say which rows were shown together, as in a request, and in which order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ctrflow.data.inference.roles import Guess, words_of

MIN_SHARED_ROWS = 20  # the sample needs this many rows whose group has an earlier row
MIN_GROUPS = 20
MIN_DISTINCT_SHARE = 0.99  # of the rows, which must have a position that no other row of their group has
MAX_SECONDS, MIN_BRIEF_SHARE = 60, 0.9  # that share of those rows must be this near their group's first row
_GROUP_WORDS = {"impression", "imp", "request", "req", "query", "qid", "search", "srch", "slate", "session"}
_POSITION_WORDS = {"position", "pos", "rank", "slot"}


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
        # Requests that are numbered in order may have been taken for a dense column, or have been left out.
        is_numbered = is_named and guess.role == "dense" and all(str(value).isdigit() for value in values)
        if not values or guess.dates or not (guess.role in ("categorical", None) or is_numbered):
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


def find_positions(
    columns: Mapping[str, Sequence[Any]], guesses: Mapping[str, Guess], group: str
) -> dict[str, int]:
    """Returns the top value of each feature that gives a row's place within its group.

    Such a feature is named for that, and holds whole numbers from 0 or 1 that do not repeat within a group.
    """
    found = {}
    for name, guess in guesses.items():
        if guess.role in ("categorical", "dense") and not _POSITION_WORDS.isdisjoint(words_of(name)):
            places = list(map(str, columns[name]))
            pairs = set(zip(map(str, columns[group]), places, strict=True))
            if all(map(str.isdecimal, places)) and len(pairs) >= MIN_DISTINCT_SHARE * len(places):
                found[name] = min(map(int, places))
    return {name: top for name, top in found.items() if top <= 1}
