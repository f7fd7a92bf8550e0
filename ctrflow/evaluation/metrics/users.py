"""AUC per user: how well each user's own rows are ordered, which is what a ranking for that user needs."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.data.dedup.identity import row_hashes
from ctrflow.data.storage.spill import Spill
from ctrflow.data.values.columns import Column
from ctrflow.evaluation.metrics.scoreboard import Scoreboard
from ctrflow.records import Record

PIECE_ROWS = 1 << 19  # the most spilled rows that are searched at a time
# A user with more rows, such as an id that stands for all anonymous users, gets a Scoreboard in place of a
# sort.
MAX_SORTED_ROWS = 1 << 18


class UserAuc(Record):
    """The mean of the users' own AUCs, also called GAUC, and how many users and rows it covers."""

    column: str  # the column that identifies a user
    auc: float | None  # None if no user has both a click and a non-click
    users: int
    judged_users: int  # the users who have both a click and a non-click
    judged_rows: int  # the rows of the judged users
    rows_without_user: int


class UserBoard:
    """Takes scored rows a batch at a time, and gives their AUC per user.

    Rows wait on disk, grouped by a 64-bit hash of their user, so memory does not grow with the users.
    """

    def __init__(self, column: Column, scratch: Path, rows: int) -> None:
        """`rows` is about how many rows will come. `scratch` is an empty folder, which the caller removes."""
        self._column = column
        self._spill = Spill(scratch, rows)
        self._without_user = 0

    def add(self, table: pa.Table, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> None:
        """Adds a batch of checked rows. The arrays are [rows], and every weight must be above 0."""
        known = table[self._column.key].is_valid().to_numpy()
        self._without_user += int((~known).sum())
        self._spill.add(row_hashes(table, [self._column])[known], _pack(labels, scores, weights)[known])

    def result(self) -> UserAuc:
        """Returns the mean of the users' AUCs, each weighted by the total weight of that user's rows."""
        sums = sum(map(_bucket_sums, self._spill.mapped_buckets()), np.zeros(5))
        users, judged_users, judged_rows, weight, weighted_auc = sums
        return UserAuc(
            column=self._column.name,
            auc=weighted_auc / weight if judged_users else None,
            users=int(users),
            judged_users=int(judged_users),
            judged_rows=int(judged_rows),
            rows_without_user=self._without_user,
        )


def _pack(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Packs each row into an int64 that sorts by score. The label replaces the weight's sign bit."""
    score, weight = (np.abs(some, dtype=np.float32).view(np.uint32) for some in (scores, weights))
    return np.asarray(score.astype(np.int64) << 32 | labels.astype(np.int64) << 31 | weight)


def _unpack(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the labels, scores and weights that `_pack` was given."""
    high, low = (packed >> np.uint64(32)).astype(np.uint32), packed.astype(np.uint32)
    return low >> 31, high.view(np.float32), (low & 0x7FFF_FFFF).view(np.float32).astype(np.float64)


def _bucket_sums(pairs: np.ndarray) -> np.ndarray:
    """Sums up one bucket, which is [rows, 2] of a user's hash and a packed row.

    It returns the number of users, followed by the four sums of `_sorted_sums`.
    """
    pieces = [pairs[start : start + PIECE_ROWS] for start in range(0, len(pairs), PIECE_ROWS)]
    users, rows = np.empty(0, np.uint64), np.empty(0, np.int64)
    for piece in pieces:
        users, places = np.unique(np.concatenate([users, piece[:, 0]]), return_inverse=True)
        rows = np.bincount(places, np.concatenate([rows, np.ones(len(piece))]))
    large = users[rows > MAX_SORTED_ROWS]
    small = np.concatenate([piece[~np.isin(piece[:, 0], large)] for piece in pieces])
    sums = _sorted_sums(small) if len(small) else np.zeros(4)
    for user in large:
        board = Scoreboard()
        for piece in pieces:
            board.add(*_unpack(piece[piece[:, 0] == user, 1]))
        if board.has_both_classes:
            sums += [1, board.rows, board.weight, board.weight * board.auc()]
    return np.array([len(users), *sums])


def _sorted_sums(pairs: np.ndarray) -> np.ndarray:
    """Returns four sums over the users with both classes: users, rows, weight, and weight times AUC."""
    pairs = pairs[np.lexsort((pairs[:, 1], pairs[:, 0]))]
    labels, scores, weights = _unpack(pairs[:, 1])
    starts_user = np.append(True, pairs[1:, 0] != pairs[:-1, 0])
    starts_tie = starts_user | np.append(True, scores[1:] != scores[:-1])
    user, tie = starts_user.cumsum() - 1, starts_tie.cumsum() - 1
    totals = np.bincount(2 * user + labels, weights, 2 * user[-1] + 2).reshape(-1, 2)
    # Weights become shares of their user's class, so that the running sum cannot round a light user away.
    shares = weights / totals[user, labels]
    non_clicks, clicks = (np.bincount(tie, shares * (labels == label)) for label in (0, 1))
    before, user_of_tie = non_clicks.cumsum() - non_clicks, user[starts_tie]
    lower = before - before[tie[starts_user]][user_of_tie]
    aucs = np.bincount(user_of_tie, clicks * (lower + non_clicks / 2))
    judged = totals.all(axis=1)
    weight = totals[judged].sum(axis=1)
    return np.array([judged.sum(), judged[user].sum(), weight.sum(), (weight * aucs[judged]).sum()])
