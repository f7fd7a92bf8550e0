import shutil

import mlflow
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import ctrflow
from ctrflow.bundle.format.side_tables import with_side_tables
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.schema import PromotionConfig
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import SplitSummary
from ctrflow.evaluation.gate.judge import judge
from ctrflow.registry.pyfunc import save_pyfunc
from tests import processes
from tests.synthetic import NVTABULAR_IF_INSTALLED, build, click_log, prepare

LOG = click_log(2000)
USERS = [
    {"user_id": n, "age": 20 + n, "likes": f"g{n % 3}|g{n % 5}", "region": f"r{n % 4}"} for n in range(38)
]
REGIONS = {f"r{n}": f"z{n % 2}" for n in range(4)}
JOINS = [
    {"path": "users.csv", "key": "user", "table_key": "user_id"},
    {"path": "regions.dat", "key": "region", "columns": ["region", "zone"]},
]
FEATURES = {"dense": ["price", "age"], "categorical": ["city", "zone"], "multi_hot": ["tags", "likes"]}
FEATURES |= NVTABULAR_IF_INSTALLED


def write_tables(folder, users=USERS):
    folder.mkdir(exist_ok=True)
    pyarrow.csv.write_csv(pa.Table.from_pylist(users), folder / "users.csv")
    (folder / "regions.dat").write_text("".join(f"{region}::{zone}\n" for region, zone in REGIONS.items()))
    return folder


def joined(log):
    """Users 38 and 39 are in no table."""
    users = [*USERS, *[dict.fromkeys(USERS[0])] * 2]
    rows = [row | users[row["user"]] for row in log.to_pylist()]
    return [row | {"zone": REGIONS.get(row["region"])} for row in rows]


@pytest.fixture
def with_tables(tmp_path):
    return build(write_tables(tmp_path / "a"), LOG, data={"join": JOINS}, features=FEATURES)


def test_a_request_needs_only_the_key_and_scores_as_if_joined_by_hand(with_tables, tmp_path):
    by_hand = ctrflow.load(build(tmp_path / "b", pa.Table.from_pylist(joined(LOG)), features=FEATURES).bundle)
    bundle = shutil.copytree(with_tables.bundle, tmp_path / "moved")
    pyarrow.csv.write_csv(LOG[:300], tmp_path / "rows.csv")
    shutil.rmtree(tmp_path / "a")
    model, expected = ctrflow.load(bundle), by_hand.predict(joined(LOG[:300]))
    np.testing.assert_array_equal(model.predict(LOG[:300]), expected)
    np.testing.assert_allclose(model.predict(LOG[:100].to_pylist()), expected[:100], atol=1e-6)
    printed = processes.ctrflow("predict", bundle, tmp_path / "rows.csv").stdout.split()[1:]
    np.testing.assert_array_equal(np.array(printed, np.float32), expected)
    saved = save_pyfunc(bundle, tmp_path, "0")
    shutil.copytree(bundle, saved / "data/bundle", dirs_exist_ok=True)  # as registering does
    pyfunc = mlflow.pyfunc.load_model(str(saved))
    np.testing.assert_array_equal(pyfunc.predict(LOG[:300].to_pandas()), expected)

    # A request's own value comes first, as for a user who signed up after the training.
    row = LOG.to_pylist()[0] | {"user": 5}
    own = [row | {"Age": 99, "likes": "g1", "region": "r2"}, row | {"age": None, "likes": []}, row]
    same = [row | {"age": 99, "likes": "g1", "zone": "z0"}, *[row | USERS[5] | {"zone": "z1"}] * 2]
    for times in (1, 100):
        np.testing.assert_allclose(model.predict(own * times), by_hand.predict(same * times), atol=1e-6)


