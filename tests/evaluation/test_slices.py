import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from ctrflow.data.types import TYPES
from ctrflow.data.values.columns import Column
from ctrflow.evaluation.metrics.slices import MAX_VALUES, SliceBoards

RNG = np.random.default_rng(0)
SCORES = RNG.uniform(0.05, 0.95, 900).round(2)
LABELS, WEIGHTS = (RNG.random(900) < SCORES).astype(np.int8), RNG.exponential(size=900)


def sliced(role, values):
    column, batches = Column(name="x", role=role), np.array_split(np.arange(900), 4)
    tables = [pa.table({column.key: TYPES[role].read_many(column, [values[n] for n in b])}) for b in batches]
    boards = SliceBoards(column, tables)
    for table, rows in zip(tables, batches, strict=True):
        boards.add(table, LABELS[rows], SCORES[rows], WEIGHTS[rows])
    return {piece.label: piece for piece in boards.result().slices}


def check(piece, rows):
    labels, scores, weights = LABELS[rows], SCORES[rows], WEIGHTS[rows]
    assert (piece.rows, piece.clicks) == (len(labels), labels.sum())
    assert piece.auc == pytest.approx(roc_auc_score(labels, scores, sample_weight=weights))
    assert piece.logloss == pytest.approx(log_loss(labels, scores, sample_weight=weights))
    assert piece.click_rate == pytest.approx(np.average(labels, weights=weights))
    assert piece.mean_score == pytest.approx(np.average(scores, weights=weights))


def test_the_commonest_ids_are_slices_and_so_are_the_rest_and_nulls():
    rows = np.arange(900)
    values = np.where(rows < 200, rows + 1000, rows % MAX_VALUES).astype(object)  # the rare ones come first
    values[800:], values[700:800] = None, "all others"
    found = sliced("group", values)
    assert next(iter(found)) == '"all others"'
    assert len(found) == MAX_VALUES + 2
    assert sum(piece.rows for piece in found.values()) == 900
    check(found["null"], rows >= 800)
    check(found['"21"'], values == 21)
    named = {piece.value for piece in found.values()}
    check(found["all others"], [value is not None and str(value) not in named for value in values])
    assert max(len(value) for value in named - {None, "all others"}) == 2


def test_a_slice_of_one_class_says_why_it_has_no_auc():
    found = sliced("categorical", LABELS)
    assert [(found[name].auc, found[name].note) for name in ('"0"', '"1"')] == [
        (None, "no AUC: no clicks"),
        (None, "no AUC: only clicks"),
    ]


def test_a_row_counts_once_for_each_different_id_in_its_bag():
    kinds = np.arange(900) % 3
    found = sliced("multi_hot", [["a|b|a", "b", ""][kind] for kind in kinds])
    for name, rows in (('"a"', kinds == 0), ('"b"', kinds < 2), ("null", kinds == 2)):
        check(found.pop(name), rows)
    assert not found


def test_numbers_are_sliced_by_value_or_by_range():
    rows = np.arange(900)
    few = sliced("dense", [[-1.5, 1234567, None][n % 3] for n in rows])
    assert list(few) == ['"-1.5"', '"1234567"', "null"]
    check(few['"1234567"'], rows % 3 == 1)
    many = sliced("dense", rows[::-1] - 90)
    assert [piece.rows for piece in many.values()] == [90] * 10
    check(many['"-90 to under 0"'], rows >= 810)
    check(many['"720 or more"'], rows < 90)
    assert '"2023-11-14 22:26:50 or more"' in sliced("time", 1_700_000_000 + rows)


@pytest.mark.parametrize("role", ["group", "dense", "multi_hot"])
def test_a_column_of_nulls_is_one_slice(role):
    (piece,) = sliced(role, [None] * 900).values()
    assert piece.kind == "null"
    check(piece, slice(None))
