"""`Model.explain` and `Model.embeddings`."""

from itertools import permutations

import numpy as np
import pytest

import ctrflow
from ctrflow import InputError
from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.scoring import Bundle
from tests.stored.examples import ROWS, STORED

BUNDLES = sorted(path.parent for path in STORED.glob("bundle-*/manifest.json"))


@pytest.mark.parametrize("bundle", BUNDLES, ids=lambda path: path.name)
def test_the_shares_add_up_to_every_output_of_every_kind_of_model(bundle):
    model, rows = ctrflow.load(bundle), [{"title": None} | row for row in ROWS]
    for output, scores in model.predict_all(rows).items():
        np.testing.assert_allclose(model.explain(rows, output=output).sum_horizontal(), scores, atol=1e-5)


def test_the_shares_are_the_shapley_values_that_predict_gives(built):
    model, row = ctrflow.load(built.bundle), {"price": 40.0, "user": 3, "city": "Oslo", "tags": "t1|t5"}
    exact, orders = dict.fromkeys(row, 0.0), list(permutations(row))
    for order in orders:
        scores = model.predict(
            [dict.fromkeys(row) | {name: row[name] for name in order[:n]} for n in range(5)]
        )
        for name, change in zip(order, np.diff(scores), strict=True):
            exact[name] += change / len(orders)
    exact["baseline"] = scores[0]
    assert model.explain([row], permutations=4000).row(0, named=True) == pytest.approx(exact, abs=1e-3)
    assert model.explain([row]).row(0, named=True) == pytest.approx(exact, abs=0.01)
    assert max(abs(exact[name]) for name in row) > 0.1


def test_a_column_that_equals_the_backgrounds_has_no_share(shop):
    rows = shop.frame[:20].with_columns(price=10.0)
    background = shop.frame[100:160].with_columns(price=10.0)
    shares = shop.plain.explain(rows, background=background)
    assert (shares["price"].abs().max() < 1e-6, shares["item"].abs().max() > 0.01) == (True, True)
    np.testing.assert_allclose(shares["baseline"], shop.plain.predict(background).mean(), atol=1e-6)
    np.testing.assert_allclose(shares.sum_horizontal(), shop.plain.predict(rows), atol=1e-6)


def test_a_rows_shares_depend_neither_on_the_other_rows_nor_on_their_form(shop):
    rows = shop.frame[-25:]
    shares = shop.full.explain(rows)
    assert {"past_item", "feed age", "price"} < set(shares.columns) and "position" not in shares.columns
    np.testing.assert_allclose(shares.sum_horizontal(), shop.full.predict(rows), atol=1e-6)
    of_pandas = shop.full.explain(rows.to_pandas()[20:])
    assert list(of_pandas.index) == list(range(20, 25))
    ranking = rows[20:].to_dict(as_series=False) | {name: [rows[name][20]] for name in ("user", "history")}
    for same in (of_pandas, shop.full.explain(ranking), shop.full.explain(rows[20:].to_dicts())):
        np.testing.assert_allclose(same.to_numpy(), shares[20:].to_numpy(), atol=1e-6)
    assert shop.full.explain(rows[:0]).shape == (0, shares.width)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "score_buy"}, 'Did you mean "score_bought"'),
        ({"permutations": 0}, "from 1 to"),
        ({"background": []}, "has 0 rows"),
    ],
)
def test_bad_options_are_refused(shop, options, message):
    with pytest.raises(InputError, match=message):
        shop.plain.explain(shop.frame[:1], **options)


@pytest.mark.parametrize("column", ["item", "history", "Category", "category x position"])
def test_each_ids_embedding_is_the_one_that_scoring_pools(shop, column):
    """The tables are int8, and `history` shares that of `item`."""
    found, bundle = shop.plain.embeddings(column), Bundle(shop.plain.folder, cache="off")
    rows = [shop.frame.row(0, named=True) | ids for ids in found.drop("vector").to_dicts()]
    pooling = bundle.backend.pooling
    pooled = pooling.prepare(RequestBatch.of([bundle.encode_rows(rows)])).fill(
        np.empty((len(rows), pooling.width), np.float32), 0
    )
    place = [bundle.features.sparse[feature].name for feature, _ in bundle.manifest.lookups].index(
        column.lower()
    )
    np.testing.assert_allclose(found["vector"].to_numpy(), pooled[:, 4 * place : 4 * place + 4], atol=1e-6)
    assert found.drop("vector").is_unique().all() and len(found) >= 6


def test_a_sequence_has_embeddings_and_other_features_say_why_they_have_none(shop):
    assert (
        shop.full.embeddings("past_item").rename({"past_item": "item"}).equals(shop.full.embeddings("item"))
    )
    assert set(shop.full.embeddings("category")["category"]) == set(shop.frame["category"])
    for column, message in [
        ("user", "is hashed"),
        ("price", "These have embeddings"),
        ("itme", 'mean "item"'),
    ]:
        with pytest.raises(InputError, match=message):
            shop.plain.embeddings(column)
