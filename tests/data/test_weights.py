import json
from importlib.util import find_spec

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError

from ctrflow import InputError
from ctrflow.config.data import DataConfig, FileFormat
from ctrflow.config.schema import Config
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.source import Source, preview
from ctrflow.data.splitting.assignment import PARTS
from ctrflow.data.splitting.stage import SplitSummary, read_part, split_data
from ctrflow.data.storage import partitions
from ctrflow.data.values.columns import Column
from ctrflow.features.shards.files import read_shard, shard_paths
from ctrflow.features.state import STATE, FittedFeatures
from tests.synthetic import click_log, prepare, settings

ROW = [Column(name="row", role="dense")]


def source(folder, weights, form="csv", **config):
    rows = [{"row": n, "y": n % 2, "w": weight} for n, weight in enumerate(weights)]
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), folder / "log")
    elif form == "jsonl":
        (folder / "log").write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        lines = ["row;y;w", *(f"{r['row']};{r['y']};{'' if r['w'] is None else r['w']}" for r in rows)]
        (folder / "log").write_text("\n".join(lines))
    return Source.open(DataConfig(path="log", label="y", weight="w", **config), folder)


def weights_of(split):
    return np.concatenate([table["weight:w"] for table in read_part(split, *PARTS)])


@pytest.mark.parametrize("engine", ["polars", *["nvtabular"] * bool(find_spec("nvtabular"))])
def test_each_shard_has_its_rows_weights_and_they_are_no_feature(tmp_path, monkeypatch, engine):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 128)
    weights = np.random.default_rng(0).exponential(size=300).astype(np.float32)
    log = click_log(300).append_column("w", [weights])[::-1]
    built = prepare(tmp_path, log, data={"weight": "w", "time": "time"}, features={"engine": engine})
    for part in PARTS:
        shards = [read_shard(path) for path in shard_paths(built.shards, part)]
        times = np.concatenate([table["time:time"] for table in read_part(built.split, part)]).astype(int)
        found = np.concatenate([shard.weights[:, 0] for shard in shards])
        assert found.dtype == np.float32
        np.testing.assert_array_equal(found, weights[times])
        rate = np.average(np.concatenate([shard.labels[:, 0] for shard in shards]), weights=found)
        assert SplitSummary.read(built.split).click_rates[part] == pytest.approx(rate)
    assert "w" not in {column.name for column in FittedFeatures.read(built.shards / STATE).columns}


def test_without_a_weight_column_shards_have_none(built):
    assert read_shard(shard_paths(built.shards, "train")[0]).weights is None


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (-0.5, '"-0.5" is a negative weight'),
        (None, "is no weight"),
        (np.nan, "is no weight"),
        (np.inf, "too large"),
    ],
)
def test_a_bad_weight_is_named_or_set_aside(tmp_path, form, bad, cause):
    weights = [2.5] * 41 + [bad] + [0.0, 1.0, 1.0] * 30
    with pytest.raises(InputError, match=f"log, row 42, column w: .*{cause}"):
        preview(source(tmp_path, weights, form), ROW)
    split = split_data(source(tmp_path, weights, form, max_bad_rows=1), ROW)
    assert json.loads((split / "quarantine.jsonl").read_text())["row"] == 42
    np.testing.assert_array_equal(weights_of(split), weights[:41] + weights[42:])


def test_weights_are_read_as_other_numbers_are(tmp_path):
    np.testing.assert_array_equal(
        weights_of(split_data(source(tmp_path, ["0,5", " 2 ", "1e-60"] * 40), ROW)), [0.5, 2, 0] * 40
    )
    for bad, cause in (("heavy", "is not a number"), ("NA", "is no weight"), (999, "is no weight")):
        with pytest.raises(InputError, match=f'row 2, column w: "{bad}" {cause}'):
            preview(source(tmp_path, [1, bad] * 60, nulls=["NA", "999"]), ROW)


@pytest.mark.parametrize(
    ("zeros", "message"),
    [
        (slice(None), "all 80 train rows have weight 0"),
        (slice(81, 90, 2), "all 5 validation clicks have weight 0"),
        (slice(90, None, 2), "all 5 test non-clicks have weight 0"),
    ],
)
def test_a_class_without_any_weight_is_refused(tmp_path, zeros, message):
    weights = np.ones(100)
    weights[zeros] = 0
    with pytest.raises(InputError, match=f"log, column w: {message}"):
        preview(source(tmp_path, weights), ROW)


def test_a_file_without_a_header_may_lack_label_and_weight_but_not_just_one(tmp_path):
    def read(text):
        (tmp_path / "rows").write_text(text)
        form = FileFormat(columns=("y", "row", "w", "more"))
        (rows,) = RawFile(DataFile(str(tmp_path / "rows")), form, ["row"], "y", "w").read(ROW)
        return rows.table["dense:row"].to_pylist()

    assert read("1,7,2,5\n0,8,2,5\n") == read("7,5\n8,5\n") == [7, 8]
    with pytest.raises(InputError, match="neither a header nor rows of 4 cells"):
        read("1,7,5\n0,8,5\n")


def test_other_weights_do_not_hide_a_copy(tmp_path):
    log = pa.concat_tables([click_log(300)] * 2).append_column("w", [np.arange(1, 601)])
    data = SplitSummary.read(prepare(tmp_path, log, data={"weight": "w"}).split)
    assert (data.copied_rows, sum(data.rows.values())) == (300, 300)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"weight": "price"}}, 'the weight "price" cannot also be'),
        ({"data": {"weight": "clicked"}}, 'the weight "clicked" cannot also be'),
        ({"evaluation": {"slices": "clicked"}}, "groups of one class"),
        ({"evaluation": {"user": "tags"}}, '"tags" must be categorical'),
        ({"evaluation": {"slices": list(range(21))}}, "at most 20 columns"),
    ],
)
def test_columns_that_cannot_have_the_role_are_refused(changes, message):
    with pytest.raises(ValidationError, match=message):
        Config.model_validate(settings(**changes))
