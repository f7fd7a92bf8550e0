"""Training rows show the model unknown ids and missing values, in the form in which it is served them."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import ctrflow
from ctrflow.data.readers.frames import read_rows
from ctrflow.data.splitting.stage import read_part
from ctrflow.features.encoder.encoder import Encoder
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.operators.coder import NULL
from ctrflow.features.shards.files import read_shard, shard_paths
from ctrflow.features.state import STATE
from tests.features.fitting import ENGINES
from tests.synthetic import build, continued, hand_over, prepare

UNKNOWN, ROWS = 2, 5000
USER = {"user": {"count": True, "target": True}}


def regulars(seed=0, first_user=0, **columns):
    """Each user has ten neighbouring rows, so no training row is of an unknown user. No cell is null."""
    rng, user = np.random.default_rng(seed), np.arange(ROWS) // 10
    logit = rng.normal(-1.5, 1.5, ROWS // 10)[user]
    return pa.table(
        {
            "user": first_user + user,
            "city": rng.choice(["Oslo", "Lima"], ROWS),
            "price": rng.integers(100, size=ROWS),
            "time": 1_700_000_000 + rng.integers(10**6, size=ROWS),
            "tags": rng.choice(["a|b", "b|c", "c"], ROWS),
            "clicked": (rng.logistic(size=ROWS) < logit).astype(int),
        }
        | columns
    )


def only(**roles):
    return {"dense": [], "categorical": [], "multi_hot": [], "engine": "polars"} | roles


def stored(built, part="train"):
    return Inputs.join([read_shard(path).inputs for path in shard_paths(built.shards, part)])


def served(built, **row):
    encoder = Encoder(built.shards / STATE)
    return encoder.encode(read_rows([row], encoder.features.columns))


def unmasked(built, part="train"):
    return Inputs.join(list(map(Encoder(built.shards / STATE).encode, read_part(built.split, part))))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_masked_row_has_the_inputs_of_a_new_or_missing_user(tmp_path, engine):
    cross = {"columns": ["user", "city"], "count": True}
    built = prepare(
        tmp_path, regulars(), features=only(categorical=USER | {"city": {}}, crosses=[cross], engine=engine)
    )
    inputs = stored(built)
    assert not np.isin(unmasked(built).ids[:, 0], [NULL, UNKNOWN]).any()
    for user, code, share in (("new", UNKNOWN, 0.1), (None, NULL, 0.01)):
        rows, request = inputs.ids[:, 0] == code, served(built, user=user, city="Oslo")
        assert rows.mean() == pytest.approx(share, rel=0.4)
        assert (inputs.ids[rows, 2] == request.ids[0, 2]).all()
        np.testing.assert_allclose(inputs.dense[rows] - request.dense, 0, atol=1e-6)
    for part in ("validation", "test"):
        np.testing.assert_array_equal(stored(built, part).ids, unmasked(built, part).ids)


def test_every_vector_that_stands_for_unknown_or_missing_values_has_training_rows(tmp_path):
    features = only(
        categorical={"user": {"unknown_buckets": 4}, "city": {"hash": 10}},
        dense={"price": {"buckets": [50]}},
        times={"time": {"time_format": "s"}},
        multi_hot=["tags"],
    )
    inputs = stored(built := prepare(tmp_path, regulars(), features=features))
    assert set(range(UNKNOWN, UNKNOWN + 4)) <= set(inputs.ids[:, 0])
    assert ((inputs.ids == NULL).sum(axis=0) > 20).all()
    assert (inputs.bags[0].indices == UNKNOWN).sum() > 20 < (inputs.bags[0].lengths == 0).sum()
    request = served(built, user=1, city="Oslo", price=None, time=None, tags=None)
    assert (inputs.dense[inputs.ids[:, 2] == NULL] == request.dense).all()
    np.testing.assert_array_equal(inputs.ids[:, 3] == NULL, inputs.ids[:, 4] == NULL)  # hour and weekday


def test_a_column_with_real_unknown_and_missing_values_is_left_as_it_is(tmp_path):
    rows = np.arange(ROWS)
    users = pa.array(np.where(rows % 5, rows // 10, ROWS + rows), mask=rows % 100 == 1)
    built = prepare(tmp_path, regulars(user=users), features=only(categorical=USER))
    np.testing.assert_array_equal(stored(built).ids, unmasked(built).ids)


def test_masks_do_not_depend_on_labels(tmp_path):
    first, second = (
        stored(prepare(tmp_path, regulars(seed), features=only(categorical=USER))) for seed in (0, 1)
    )
    np.testing.assert_array_equal(first.ids, second.ids)


@pytest.mark.slow
def test_a_retrain_masks_its_own_rows_but_keeps_what_earlier_nulls_taught(tmp_path):
    changes = {
        "data": {"path": "*.csv"},
        "features": only(categorical=USER | {"city": {}}),
        "train": {"epochs": 1},
    }
    cities = pa.array(np.full(ROWS, "Oslo"), mask=np.arange(ROWS) < 100)
    parent = hand_over(build(tmp_path, regulars(city=cities), **changes))
    pyarrow.csv.write_csv(regulars(1, first_user=ROWS), tmp_path / "later.csv")
    users, cities = stored(built := continued(parent, tmp_path, **changes)).ids.T
    assert (users == UNKNOWN).mean() == pytest.approx(0.1, rel=0.3)
    assert (users == NULL).sum() > 20
    np.testing.assert_array_equal(cities == NULL, unmasked(built).ids[:, 1] == NULL)


def test_new_and_missing_users_get_the_click_rate_of_new_users(tmp_path):
    """Users with few rows click far more than those with many, and new users are like the former."""
    rng = np.random.default_rng(0)
    users = rng.permutation(np.concatenate([np.arange(600).repeat(4), np.arange(600, 612).repeat(300)]))
    clicks = rng.random(len(users)) < np.where(users < 600, 0.8, 0.05)
    log = pa.table({"user": users, "clicked": clicks.astype(int)})
    features = only(categorical={"user": {"min_count": 1}})
    built = build(tmp_path, log, features=features, train={"epochs": 10, "monitor": "logloss"})
    new, missing = ctrflow.load(built.bundle).predict({"user": ["new", None]})
    assert new == pytest.approx(0.8, abs=0.07)
    assert missing == pytest.approx(clicks.mean(), abs=0.1)


def test_ids_that_were_new_at_a_rows_time_are_masked_as_an_older_model_would_lack_them(tmp_path):
    """The held-out rows are a quarter of the training rows, so a gap is up to 1,000 rows."""
    row = np.arange(ROWS)
    log = regulars(time=row, user=np.where(row % 2, 0, 1 + row // 2000))  # user 2 is new at row 2,000
    ids = stored(prepare(tmp_path, log, data={"time": "time"}, features=only(categorical=["user"]))).ids[:, 0]
    is_unknown = ids == UNKNOWN
    assert is_unknown[2000:4000:2].reshape(4, -1).mean(axis=1) == pytest.approx([0.66, 0.22, 0, 0], abs=0.1)
    assert is_unknown[:2000].mean() < 0.03 > is_unknown[1::2].mean()


@pytest.mark.parametrize(("rows_of_a_time", "new_rows", "share"), [(500, 500, 0.34), (1, 40, 0.14)])
def test_an_id_of_the_last_training_rows_is_still_trained(tmp_path, rows_of_a_time, new_rows, share):
    row = np.arange(ROWS)
    log = regulars(time=row // rows_of_a_time, user=(row >= 4000 - new_rows).astype(int))
    ids = stored(prepare(tmp_path, log, data={"time": "time"}, features=only(categorical=["user"]))).ids[:, 0]
    assert (ids[-new_rows:] != UNKNOWN).mean() == pytest.approx(share, abs=0.1)
