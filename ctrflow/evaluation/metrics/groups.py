"""Metrics within groups of rows: how well each user's or each request's own rows are ordered."""

from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.data.dedup.identity import row_hashes
from ctrflow.data.storage.spill import Spill
from ctrflow.data.values.columns import Column
from ctrflow.evaluation.metrics.resampling import BLOCKS
from ctrflow.evaluation.metrics.scoreboard import Scoreboard
from ctrflow.jit import jit
from ctrflow.records import Record

PIECE_ROWS = 1 << 19  # the most spilled rows that are searched at a time
# A larger group, such as an id that stands for all anonymous users, gets a Scoreboard in place of a sort. It
# counts in the AUC per user, and is left out of the ranking metrics.
MAX_SORTED_ROWS = 1 << 18

# What is summed over the groups. All but the first count only the groups that have both classes. In the
# second line each group counts by its rows' total weight, and in the third by their mean weight.
GROUPS, JUDGED_GROUPS, JUDGED_ROWS = range(3)
TOTAL_WEIGHT, AUC_BY_TOTAL = range(3, 5)
MEAN_WEIGHT, AUC, NDCG, RECIPROCAL_RANK = range(5, 9)
_SUMS = 9


class UserAuc(Record):
    """The mean of the users' own AUCs, also called GAUC, and how many users and rows it covers."""

    column: str  # the column that identifies a user
    auc: float | None  # None if no user has both a click and a non-click
    users: int
    judged_users: int  # the users who have both a click and a non-click
    judged_rows: int  # the rows of the judged users
    rows_without_user: int


class RankingMetrics(Record):
    """Means over the groups that have both a click and a non-click, or None if no group has."""

    column: str  # the column that identifies a group
    auc: float | None
    ndcg: float | None
    mrr: float | None
    groups: int
    judged_groups: int