@pytest.mark.slow
def test_the_gate_scores_the_champion_with_the_tables_that_it_serves_with(with_tables, tmp_path):
    older = write_tables(tmp_path / "b", [user | {"age": 100 - user["age"]} for user in USERS])
    challenger = build(older, LOG, data={"join": JOINS}, features=FEATURES)
    alone = judge(with_tables.bundle, None, with_tables.source, with_tables.split, PromotionConfig())
    both = judge(
        challenger.bundle, with_tables.bundle, challenger.source, challenger.split, PromotionConfig()
    )
    assert both.figures["champion_logloss"] == alone.figures["challenger_logloss"]


def test_a_refreshed_table_makes_no_seen_row_new(tmp_path):
    data = {"join": [JOINS[0] | {"bundle": False}, JOINS[1]]}
    champion = build(write_tables(tmp_path / "a"), LOG, data=data, features=FEATURES)
    older = write_tables(tmp_path / "b", [user | {"age": user["age"] + 1} for user in USERS])
    wider = prepare(older, LOG, data=data | {"split": [0.6, 0.1, 0.3]}, features=FEATURES)
    found = judge(champion.bundle, champion.bundle, wider.source, wider.split, PromotionConfig())
    assert found.figures["rows"] == 200


def test_a_table_can_stay_out_of_the_bundle(tmp_path):
    joins = [JOINS[0] | {"bundle": False}, JOINS[1]]
    bundle = build(write_tables(tmp_path), LOG, data={"join": joins}, features=FEATURES).bundle
    assert [path.name for path in sorted(bundle.glob("side-tables/*"))] == ["1.arrow", "1.npy"]
    assert {c.name for c in Bundle(bundle).signature.inputs} == {
        "price",
        "age",
        "city",
        "region",
        "tags",
        "likes",
    }


@pytest.mark.parametrize(
    ("users", "message"),
    [
        (
            [*USERS, USERS[3], USERS[4] | {"age": 1}],
            r'row 40, column user_id: "4" is also the key of .*row 5,',
        ),
        ([*USERS, USERS[4] | {"user_id": None}], "row 39, column user_id: the key is empty"),
        ([user | {"user_id": f"u{user['user_id']}"} for user in USERS], 'No "user" of the logs is a key of'),
        ([user | {"city": "Oslo"} for user in USERS], '"city" is a column of both .* take'),
    ],
)
def test_a_table_that_would_join_wrongly_is_refused(tmp_path, users, message):
    with pytest.raises(ctrflow.InputError, match=message):
        prepare(write_tables(tmp_path, users), LOG, data={"join": JOINS}, features=FEATURES)


def test_take_and_quarantine_settle_those(tmp_path):
    users = [user | {"city": "Oslo"} for user in [*USERS, USERS[4] | {"age": 1}]]
    data = {"join": [JOINS[0] | {"take": ["age", "likes", "region"]}, JOINS[1]], "max_bad_rows": 1}
    summary = SplitSummary.read(
        prepare(write_tables(tmp_path, users), LOG, data=data, features=FEATURES).split
    )
    assert (summary.bad_rows, sum(summary.rows.values())) == (1, 2000)


@pytest.mark.parametrize("time", [None, "since"])
def test_a_table_that_was_only_sorted_is_no_new_table(tmp_path, time):
    users = pa.table({"user": range(40), "since": [-1] * 40, "kinds": [["a", str(n % 3)] for n in range(40)]})
    users = users.append_column("age", pa.array([None, *range(39)]))
    pq.write_table(users, path := tmp_path / "users.parquet")
    data = {"time": "time", "join": [{"path": path.name, "key": "user", "time": time}]}
    features = {"dense": ["age"], "multi_hot": ["kinds"]}
    built = build(tmp_path, click_log(500), data=data, features=features, train={"epochs": 1})
    for rows, is_new in ((users[::-1], False), (users.set_column(3, "age", [range(40)]), True)):
        pq.write_table(rows, path)
        assert bool(with_side_tables(built.bundle, Source.open(built.config.data, tmp_path))) == is_new
