import numpy as np
import pyarrow as pa
import pytest

from ctrflow.data.profiling.stage import Profile, profile_data
from ctrflow.evaluation.gate.schema import find_changes
from tests.synthetic import NVTABULAR_IF_INSTALLED, build, click_log, prepare

LOG = click_log(seed=5)


def changes(champion, folder, log, **settings):
    new = prepare(folder, log, **settings)
    return find_changes(champion.bundle, new.source, new.split, profile_data(new.split))


def with_newest(name, change):
    values = LOG[name].to_pylist()
    return LOG.set_column(
        LOG.column_names.index(name), name, pa.array(values[:3600] + list(map(change, values[3600:])))
    )


def test_the_profile_describes_train_and_test_rows(built):
    profile, log = Profile.read(built.bundle), click_log()
    assert (profile.train.rows, profile.test.click_rate) == (3200, np.mean(log["clicked"][3600:]))
    city, user, price, tags = profile.test.columns
    assert (city.distinct, user.distinct, tags.distinct) == (3, 40, 12)
    assert city.null_share == log["city"][3600:].null_count / 400
    assert price.quantiles[2] == pytest.approx(np.median(log["price"][3600:].drop_null()))


def test_odd_columns_and_text_can_be_plotted(tmp_path):
    name = "$\\nope$ 価格"
    log = click_log(200).append_column(name, [["$a^$"] * 200]).append_column("none", pa.nulls(200))
    log = log.append_column("same", [[1e38] * 200]).append_column("blank", pa.nulls(200))
    split = prepare(
        tmp_path,
        log,
        features={"categorical": [name, "blank"], "dense": ["none", "same"]} | NVTABULAR_IF_INSTALLED,
    ).split
    assert (profile_data(split) / "columns-1.png").read_bytes().startswith(b"\x89PNG")


def test_labels_that_differ_only_far_down_their_lists_are_not_compared(tmp_path):
    events = [f"an event with a long name, number {n}" for n in range(3)]
    champion = build(tmp_path, LOG[:500], data={"positive": [1, *events]})
    (change,) = changes(champion, tmp_path, LOG[:500], data={"positive": [1, *events, "view"]})
    assert "cannot be compared" in change.text


def test_new_rows_of_the_same_kind_raise_nothing(built, tmp_path):
    assert changes(built, tmp_path, LOG) == []
    assert changes(built, tmp_path, LOG, features={"categorical": ["user"], "dense": ["time"]}) == []
    assert changes(built, tmp_path, with_newest("price", lambda price: price and price * 3)) == []


@pytest.mark.parametrize(
    ("log", "settings", "text", "stops"),
    [
        (LOG.drop_columns("city"), {"features": {"categorical": ["user"]}}, 'has no column "city"', True),
        (
            with_newest("price", lambda _: None),
            {},
            'column "price" is empty in 100% of the newest rows',
            True,
        ),
        (with_newest("tags", lambda _: ""), {}, 'column "tags" is empty in 100%', True),
        (with_newest("price", lambda price: price and price * 100), {}, "seems to have another unit", True),
        (LOG, {"data": {"positive": 0}}, 'not "clicked" in "0"', True),
        (
            with_newest("city", lambda city: None if city == "Oslo" or city == "Lima" else city),
            {},
            "is empty",
            False,
        ),
        (
            with_newest("user", lambda user: user + 1000),
            {},
            'not know 100% of the newest ids of "user"',
            False,
        ),
    ],
)
def test_broken_data_stops_a_run_and_drift_only_warns(built, tmp_path, log, settings, text, stops):
    (change,) = changes(built, tmp_path, log, **settings)
    assert text in change.text
    assert change.stops == stops
