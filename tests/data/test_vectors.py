"""Reading vector columns, from every form in which people keep them."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrflow import InputError
from ctrflow.config.data import FileFormat
from ctrflow.config.loading import load_config
from ctrflow.config.location import Location
from ctrflow.config.schema import Config
from ctrflow.data.inference.draft import draft_config
from ctrflow.data.readers.frames import read_rows
from ctrflow.data.sources.source import Source
from ctrflow.data.sources.vector_lengths import with_vector_lengths
from ctrflow.data.splitting.stage import SplitSummary, read_part, split_data
from ctrflow.data.types import type_of
from ctrflow.data.values.columns import Column, run_columns
from tests.videos import LABELS, TITLES, replaced, video_log

TITLE = Column(name="title", role="vector", length=3)
CLEAN = [0.5, -0.125, 2.0]


def read(cells):
    return read_rows({"title": cells}, [TITLE]).column(0).to_pylist()


@pytest.mark.parametrize(
    "value",
    [
        CLEAN,
        tuple(CLEAN),
        np.array(CLEAN, np.float16),
        ["0.5", "-0.125", "2"],
        "[0.5, -0.125, 2.0]",
        " [ 0.5   -0.125\n  2.   ] ",
        "{0.5,-0.125,2}",
        "(0.5, -0.125, 2.0)",
        "0.5|-0.125|2",
        "0.5;-1.25e-01;2",
        "0.5 -0.125 2",
        b"0.5,-0.125,2",
        repr(np.array(CLEAN, np.float32)),
        "[np.float32(0.5), np.float32(-0.125), np.float32(2.0)]",
    ],
    ids=repr,
)
def test_every_spelling_gives_the_same_vector(value):
    assert read([value]) == [CLEAN]
    if isinstance(value, str | bytes):
        assert read(pa.array([value, None, value])) == [CLEAN, None, CLEAN]


@pytest.mark.parametrize(
    "value", [None, "", "NULL", "[]", [], float("nan"), [float("nan")] * 3, [None] * 3], ids=repr
)
def test_a_missing_vector_is_null(value):
    assert read([CLEAN, value]) == [CLEAN, None]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([1, 2], "length 2, not 3"),
        ([1, None, 3], "lacks some of its numbers"),
        ([1, 2, 1e39], "over 1e38"),
        ("[1, 2, inf]", "over 1e38"),
        ("[0.1 ... 0.3]", "cut short"),
        ("0,5;-0,125;2", "not a list of numbers"),
        ("0,5 1,5", "not a list of numbers"),
        ([[1, 2, 3]], "not a list of numbers"),
        (["a", "b", "c"], "not a list of numbers"),
        ({"values": [1, 2, 3]}, "is a dict"),
    ],
    ids=repr,
)
def test_a_bad_vector_is_named_with_its_row(value, cause):
    forms = [[CLEAN, value]]
    if isinstance(value, list) and not isinstance(value[0], list | str):
        forms.append(pa.array([CLEAN, value], pa.list_(pa.float64())))
    for cells in forms:
        with pytest.raises(InputError, match=f"row 2, column title: .*{cause}"):
            read(cells)


@given(
    st.lists(
        st.none() | st.lists(st.floats(-1e6, 1e6, width=32), min_size=3, max_size=3), min_size=1, max_size=8
    ),
    st.sampled_from([pa.list_(pa.float32()), pa.large_list(pa.float64()), pa.list_(pa.float64(), 3)]),
    st.integers(0, 3),
)
def test_arrow_lists_read_as_python_lists_do_also_when_sliced(vectors, kind, start):
    vectors, cells = vectors[start:], pa.array(vectors, kind)[start:]
    assert read(cells) == read(vectors) == vectors
    vector_type = type_of(TITLE)
    padded = vector_type.read_many(TITLE, [CLEAN, *vectors])[1:]
    assert vector_type.to_raw(pa.chunked_array([padded])).to_pylist() == vectors
    assert (
        vector_type.hashes(padded).tolist()
        == vector_type.hashes(vector_type.read_many(TITLE, cells)).tolist()
    )


def with_titles(rows=400):
    log = video_log(rows)
    titles = [None if video % 20 == 0 else TITLES[video].tolist() for video in log["video"].to_pylist()]
    return log.append_column("title", pa.array(titles, pa.list_(pa.float32())))


def write(log, path):
    if path.suffix == ".parquet":
        pq.write_table(log, path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in log.to_pylist()))
    else:
        pyarrow.csv.write_csv(
            replaced(log, "title", [v and json.dumps(v) for v in log["title"].to_pylist()]), path
        )
    return path


def split(path, **data):
    sections = {"data": {"path": path.name, "label": "clicked", **data}, "features": {"vectors": ["title"]}}
    config = with_vector_lengths(Config(name="ads", **sections), path.parent)
    return split_data(Source.open(config.data, path.parent), run_columns(config))


@pytest.mark.parametrize("name", ["log.parquet", "log.jsonl", "log.csv"])
def test_a_file_gives_its_vectors_and_init_finds_them(tmp_path, name):
    path = write(log := with_titles(), tmp_path / name)
    rows = pa.concat_tables(read_part(split(path, time="time"), "train", "validation", "test"))
    assert rows[TITLE.model_copy(update={"length": 12}).key].to_pylist() == log["title"].to_pylist()
    (tmp_path / "ads.yaml").write_text(
        draft_config(Location(path=str(path)), LABELS, None, FileFormat(), None)
    )
    config = load_config(tmp_path / "ads.yaml")
    assert {name: options.length for name, options in config.features.vectors.items()} == {"title": 12}
    assert config.data.labels == tuple(LABELS)


@pytest.mark.parametrize(
    "values", [["1.234,56", "2.345,67"], ["1,234.56", "7,654.32"], [[1, 2], [3, 4]], ["a|b", "c|d"]]
)
def test_init_takes_neither_grouped_numbers_nor_bags_for_vectors(tmp_path, values):
    path = write(video_log(400).append_column("other", [values * 200]), tmp_path / "log.parquet")
    assert (
        "vectors"
        not in draft_config(Location(path=str(path)), ["clicked"], None, FileFormat(), None).partition(
            "features:"
        )[2]
    )


def test_one_short_vector_in_the_first_row_is_a_bad_row_and_does_not_set_the_length(tmp_path):
    log = with_titles()
    path = write(
        replaced(log, "title", [[1.0, 2.0], *log["title"].to_pylist()[1:]]), tmp_path / "log.parquet"
    )
    with pytest.raises(InputError, match=r"log.parquet, row 1, column title: .* length 2, not 12"):
        split(path)
    assert SplitSummary.read(split(path, max_bad_rows=1)).bad_rows == 1


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (str(np.ones(1536)), r"log.parquet, row 1, column title: .* cut short"),
        (0.5, "a single number in each row"),
    ],
)
def test_a_column_in_which_no_row_is_a_vector_is_refused_with_the_cause(tmp_path, value, cause):
    with pytest.raises(InputError, match=cause):
        split(write(video_log(400).append_column("title", [[value] * 400]), tmp_path / "log.parquet"))


def test_many_unreadable_vectors_at_the_start_can_be_set_aside(tmp_path):
    titles = ["broken"] * 150 + [json.dumps(CLEAN)] * 450
    path = write(video_log(600).append_column("title", [titles]), tmp_path / "log.parquet")
    assert SplitSummary.read(split(path, max_bad_rows=150)).bad_rows == 150


def test_a_column_without_vectors_is_refused(tmp_path):
    with pytest.raises(InputError, match='no file has a column "title" with a list of numbers'):
        split(write(video_log(400), tmp_path / "log.parquet"))


def test_a_number_in_nulls_is_a_number_inside_a_vector():
    column = Column(name="title", role="vector", length=3, nulls=("", "-1"))
    assert read_rows({"title": ["[-1, 5, 2]", "-1"]}, [column]).column(0).to_pylist() == [[-1, 5, 2], None]
