"""The engines against each other, against the encoder, against plain Python and against stock NVTabular."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from ctrflow import InputError
from ctrflow.config.features import FeaturesConfig
from ctrflow.data.splitting.assignment import PARTS
from ctrflow.data.storage import partitions
from ctrflow.data.storage.keyed_table import KeyedTable
from ctrflow.features import engines
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.shards.files import read_shard, shard_paths
from ctrflow.features.state import STATE, coder_stem
from tests.features.fitting import (
    ENGINES,
    assert_same,
    assert_same_state,
    contents,
    fit_and_encode,
    needs_nvtabular,
)
from tests.synthetic import EVERY_OPERATOR, click_log, prepare

ids = st.none() | st.integers(0, 5) | st.sampled_from(["a", "007", "é", "Z", "NAN", 2**53, 2**53 + 1, 3.0])
numbers = st.none() | st.sampled_from([-2, -1, 0, 0.1, 1.6e6]) | st.floats(-1e30, 1e30)
# NVTabular reserves "labels" and "order", and would put a slash into a path. Polars takes "*" for all.
row = st.fixed_dictionaries(
    {
        "clicked": st.booleans(),
        "x": numbers,
        "*": numbers,
        "labels": ids,
        "a/b": ids,
        "order": st.none() | st.lists(ids, max_size=4),
        "t": st.none() | st.integers(10**9, 2 * 10**9),
    }
)
rows = st.lists(row, min_size=1, max_size=12)


def options(**choices):
    return st.fixed_dictionaries({key: st.sampled_from(values) for key, values in choices.items()})


dense = options(
    log=[True, False],
    fill=[None, 0, -3.5],
    clip=[[None, None], [-1, None], [0, 9]],
    scale=["standard", "minmax", "none"],
    buckets=[None, "auto", 3, [0, 1]],
)
coder = options(min_count=[1, 2, 3], max_size=[1, 3, 100], unknown_buckets=[1, 4]) | options(hash=[7])
statistics = options(count=[False, True], target=[False, True])
bag = st.sampled_from([{}, {"first": 1}, {"last": 2}])


@settings(max_examples=80)
@given(st.lists(rows, min_size=1, max_size=3), rows, st.data())
def test_engines_and_encoder_agree_on_every_operator(partitions, new_rows, data):
    draw = data.draw
    roles = {
        "dense": {"x": draw(dense), "*": draw(dense)},
        "categorical": {"labels": draw(coder) | draw(statistics), "a/b": {"min_count": 1}},
        "multi_hot": {"order": draw(coder | options(vocabulary=["labels"])) | draw(bag)},
        "crosses": [{"columns": ["labels", "a/b"]} | draw(coder) | draw(statistics)],
        "times": {"t": draw(options(zone=["UTC", "Asia/Kathmandu"]))},
    }
    memory = draw(st.sampled_from([1 << 30, 1 << 30, 3000]))  # in the least, nothing fits
    inputs = fit_and_encode(roles, partitions, new_rows + partitions[0], memory).inputs

    def text(value):
        return None if value is None else str(value).removesuffix(".0")

    counts = Counter(text(row["a/b"]) for rows in partitions for row in rows if row["a/b"] is not None)
    codes = {None: 1} | {value: n for n, value in enumerate(sorted(counts, key=lambda v: (-counts[v], v)), 3)}
    assert inputs.ids[:, 1].tolist() == [codes.get(text(row["a/b"]), 2) for row in new_rows + partitions[0]]


@needs_nvtabular
def test_both_engines_write_the_same_state_and_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 300)
    polars, nvtabular = (
        prepare(tmp_path, click_log(), features=EVERY_OPERATOR | {"engine": engine}).shards
        for engine in ENGINES
    )
    assert polars != nvtabular
    assert len(shard_paths(polars, "train")) == 11
    assert_same_state(contents(polars / STATE), contents(nvtabular / STATE))
    for part in PARTS:
        for ours, theirs in zip(shard_paths(polars, part), shard_paths(nvtabular, part), strict=True):
            assert_same(read_shard(ours).inputs, read_shard(theirs).inputs)
            np.testing.assert_array_equal(read_shard(ours).labels, read_shard(theirs).labels)


@needs_nvtabular
@pytest.mark.filterwarnings("ignore")
def test_ids_and_numbers_are_stock_nvtabulars_where_it_has_no_fault(tmp_path):
    from ctrflow.features.engines.nvtabular_patches import nvt

    values = [f"v{n}" for n in range(9) for _ in range(n)]
    rows = {"c": [*values, None], "x": [*range(len(values)), None]}
    ours = fit_and_encode({"categorical": ["c"], "dense": {"x": {"fill": 0}}}, [rows], rows).inputs
    graph = (["c"] >> nvt.ops.Categorify(freq_threshold=2, out_path=str(tmp_path))) + (
        ["x"] >> nvt.ops.FillMissing(0) >> nvt.ops.LogOp() >> nvt.ops.Normalize()
    )
    theirs = nvt.Workflow(graph).fit_transform(nvt.Dataset(pa.table(rows).to_pandas(), cpu=True)).compute()
    np.testing.assert_array_equal(ours.ids[:, 0], theirs["c"])
    np.testing.assert_allclose(ours.dense[:, 0], theirs["x"], atol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_nothing_is_fitted_on_held_out_rows(tmp_path, engine):
    log = click_log(1000).to_pylist()
    other = {"price": 1e6, "city": "Held-out", "tags": "new"}
    changed = log[:800] + [row | other | {"clicked": 1 - row["clicked"]} for row in log[800:]]
    features = EVERY_OPERATOR | {"engine": engine}
    first, second = (
        prepare(tmp_path, pa.Table.from_pylist(rows), features=features).shards for rows in (log, changed)
    )
    assert first != second
    assert contents(first / STATE) == contents(second / STATE)
    assert KeyedTable(coder_stem(second / STATE, 1)).find(pa.array(["Held-out"])) == [-1]
    assert {path.suffix for path in (second / STATE).iterdir()} == {".json", ".arrow", ".npy"}


def test_target_encoding_does_not_leak_a_rows_own_label(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 1000)
    rng = np.random.default_rng(0)
    users, clicks = rng.integers(1500, size=5000), rng.integers(2, size=5000)
    features = {"dense": [], "categorical": {"user": {"target": True}}, "multi_hot": [], "engine": "polars"}

    def encoded(clicks):
        shards = prepare(tmp_path, pa.table({"user": users, "clicked": clicks}), features=features).shards
        return Inputs.join([read_shard(path).inputs for path in shard_paths(shards, "train")]).dense[:, 0]

    before = encoded(clicks)
    assert roc_auc_score(clicks[:4000], before) == pytest.approx(0.5, abs=0.03)  # in-fold, it would be 0.8
    for row in (0, 1234, 3999):
        after = encoded(clicks ^ (np.arange(5000) == row))
        assert after[row] == before[row]
        assert (after != before).any()


def test_bags_under_the_wrong_separator_get_a_warning(tmp_path, caplog):
    prepare(tmp_path, click_log(200), features={"multi_hot": {"tags": {"separator": ","}}})
    assert "no bag of tags holds two ids" in caplog.text


def test_bags_with_weights_get_a_warning(tmp_path, caplog):
    log = click_log(200).append_column("seen", pa.array([f"{n % 9}:0.{n}|x:1.5" for n in range(200)]))
    prepare(tmp_path, log, features={"multi_hot": ["tags", "seen"]})
    assert caplog.text.count("weights are not read") == caplog.text.count("id:weight in seen") == 1


def test_the_default_engine_is_polars_and_needs_no_extra(monkeypatch):
    monkeypatch.setattr(engines, "find_spec", lambda name: None)
    assert FeaturesConfig().engine == FeaturesConfig(engine=None).engine == "polars"
    engines.require_engine(FeaturesConfig())
    for settings_, extra in (
        ({"engine": "nvtabular"}, "nvtabular"),
        ({"cluster": "tcp://127.0.0.1:1"}, "dask"),
    ):
        with pytest.raises(InputError, match=rf"its \[{extra}\] extra"):
            engines.require_engine(FeaturesConfig(**settings_))
