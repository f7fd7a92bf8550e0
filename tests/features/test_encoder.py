"""The encoder against a real NVTabular workflow, and both against known answers."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctrflow.config.schema import FeaturesConfig
from ctrflow.data.columns import feature_columns
from ctrflow.data.frames import read_rows
from ctrflow.features.encoder import Encoder
from ctrflow.features.nvtabular_engine import NVTabularEngine
from ctrflow.features.shards import read_shard, shard_paths
from ctrflow.features.stage import unfitted
from ctrflow.features.state import NULL, STATE, UNKNOWN, FittedFeatures, vocabulary_path
from tests.synthetic import click_log, prepare


def fit_and_encode(roles, partitions, rows):
    """Fit with NVTabular, check that the encoder agrees with it on `rows`, and return the inputs."""
    config = FeaturesConfig.model_validate(roles)
    columns = feature_columns(config)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        paths = [folder / f"{number}.parquet" for number in range(len(partitions))]
        for path, partition in zip(paths, partitions, strict=True):
            pq.write_table(read_rows(partition, columns), path)
        engine = NVTabularEngine(unfitted(config), folder)
        engine.fit(paths, folder)
        table = read_rows(rows, columns)
        theirs, ours = engine.transform(table), Encoder(folder).encode(table)
    assert np.isfinite(ours.dense).all()
    np.testing.assert_allclose(ours.dense, theirs.dense, rtol=0, atol=1e-6)
    np.testing.assert_array_equal(ours.ids, theirs.ids)
    for our_bags, their_bags in zip(ours.bags, theirs.bags, strict=True):
        np.testing.assert_array_equal(our_bags.indices, their_bags.indices)
        np.testing.assert_array_equal(our_bags.offsets, their_bags.offsets)
    return ours


ids = st.none() | st.integers(0, 5) | st.sampled_from(["a", "007", "é", "nan", "None", 2**53, 2**53 + 1, 3.0])
numbers = st.none() | st.sampled_from([-2, -1, 0, 0.1, 1.6e6]) | st.floats(-1e30, 1e30)
# NVTabular reserves "labels" and "order", and would put a slash into a path.
row = st.fixed_dictionaries(
    {"x": numbers, "y": numbers, "labels": ids, "a/b": ids, "order": st.none() | st.lists(ids, max_size=4)}
)
rows = st.lists(row, min_size=1, max_size=12)
dense = st.fixed_dictionaries({"log": st.booleans(), "fill": st.sampled_from([None, 0, -3.5])})
sparse = st.fixed_dictionaries({"min_count": st.integers(1, 3), "max_size": st.sampled_from([1, 3, 100])})


@settings(max_examples=80)
@given(st.lists(rows, min_size=1, max_size=3), rows, dense, dense, sparse, sparse)
def test_the_encoder_reproduces_nvtabular(partitions, new_rows, x, y, one_hot, bag):
    roles = {
        "dense": {"x": x, "y": y},
        "categorical": {"labels": one_hot, "a/b": {}},
        "multi_hot": {"order": bag},
        "crosses": [["labels", "a/b"]],
    }
    fit_and_encode(roles, partitions, new_rows + partitions[0])


def encode_ids(train, new, **options):
    return fit_and_encode({"categorical": {"c": options}}, [{"c": train}], {"c": new}).ids[:, 0].tolist()


def test_an_unseen_id_is_unknown_not_a_neighbour():
    assert encode_ids([10, 30, 30], [30, 10, 20, None, 30.0, "30"], min_count=1) == [
        3,
        4,
        UNKNOWN,
        NULL,
        3,
        3,
    ]


def test_threshold_and_cap_work_together_and_ties_go_by_text():
    train = list("zzzzz" + "dcba" * 2 + "q")
    assert encode_ids(train, list("zabcdq"), min_count=2) == [3, 4, 5, 6, 7, UNKNOWN]
    assert encode_ids(train, list("zabcdq"), min_count=2, max_size=3) == [3, 4, 5, UNKNOWN, UNKNOWN, UNKNOWN]


def test_columns_with_no_value_or_no_known_value():
    assert encode_ids([None, None], ["a", None]) == [UNKNOWN, NULL]
    assert encode_ids(["once", "only"], ["once", None]) == [UNKNOWN, NULL]
    assert encode_ids(["a", "a"], [None]) == [NULL]
    empty = fit_and_encode({"multi_hot": ["b"]}, [{"b": [[], None]}], {"b": [["a"], None]})
    assert [array.tolist() for array in empty.bags[0]] == [[UNKNOWN], [0, 1, 1]]


def test_a_cross_with_a_null_has_its_own_id():
    rows = {"a": ["a"] * 4, "b": ["x", "x", None, None]}
    assert fit_and_encode({"categorical": ["a", "b"], "crosses": [["a", "b"]]}, [rows], rows).ids[
        :, 2
    ].tolist() == [4, 4, 3, 3]


def test_dense_values_are_logged_standardised_and_filled():
    rows = {"x": [-2, -1, 5, None], "filled": [1, 2, 3, None], "constant": [0.1] * 4, "null": [None] * 4}
    roles = {"dense": {"x": {}, "filled": {"log": False, "fill": 6}, "constant": {}, "null": {}}}
    x, filled, constant, null = fit_and_encode(roles, [rows], rows).dense.T
    logs = np.array([-np.log(3), -np.log(2), np.log(6)])
    np.testing.assert_allclose(x, [*(logs - logs.mean()) / logs.std(ddof=1), 0], atol=1e-6)
    np.testing.assert_allclose(filled, np.array([-2, -1, 0, 3]) / np.std([1, 2, 3, 6], ddof=1), atol=1e-6)
    np.testing.assert_allclose([constant, null], 0, atol=1e-6)


@pytest.mark.parametrize("constant", [0.1, 0.7, 1995.3])
def test_a_constant_column_does_not_magnify_later_values(constant):
    inputs = fit_and_encode(
        {"dense": {"x": {"log": False}}}, [{"x": [constant] * 7}], {"x": [constant + 1, 1e38]}
    )
    np.testing.assert_allclose(inputs.dense[:, 0], [1, 10], atol=1e-6)


def test_a_narrow_column_keeps_its_spread():
    seconds = 1.7e9 + np.arange(3600.0)
    inputs = fit_and_encode(
        {"dense": ["x"]}, [{"x": seconds[:99]}, {"x": [None]}, {"x": seconds[99:]}], {"x": seconds}
    )
    assert inputs.dense.std() == pytest.approx(1, abs=1e-3)


def test_bags_under_the_wrong_separator_get_a_warning(tmp_path, caplog):
    prepare(tmp_path, click_log(200), features={"multi_hot": {"tags": {"separator": ","}}})
    assert "no bag of tags holds two ids" in caplog.text


def test_nulls_keep_their_place_in_a_frame_with_another_index(tmp_path):
    from ctrflow.features.nvtabular_cures import Categorify, nvt

    frame = pa.table({"c": ["a", None, "a"]}).to_pandas()
    workflow = nvt.Workflow(["c"] >> Categorify({"c": 1}, {"c": 9}, tmp_path)).fit(
        nvt.Dataset(frame, cpu=True)
    )
    assert workflow.transform(frame.set_axis([2, 0, 1]))["c"].tolist() == [3, NULL, 3]


def test_nothing_is_fitted_on_held_out_rows(tmp_path):
    log = click_log(1000).to_pylist()
    changed = log[:800] + [row | {"price": 1e6, "city": "Held-out", "tags": "new"} for row in log[800:]]
    first, second = (prepare(tmp_path, pa.Table.from_pylist(rows)).shards for rows in (log, changed))
    assert first != second
    assert FittedFeatures.read(first / STATE) == FittedFeatures.read(second / STATE)
    assert sorted(pq.read_table(vocabulary_path(second / STATE, 1))["value"].to_pylist()) == [
        "Lima",
        "Oslo",
        "Pune",
    ]
    assert (read_shard(shard_paths(second, "test")[0]).inputs.ids[:, 1] == UNKNOWN).all()
    assert {path.suffix for path in (second / STATE).iterdir()} == {".json", ".parquet"}