class GroupBoard:
    """Takes scored rows a batch at a time, and gives their metrics within the groups of a column.

    Rows wait on disk, grouped by a 64-bit hash of their group, so memory does not grow with the groups.
    """

    def __init__(self, column: Column, scratch: Path, rows: int) -> None:
        """`rows` is about how many rows will come. `scratch` is an empty folder, which the caller removes."""
        self._column = column
        self._spill = Spill(scratch, rows)
        self._without_group = 0

    def add(self, table: pa.Table, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> None:
        """Adds a batch of checked rows. The arrays are [rows], and every weight must be above 0."""
        known = table[self._column.key].is_valid().to_numpy()
        self._without_group += int((~known).sum())
        self._spill.add(row_hashes(table, [self._column])[known], _pack(labels, scores, weights)[known])

    @cached_property
    def block_sums(self) -> np.ndarray:
        """[sums, BLOCKS]: the sums from GROUPS on, over each block's groups. Add all rows first."""
        sums = np.zeros((_SUMS, BLOCKS))
        for pairs in self._spill.mapped_buckets():
            _add_bucket(pairs, sums)
        return sums

    def user_auc(self) -> UserAuc:
        """Returns the mean of the groups' AUCs, each weighted by the total weight of that group's rows."""
        sums = self.block_sums.sum(axis=1)
        return UserAuc(
            column=self._column.name,
            auc=sums[AUC_BY_TOTAL] / sums[TOTAL_WEIGHT] if sums[JUDGED_GROUPS] else None,
            users=int(sums[GROUPS]),
            judged_users=int(sums[JUDGED_GROUPS]),
            judged_rows=int(sums[JUDGED_ROWS]),
            rows_without_user=self._without_group,
        )

    def ranking(self) -> RankingMetrics:
        """Returns the groups' mean AUC, NDCG and reciprocal rank. Unweighted groups all count equally."""
        sums = self.block_sums.sum(axis=1)
        weight = sums[MEAN_WEIGHT]
        auc, ndcg, mrr = (
            sums[metric] / weight if weight else None for metric in (AUC, NDCG, RECIPROCAL_RANK)
        )
        groups, judged = int(sums[GROUPS]), int(sums[JUDGED_GROUPS])
        return RankingMetrics(
            column=self._column.name, auc=auc, ndcg=ndcg, mrr=mrr, groups=groups, judged_groups=judged
        )


def _pack(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Packs each row into an int64 that sorts by score. The label replaces the weight's sign bit."""
    score, weight = (np.abs(some, dtype=np.float32).view(np.uint32) for some in (scores, weights))
    return np.asarray(score.astype(np.int64) << 32 | labels.astype(np.int64) << 31 | weight)


def _unpack(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the labels, scores and weights that `_pack` was given."""
    high, low = (packed >> np.uint64(32)).astype(np.uint32), packed.astype(np.uint32)
    return low >> 31, high.view(np.float32), (low & 0x7FFF_FFFF).view(np.float32).astype(np.float64)


def _add_bucket(pairs: np.ndarray, sums: np.ndarray) -> None:
    """Adds one bucket to the `block_sums`. It is [rows, 2] of a group's hash and a packed row."""
    pieces = [pairs[start : start + PIECE_ROWS] for start in range(0, len(pairs), PIECE_ROWS)]
    groups, rows = np.empty(0, np.uint64), np.empty(0, np.int64)
    for piece in pieces:
        groups, places = np.unique(np.concatenate([groups, piece[:, 0]]), return_inverse=True)
        rows = np.bincount(places, np.concatenate([rows, np.ones(len(piece))]))
    sums[GROUPS] += np.bincount((groups % BLOCKS).astype(np.int64), minlength=BLOCKS)
    large = groups[rows > MAX_SORTED_ROWS]
    small = np.concatenate([piece[~np.isin(piece[:, 0], large)] for piece in pieces])
    small = small[np.lexsort((~small[:, 1], small[:, 0]))]
    starts = np.append(np.unique(small[:, 0], return_index=True)[1], len(small))
    _add_groups(starts, (small[starts[:-1], 0] % BLOCKS).astype(np.int64), *_unpack(small[:, 1]), sums)
    for group in large:
        board = Scoreboard()
        for piece in pieces:
            board.add(*_unpack(piece[piece[:, 0] == group, 1]))
        if board.has_both_classes:
            found = [1, board.rows, board.weight, board.weight * board.auc()]
            sums[JUDGED_GROUPS:MEAN_WEIGHT, int(group) % BLOCKS] += found


@jit(nogil=True)
def _add_groups(
    starts: np.ndarray,
    blocks: np.ndarray,
    labels: np.ndarray,
    scores: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Adds each group's metrics to its block of `sums`. A group's rows begin at its start, best score first.

    Where scores tie, every metric is its mean over all orders of the tied rows.
    """
    for group, block in enumerate(blocks):
        first, stop = starts[group], starts[group + 1]
        clicks, click_weight, other_weight, wins, gain, ideal, reciprocal = 0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
        row = first
        while row < stop:
            tie, tied_clicks, tied_click_weight, tied_other_weight, discounts = row, 0, 0.0, 0.0, 0.0
            while row < stop and scores[row] == scores[tie]:
                tied_clicks += int(labels[row] == 1)
                tied_click_weight += weights[row] * (labels[row] == 1)
                tied_other_weight += weights[row] * (labels[row] == 0)
                discounts, row = discounts + 1 / np.log2(2 + row - first), row + 1
            wins += tied_other_weight * (click_weight + tied_click_weight / 2)
            gain += discounts * tied_clicks / (row - tie)
            unfound = 1.0  # the chance that no earlier place of the tie holds a click
            for place in range(tie, row - tied_clicks + 1 if tied_clicks and not clicks else tie):
                chance = unfound * tied_clicks / (row - place)
                reciprocal, unfound = reciprocal + chance / (1 + place - first), unfound - chance
            clicks += tied_clicks
            click_weight, other_weight = click_weight + tied_click_weight, other_weight + tied_other_weight
        if 0 < clicks < stop - first:
            for place in range(clicks):
                ideal += 1 / np.log2(2 + place)
            auc, weight = wins / click_weight / other_weight, click_weight + other_weight
            mean = weight / (stop - first)
            found = (
                1.0,
                float(stop - first),
                weight,
                weight * auc,
                mean,
                mean * auc,
                mean * gain / ideal,
                mean * reciprocal,
            )
            for number, value in enumerate(found):
                sums[JUDGED_GROUPS + number, block] += value
