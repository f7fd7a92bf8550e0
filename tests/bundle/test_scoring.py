import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import ctrflow
from ctrflow.bundle.batch import RequestBatch
from ctrflow.bundle.scoring import Bundle
from tests.synthetic import build, click_log

LOG = click_log(50, seed=1)


@pytest.fixture(scope="module")
def model(built):
    return ctrflow.load(built.bundle)


@pytest.fixture
def copy(built, tmp_path):
    return shutil.copytree(built.bundle, tmp_path / "copy")


def test_every_kind_of_rows_gives_the_same_scores(model):
    expected = model.predict(LOG)
    assert expected.dtype == np.float32
    assert len(set(expected)) == 50
    as_text = [
        {k: None if v is None else str(v) for k, v in reversed(row.items())} for row in LOG.to_pylist()
    ]
    as_lists = LOG.to_pydict() | {"tags": [tags.split("|") for tags in LOG["tags"].to_pylist()]}
    pandas = LOG.to_pandas().astype({"user": float}).set_axis(range(100, 50, -1))
    for rows in (
        LOG.to_pylist(),
        LOG.to_pydict(),
        pandas,
        pl.from_arrow(LOG),
        LOG.to_batches()[0],
        as_text,
        as_lists,
    ):
        np.testing.assert_array_equal(model.predict(rows), expected)


def test_a_row_alone_scores_as_in_a_batch(model):
    rows = [*LOG.to_pylist(), {"user": None, "city": None, "price": None, "tags": None}]
    np.testing.assert_allclose([model.predict([row])[0] for row in rows], model.predict(rows), atol=1e-6)


def test_no_rows_give_no_scores(model):
    assert model.predict([]).shape == model.predict(LOG[:0]).shape == (0,)


def test_one_long_bag_changes_no_other_row(model):
    rows = LOG.to_pylist() * 40
    rows[7] = rows[7] | {"tags": ["t1"] * 100_000}
    scores = model.predict(rows)
    # A float32 sum of so many terms keeps about four digits.
    np.testing.assert_allclose(scores[7], model.predict([rows[7] | {"tags": "t1"}]), atol=1e-4)
    np.testing.assert_allclose(scores[50:100], model.predict(LOG), atol=1e-6)


@pytest.mark.parametrize("shared", [("user",), ("tags", "price"), ("city", "time", "tags"), ("user", "city")])
def test_a_shared_column_scores_as_if_repeated_and_its_bag_is_kept_once(every_operator, shared):
    model, columns = ctrflow.load(every_operator.bundle), click_log(5000, seed=2).to_pydict()
    ranking = columns | {name: columns[name][3:4] for name in shared}
    repeated = pa.table(columns | {name: ranking[name] * 5000 for name in shared})
    np.testing.assert_array_equal(model.predict(ranking), model.predict(repeated))
    (bags,) = Bundle(every_operator.bundle).encode_rows(ranking).bags
    assert len(bags.lengths) == (1 if "tags" in shared else 5000)


def test_requests_with_and_without_shared_bags_join_into_one_batch(built, model):
    bundle, columns = Bundle(built.bundle), LOG.to_pydict()
    requests = [columns | {"tags": ["t1|t2"]}, columns, LOG[:1].to_pydict(), columns | {"tags": [[]]}] * 9
    joined = bundle.score_batch(RequestBatch.of(list(map(bundle.encode_rows, requests))))[:, 0]
    np.testing.assert_allclose(joined, np.concatenate(list(map(model.predict, requests))), atol=1e-6)


def test_a_request_of_no_rows_joins_one_with_a_shared_bag(built, model):
    bundle, ranking = Bundle(built.bundle), LOG.to_pydict() | {"tags": ["t1|t2"]}
    batch = RequestBatch.of([bundle.encode_rows([]), bundle.encode_rows(ranking)])
    np.testing.assert_array_equal(bundle.score_batch(batch)[:, 0], model.predict(ranking))


def test_only_a_column_of_one_value_is_shared(model):
    with pytest.raises(ctrflow.InputError, match=r"differ in length.*city has 2"):
        model.predict(LOG.to_pydict() | {"city": ["Oslo", "Lima"]})
    with pytest.raises(ctrflow.InputError, match=r"column city: .* limited to 4,096 bytes"):
        model.predict(LOG.to_pydict() | {"city": ["x" * 4097]})


def test_threads_can_share_a_model(model):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.predict, [LOG] * 20))
    np.testing.assert_array_equal(results, [model.predict(LOG)] * 20)


def test_a_moved_bundle_needs_nothing_else(tmp_path, home):
    bundle = build(tmp_path / "data", click_log(500)).bundle
    expected = ctrflow.load(bundle).predict(LOG)
    moved = bundle.rename(tmp_path / "else where")
    shutil.rmtree(home)
    shutil.rmtree(tmp_path / "data")
    np.testing.assert_array_equal(ctrflow.load(str(moved)).predict(LOG), expected)
    files = [path for path in moved.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".arrow", ".json", ".npy", ".onnx", ".safetensors"}
    assert not any(
        b"site-packages" in path.read_bytes() or bytes(tmp_path) in path.read_bytes() for path in files
    )


def test_damage_to_any_file_is_found(copy):
    for path in [path for path in copy.rglob("*") if path.is_file()]:
        whole = path.read_bytes()
        path.write_bytes(whole[:-2])
        with pytest.raises(ctrflow.InputError, match="damaged"):
            ctrflow.load(copy)
        path.unlink()
        with pytest.raises(ctrflow.InputError, match=f"has no .*{path.name}"):
            ctrflow.load(copy)
        path.write_bytes(whole)


def test_a_newer_format_is_refused(copy):
    (copy / "manifest.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ctrflow.InputError, match=r"format 99.*Upgrade"):
        ctrflow.load(copy)
