"""The roles that `ctrflow init` guesses for columns in unusual forms."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

from ctrflow import InputError
from tests.cli.test_init import draft

ROWS = 600
CLICKED = np.random.default_rng(1).random(ROWS) < 0.3
_rng = np.random.default_rng(0)
BAGS = [_rng.choice(np.arange(200, 240), _rng.integers(1, 7), replace=False).tolist() for _ in range(ROWS)]


@pytest.fixture
def draft_of(tmp_path, caplog):
    """Returns the config and its text for a log with these columns. The config must be able to run."""

    def drafted(suffix="csv", clicked=CLICKED, **columns):
        table = pa.table({"clicked": clicked, "slot": np.arange(len(clicked)) % 3} | columns)
        write = pyarrow.csv.write_csv if suffix == "csv" else pyarrow.parquet.write_table
        write(table, path := tmp_path / f"log.{suffix}")
        result = draft(path)
        assert "will not run" not in caplog.text
        return result

    return drafted


def joined(bags, separator, form="{}"):
    return [form.format(separator.join(map(str, bag))) for bag in bags]


@pytest.mark.parametrize("longest", [1, 6])
def test_the_lists_that_numpy_2_prints_are_bags_or_vectors(draft_of, longest):
    numbers = np.random.default_rng(0).normal(size=(ROWS, 3)).round(3)
    config, text = draft_of(
        seen=joined([[f"np.int64({n})" for n in bag[:longest]] for bag in BAGS], ", ", "[{}]"),
        tags=joined([[f"np.str_('t{n}')" for n in bag[:longest]] for bag in BAGS], ", ", "[{}]"),
        image=joined([[f"np.float32({n})" for n in row] for row in numbers], ", ", "[{}]"),
    )
    assert text.count(f"bags of up to {longest} of 40 ids") == 2
    assert config.features.vectors["image"].length == 3


def test_lists_that_cannot_be_read_are_left_out_and_names_in_brackets_are_not(draft_of):
    mostly_single = [bag if row % 50 == 0 else bag[:1] for row, bag in enumerate(BAGS)]
    config, text = draft_of(
        "parquet",
        postgres=joined(mostly_single, ",", "{{{}}}"),
        spaced=joined([[f"a{n}" for n in bag] for bag in mostly_single], " ", "[{}]"),
        sessions=[[bag, bag] for bag in BAGS],
        source=np.resize(["[not set]", "[direct]"], ROWS),
    )
    assert config.features.names == ["slot", "source"]
    assert text.count("one of its values is a printed list") == 2
    assert '"sessions": one of its values is nested, but a bag cannot hold lists' in text


@pytest.mark.parametrize("padding", [0, -1])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_bag_is_drafted_without_its_padding(draft_of, padding, side):
    fills = [[padding] * (6 - len(bag)) for bag in BAGS]
    bags = [fill + bag if side == "left" else bag + fill for bag, fill in zip(BAGS, fills, strict=True)]
    forms = {"commas": joined(bags, ","), "spaces": joined(bags, " "), "bars": joined(bags, "|")}
    forms |= {"lists": bags, "json": list(map(str, bags)), "floats": joined(np.array(bags, float), ";")}
    config, text = draft_of("parquet", **forms)
    assert {name: bag.padding for name, bag in config.features.multi_hot.items()} == dict.fromkeys(
        forms, padding
    )
    assert text.count("bags of up to 6 of 40 ids") == len(forms)


def test_a_real_id_0_is_no_padding(draft_of):
    from_zero = [[n - 200 for n in bag] for bag in BAGS]
    config, _ = draft_of(
        "parquet",
        in_order=list(map(sorted, from_zero)),
        repeated=[[n % 5 for n in bag] for bag in from_zero],
        flags=[[1] * len(bag) + [0] * (6 - len(bag)) for bag in BAGS],
    )
    assert [bag.padding for bag in config.features.multi_hot.values()] == [None] * 3


@pytest.mark.parametrize("separator", "|, ;")
def test_the_draft_says_that_weights_are_not_read(draft_of, separator):
    rng = np.random.default_rng(0)
    config, text = draft_of(
        weights=joined([[f"{n}:{rng.random():.3f}" for n in bag] for bag in BAGS], separator),
        counts=joined([[f"t{n}:{rng.integers(1, 9)}" for n in bag] for bag in BAGS], separator),
        fields=joined([[f"{'ab'[n % 2]}:{n}" for n in bag] for bag in BAGS], separator),
    )
    assert list(config.features.multi_hot) == ["fields"]
    assert text.count("its ids have weights") == 2
    assert 'weights are not read, so all of "a:200" is one id' in text


def test_ids_and_versions_that_look_like_fractions_are_categorical(draft_of):
    rng = np.random.default_rng(0)
    some = rng.integers(50, size=ROWS).tolist()
    ids = {
        "visitor_id": [f"{n}.{7 * n + 1}" for n in some],
        "cid": [f"{48151623 + 977 * n}.{1690000001 + n}" for n in some],
        "osVersion": [f"{n // 12}.{n % 12}" for n in some],
        "app.version": [f"{n // 12}.{n % 12}" + ".1" * (n % 7 == 0) for n in some],
        "sdk_version": np.square(some),
    }
    amounts = {name: rng.random(ROWS) for name in ("bid", "ctr_by_item_id", "item_id_share", "conversion")}
    features = draft_of(**ids, **amounts)[0].features
    assert (list(features.categorical), list(features.dense)) == (["slot", *ids], list(amounts))


def test_a_rare_flag_that_only_clicks_have_is_a_leak_and_chance_makes_none(draft_of):
    rng = np.random.default_rng(0)
    clicked = rng.random(12_000) < 0.05
    rare = np.isin(np.arange(len(clicked)), rng.choice(np.flatnonzero(clicked), 6, replace=False))
    innocent = {f"f{n}": rng.permutation(len(clicked)) <= n % 10 for n in range(30)}
    innocent["lucky"] = rare & (rare.cumsum() <= 3)
    config, text = draft_of(clicked=clicked, g=rare.astype(int), **innocent)
    assert '"g": it gives the label away: all 6 rows' in text
    assert config.features.names == ["slot", *innocent]


@pytest.mark.parametrize("form", ["{:%d/%b/%Y:%H:%M:%S} +0200", "[{:%d/%b/%Y:%H:%M:%S} -0500]"])
def test_the_time_of_a_web_server_log_is_the_time_column(draft_of, form):
    times = [form.format(dt.datetime(2024, 5, 30) + dt.timedelta(seconds=777 * n)) for n in range(ROWS)]
    data = draft_of(received=times)[0].data
    assert (data.time, data.time_format) == ("received", None)


@pytest.mark.parametrize("dash", ["\u2014", "\u2013", "\u2212", "\u2014\u2014", "---"])
def test_a_dash_among_numbers_is_a_null(draft_of, dash):
    config, _ = draft_of(cost=[dash if n % 8 == 0 else f"{n % 97 / 8}" for n in range(ROWS)])
    assert (list(config.features.dense), config.data.nulls[-1]) == (["cost"], dash)


def test_a_column_with_a_time_past_the_year_9999_is_left_out(draft_of):
    def far(largest, kind):
        return pa.array([largest, *range(1, ROWS)], pa.int32() if kind == pa.date32() else pa.int64()).cast(
            kind
        )

    columns = {unit: far(2**63 - 1, pa.timestamp(unit)) for unit in ("ms", "us")}
    columns |= {"past": far(-(2**62), pa.timestamp("us", "UTC")), "day": far(2**31 - 1, pa.date32())}
    nested = {
        "list": pa.ListArray.from_arrays(np.arange(ROWS + 1), columns["us"]),
        "offer": pa.StructArray.from_arrays([columns["us"]], ["ends"]),
    }
    config, text = draft_of("parquet", **columns, **nested)
    assert config.features.names == ["slot"]
    for name in (*columns, "list", "offer.ends"):
        assert f'"{name}": one of its times lies outside the years 1 to 9999' in text
    with pytest.raises(InputError, match="column clicked: one of its times"):
        draft_of("parquet", clicked=columns["us"])
