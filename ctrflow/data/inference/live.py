"""Choosing the counters and histories of a drafted config, from a sample of a log with times.

Counters are drafted for the columns with many values that recur, and for the user paired with the columns
that say most about a click. A key's windows follow how soon its values come again.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ctrflow.config.live import ALL, LiveConfig
from ctrflow.config.values import Duration
from ctrflow.data.inference.roles import FEW_VALUES, words_of
from ctrflow.data.inference.signal import held_out_rates

MAX_SINGLE_KEYS, MAX_PAIRS = 4, 3
HISTORY_LENGTH = 50
HOUR, DAY = 3600, 86_400
# The windows to choose from, and how many of them a key gets beside `all`. A pair has fewer rows to count.
SINGLE_WINDOWS, MAX_SINGLE_WINDOWS = (600, HOUR, 6 * HOUR, DAY, 7 * DAY, 30 * DAY, 365 * DAY), 4
PAIR_WINDOWS, MAX_PAIR_WINDOWS = (HOUR, DAY, 7 * DAY, 30 * DAY, 365 * DAY), 3
# A pair must recur in this share of the log's rows, and a window must span this share of a key's pauses.
MIN_RECURRING = 0.05
MIN_SPAN_LAGS = 12  # a log that spans fewer lags than this has too little past to count
_USER_WORDS = {
    "user",
    "uid",
    "customer",
    "visitor",
    "member",
    "account",
    "viewer",
    "reader",
    "client",
    "person",
}
_LIKE_USER_WORDS = {"device", "cookie", "ip", "session"}


class DraftedCounter(NamedTuple):
    """One entry of `features.live.counters`."""

    by: tuple[str, ...]
    windows: list[str]


class DraftedLive(NamedTuple):
    """The section `features.live` of a drafted config."""

    counters: list[DraftedCounter]
    history: tuple[str, str] | None  # the column of the values, and that of the key
    expiry: str | None  # None for the default


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A categorical column of the sample, with its rows in order of time."""

    name: str
    groups: np.ndarray  # each row's value, numbered from 0, or -1 for a null
    values: int
    signal: float  # how much of the label's variance the column explains by itself


def draft_live(
    columns: Mapping[str, np.ndarray],
    bags: Collection[str],
    seconds: np.ndarray,
    labels: np.ndarray,
    share: float,
) -> DraftedLive | None:
    """Returns the live features for a log, or None if it is too short or has no column to count by.

    `columns` has the values of each categorical or multi-hot column as numbers from 0, with -1 for a null.
    `bags` names the multi-hot ones, which serve only in pairs. `seconds` are the rows' times, and `share` is
    the part of the log's rows that the sample holds.
    """
    order = np.argsort(seconds)[: np.count_nonzero(~np.isnan(seconds))]
    seconds, labels, defaults = seconds[order], labels[order], LiveConfig.model_fields
    span = seconds[-1] - seconds[0]
    if span < MIN_SPAN_LAGS * defaults["lag"].default.seconds or not columns.keys() - bags:
        return None
    candidates = [_candidate(name, groups[order], labels) for name, groups in columns.items()]
    by_signal = sorted(candidates, key=lambda candidate: -candidate.signal)
    singles = [one for one in by_signal if one.name not in bags]
    many = [one for one in singles if one.values > FEW_VALUES and (one.groups >= 0).mean() > 0.5]
    if not many:
        keys, history = [singles[:1]], None
    else:
        user = _user(many)
        # A column that is fixed for each user, such as the user's country, would only repeat the user's
        # counter.
        varying = [one for one in by_signal if _varies_within(one, user)]
        things = _distinct([one for one in varying if one in many])
        item = max(things[:2], key=lambda one: one.values, default=None)
        kinds = [one for one in varying if one.signal > 0 and one.values < FEW_VALUES**2 and one is not item]
        pairs = [[user, other] for other in (*filter(None, [item]), *kinds)]
        pairs = [pair for pair in pairs if len(_gaps(pair, seconds)) > MIN_RECURRING * share * len(seconds)]
        keys = [*([one] for one in [user, *things][:MAX_SINGLE_KEYS]), *pairs[:MAX_PAIRS]]
        history = (item.name, user.name) if item else None
    counters = [DraftedCounter(tuple(one.name for one in key), _windows(key, seconds, share)) for key in keys]
    # Keys must outlast the pauses that the log shows.
    is_long = span > defaults["expiry"].default.seconds
    return DraftedLive(counters, history, f"{np.ceil(span / (365 * DAY)) * 365:.0f}d" if is_long else None)


def _candidate(name: str, groups: np.ndarray, labels: np.ndarray) -> _Candidate:
    residuals = labels - held_out_rates(groups + 1, labels)
    covariance = np.mean((labels - labels.mean()) * (labels - residuals - labels.mean()))
    return _Candidate(name, groups, len(np.unique(groups[groups >= 0])), float(covariance))


def _user(many: list[_Candidate]) -> _Candidate:
    """Returns the column that identifies a user: one that is named so, and otherwise the one with most
    values.
    """
    return max(
        many,
        key=lambda one: (
            bool(words_of(one.name) & _USER_WORDS),
            bool(words_of(one.name) & _LIKE_USER_WORDS),
            one.values,
        ),
    )


def _combined(key: list[_Candidate]) -> np.ndarray:
    """Returns each row's value of a key, numbered from 0."""
    groups = key[0].groups + 1
    for one in key[1:]:
        groups = np.unique(groups * (one.groups.max() + 2) + one.groups + 1, return_inverse=True)[1]
    return groups


def _varies_within(column: _Candidate, key: _Candidate) -> bool:
    """Returns whether rows with one value of `key` often differ in `column`."""
    values, pairs = (len(np.unique(_combined(some))) for some in ([key], [key, column]))
    return pairs - values > 0.1 * min(values, len(key.groups) - values)


def _distinct(columns: list[_Candidate]) -> list[_Candidate]:
    """Returns the columns without those that nearly repeat another, as an author with one video does."""
    kept: list[_Candidate] = []
    for column in sorted(columns, key=lambda one: -one.values):
        if not any(2 * column.values > other.values and not _varies_within(column, other) for other in kept):
            kept.append(column)
    return [column for column in columns if column in kept]


def _gaps(key: list[_Candidate], seconds: np.ndarray) -> np.ndarray:
    """Returns the seconds since the key's last row, for each sampled row whose key has an earlier one."""
    groups = _combined(key)
    order = np.argsort(groups, kind="stable")
    gaps = np.diff(seconds[order])[np.diff(groups[order]) == 0]
    return np.asarray(gaps[gaps > 0])


def _windows(key: list[_Candidate], seconds: np.ndarray, share: float) -> list[str]:
    """Returns the shortest window in which a key often comes again, the next longer ones, and `all`."""
    gaps, step = _gaps(key, seconds), np.diff(np.unique(seconds)).min()
    # The log's own gaps are shorter than the sample's, by about the share of the rows that were sampled.
    soon = np.quantile(gaps, MIN_RECURRING) * share if len(gaps) else np.inf
    windows, most = (PAIR_WINDOWS, MAX_PAIR_WINDOWS) if key[1:] else (SINGLE_WINDOWS, MAX_SINGLE_WINDOWS)
    fitting = [window for window in windows if max(soon, 2 * step) <= window <= np.ptp(seconds) / 3]
    return [*(str(Duration(seconds=window)) for window in fitting[:most]), ALL]
