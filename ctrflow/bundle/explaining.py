"""Splitting each score into a share for each column, by sampling Shapley values.

Start from a background row, and put in the explained row's values one column at a time. Each step changes the
score, and that change is the column's share in this permutation of the columns. In every permutation, the
changes add up to the row's score minus the background's, and so do their means over random permutations. Each
permutation is also taken backwards, which makes the shares exact where columns interact only in pairs.

The permutations are seeded and are the same for all rows, so a row's shares do not depend on the other rows.
"""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
from ctrflow.data.storage.dictionaries import compact
from ctrflow.data.types import type_of
from ctrflow.errors import InputError, quote, suggest
from ctrflow.wording import unused_name

BASELINE = "baseline"
PERMUTATIONS, MAX_PERMUTATIONS = 32, 10_000
MAX_BACKGROUND = 1000
BATCH_ROWS = 1 << 14  # about how many mixed rows are scored at a time


def explain_rows(bundle: Bundle, rows: Any, output: str, background: Any, permutations: int) -> pa.Table:
    """Returns the table of `Model.explain`, which describes the arguments."""
    if output not in (outputs := bundle.signature.output_names):
        raise InputError(f"The model has no output {quote(output)}. {suggest(str(output), outputs)}")
    if not isinstance(permutations, int | np.integer) or not 1 <= permutations <= MAX_PERMUTATIONS:
        raise InputError(
            f"permutations is a whole number from 1 to {MAX_PERMUTATIONS:,}, not {quote(permutations)}."
        )
    groups = bundle.features.column_groups
    table, rng = _features_of(bundle, rows), np.random.default_rng(0)
    others = _all_missing(bundle) if background is None else _features_of(bundle, background)
    if not 1 <= len(others) <= MAX_BACKGROUND:
        raise InputError(f"The background has {len(others):,} rows. Give from 1 to {MAX_BACKGROUND:,}.")
    # A pair is a permutation and its reverse. Every background row gets the same number of pairs.
    pairs = len(others) * math.ceil(permutations / 2 / len(others))
    forwards = rng.permuted(np.tile(np.arange(len(groups)), (pairs, 1)), axis=1)
    # places[permutation, column] is the step at which the column gets the explained row's value.
    places = np.concatenate([forwards, len(groups) - 1 - forwards])
    others = others.take(np.arange(2 * pairs) % len(others))  # one for each permutation
    is_own = places[:, None, :] < np.arange(len(groups) + 1)[:, None]  # [permutations, steps, columns]

    def scores_along_permutations(some: pa.Table) -> np.ndarray:
        """Returns [rows, permutations, steps] float64: the score before any step, and after each."""
        both = compact(pa.concat_tables([some, others.cast(some.schema)]))
        mixed: dict[str, pa.ChunkedArray] = {}
        own_row, other_row = np.arange(len(some))[:, None, None], len(some) + np.arange(len(others))[:, None]
        for number, group in enumerate(groups.values()):
            sources = np.where(is_own[:, :, number], own_row, other_row).ravel()
            mixed |= {column.key: both[column.key].take(sources) for column in group}
        scores = bundle.score(bundle.encoder.encode(bundle.features.as_served(pa.table(mixed))))
        return bundle.signature.by_name(scores)[output].astype(np.float64).reshape(-1, *is_own.shape[:2])

    shares, step = np.zeros((len(table), len(groups) + 1)), max(BATCH_ROWS // is_own[..., 0].size, 1)
    for start in range(0, len(table), step):
        scores = scores_along_permutations(table[start : start + step])
        changes = np.take_along_axis(np.diff(scores), places[None], axis=2)
        shares[start : start + step] = np.concatenate([scores[..., :1], changes], axis=2).mean(axis=1)
    return pa.table(list(shares.T), [unused_name(BASELINE, groups), *groups])


def _features_of(bundle: Bundle, rows: Any) -> pa.Table:
    """Returns the checked columns that the model reads, with those of side tables and the live features."""
    table = bundle.completed(bundle.check_rows(rows))
    return table.select([column.key for column in bundle.features.variable_columns])


def _all_missing(bundle: Bundle) -> pa.Table:
    """Returns one checked row without any value. Training masks a few cells, so the model has met nulls."""
    columns = bundle.features.variable_columns
    return pa.table({column.key: type_of(column).read_many(column, [None]) for column in columns})
