import tracemalloc
from itertools import permutations

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import ndcg_score, roc_auc_score

from ctrflow.data.storage import spill
from ctrflow.data.values.columns import Column
from ctrflow.evaluation.metrics import groups as module
from ctrflow.evaluation.metrics.groups import GroupBoard

USER = Column(name="user", role="group")


def measure(folder, users, labels, scores, weights, batches=3):
    """User 0 is a null."""
    board = GroupBoard(USER, folder, len(users))
    for rows in np.array_split(np.arange(len(users)), batches):
        ids = pa.array(users[rows], mask=users[rows] == 0).cast(pa.string()).dictionary_encode()
        board.add(pa.table({USER.key: ids}), labels[rows], scores[rows], weights[rows])
    return board


@pytest.mark.parametrize("spread", [0, 1, 30])
@pytest.mark.parametrize("decimals", [0, 1, 6])
def test_it_is_the_weighted_mean_of_scikit_learns_aucs(tmp_path, monkeypatch, decimals, spread):
    monkeypatch.setattr(spill, "BUCKET_ROWS", 100)
    monkeypatch.setattr(module, "PIECE_ROWS", 37)
    monkeypatch.setattr(module, "MAX_SORTED_ROWS", 50)
    rng = np.random.default_rng(decimals)
    users, scores = rng.zipf(1.5, 600) - 1, rng.random(600).round(decimals).astype(np.float32)
    labels = (rng.random(600) < 0.2 + scores / 2).astype(np.int8)
    weights = np.exp(rng.uniform(-spread, spread, 600)).astype(np.float32)
    found = measure(tmp_path, users, labels, scores, weights).user_auc()

    groups = [users == user for user in set(users) - {0}]
    judged = [rows for rows in groups if len(set(labels[rows])) == 2]
    weights = weights.astype(float)
    aucs = [roc_auc_score(labels[rows], scores[rows], sample_weight=weights[rows]) for rows in judged]
    assert found.auc == pytest.approx(np.average(aucs, weights=[weights[rows].sum() for rows in judged]))
    assert (found.users, found.judged_users) == (len(groups), len(judged))
    assert (found.judged_rows, found.rows_without_user) == (np.sum(judged), (users == 0).sum())
    assert len(judged) < len(groups)
    assert np.sum(judged, axis=1).max() > 50


@pytest.mark.parametrize("users", [np.zeros(6, int), np.arange(1, 7)])
def test_without_a_user_of_both_classes_there_is_none(tmp_path, users):
    found = measure(tmp_path, users, np.arange(6) % 2, np.linspace(0, 1, 6), np.ones(6)).user_auc()
    assert (found.auc, found.judged_users) == (None, 0)


@pytest.mark.parametrize("rows_of_a_user", [4, 400_000])
def test_memory_grows_with_neither_the_users_nor_one_users_rows(tmp_path, monkeypatch, rows_of_a_user):
    for owner, name in ((spill, "BUCKET_ROWS"), (module, "PIECE_ROWS"), (module, "MAX_SORTED_ROWS")):
        monkeypatch.setattr(owner, name, 5000)
    rows = np.arange(400_000)
    board = measure(tmp_path, 1 + rows // rows_of_a_user, rows % 2, rows % 4 / 4, np.ones(len(rows)))
    tracemalloc.start()
    try:
        assert board.user_auc().auc == pytest.approx(0.75)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(rows)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("decimals", [0, 1, 6])
def test_ranking_metrics_are_means_over_the_groups_and_over_the_orders_of_ties(tmp_path, decimals):
    rng = np.random.default_rng(decimals)
    groups = rng.permutation(np.arange(1, 61).repeat(rng.integers(1, 6, 60)))
    labels, scores = (
        rng.integers(2, size=len(groups)),
        rng.random(len(groups)).round(decimals).astype(np.float32),
    )
    found = measure(tmp_path, groups, labels, scores, np.ones(len(groups))).ranking()

    def metrics(labels, scores):
        orders = (sorted(order, key=lambda row: -scores[row]) for order in permutations(range(len(labels))))
        reciprocal = np.mean([1 / (1 + labels[order].argmax()) for order in orders])
        return roc_auc_score(labels, scores), ndcg_score([labels], [scores]), reciprocal

    judged = [rows for group in range(1, 61) if labels[rows := groups == group].std()]
    expected = np.mean([metrics(labels[rows], scores[rows]) for rows in judged], axis=0)
    assert [found.auc, found.ndcg, found.mrr] == pytest.approx(expected)
    assert (found.groups, found.judged_groups) == (60, len(judged))
