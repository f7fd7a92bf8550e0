import datetime as dt
import decimal
import re
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctrflow import InputError
from ctrflow.config.data import DataConfig
from ctrflow.config.features import FeaturesConfig
from ctrflow.data.readers.frames import read_rows
from ctrflow.data.types import TYPES
from ctrflow.data.values.cells import BadValue
from ctrflow.data.values.columns import Column, feature_columns, live_inputs
from tests.data.one_column import read_as_request


def outcome(read):
    try:
        return read()
    except (InputError, BadValue):
        return "refused"


def read(role, cells, **options):
    """As a table. The same cells as a request must give the same."""
    column = Column(name="x", role=role, **options)
    checked = read_rows({"x": cells}, [column]).column(0).to_pylist()
    if role in ("dense", "categorical", "multi_hot", "calendar") and len(cells):
        assert read_as_request(column, cells) == checked
    if isinstance(cells, list):
        assert [TYPES[role].read_one(column, cell) for cell in cells] == checked
        if all(isinstance(cell, str) for cell in cells):
            assert read_rows({"x": pa.array(cells, pa.string())}, [column]).column(0).to_pylist() == checked
    return checked


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([7, 7.0, "7", "7.0", " 7 ", np.int8(7), decimal.Decimal("7.00"), b"7"], ["7"] * 8),
        (["007", "7.50", 7.5, "-0.0", "Nan", "1e5"], ["007", "7.50", "7.5", "0", "Nan", "1e5"]),
        (["2.7182818E7", "2.718281800000000000e+07", "2.7182818e+07", 2.7182818e7], ["27182818"] * 4),
        (["3e+06", "3.0E6", "3.e+06", "3E+6", "3.000000e+06"], ["3000000"] * 5),
        (["-2.5E1", "0.000000000000000000e+00", "1.23457E11"], ["-25", "0", "123457000000"]),
        (["1.000000000000000056e-01", "1.0E-5", 1e-5], ["0.1", "1e-05", "1e-05"]),
        (["12e4", "4E21", "12e-4", "3e-456", "1.2e3.4"], ["12e4", "4E21", "12e-4", "3e-456", "1.2e3.4"]),
        (["NA", "N/A", "NULL", "null", "None", "\\N", " NaN "], [None] * 7),
        (["Zu\u0308rich", "Z\xfcrich\xa0"], ["Z\xfcrich"] * 2),
        (pa.array(["7", "x", "7.0", "NA", "7"]).dictionary_encode()[1:], ["x", "7", None, "7"]),
        ([None, "", "  ", float("nan"), pd.NA], [None] * 5),
        ([np.float32(1e6), 1e6], ["1000000"] * 2),
        ([True, "True", "TRUE", "true"], ["true"] * 4),
        ([2**53, 2**53 + 1, None, 2**64 + 1], [str(2**53), str(2**53 + 1), None, str(2**64 + 1)]),
        (pa.array([2**64 - 1, None], pa.uint64()), [str(2**64 - 1), None]),
        (pd.Series([2**53 + 1, None], dtype="Int64"), [str(2**53 + 1), None]),
        (pd.Series([7, None, 1e15, 0.1]), ["7", None, "1000000000000000", "0.1"]),
        (pa.array([7, None, 0.1, 1e6], pa.float32()), ["7", None, "0.1", "1000000"]),
        (pd.Series(["a", None], dtype="category"), ["a", None]),
        (pa.array(["a", None]).dictionary_encode(), ["a", None]),
        (pa.array([True, None]), ["true", None]),
        (pa.array([dt.date(2024, 1, 31)]), ["2024-01-31"]),
        (pd.Series(pd.to_datetime(["2024-01-31", None])), ["2024-01-31", None]),
        (pa.array([decimal.Decimal(0), decimal.Decimal(7)], pa.decimal128(38, 10)), ["0", "7"]),
        (np.ma.array([1, 2], mask=[False, True]), ["1", None]),
        (pa.nulls(2), [None, None]),
        ([uuid.UUID(int=7)], [str(uuid.UUID(int=7))]),
        (pa.array([uuid.UUID(int=7).bytes, None], pa.uuid()), [str(uuid.UUID(int=7)), None]),
        (pa.array(np.array([7], np.float16)), ["7"]),
        ([], []),
    ],
)
def test_one_id_has_one_spelling(cells, expected):
    assert read("categorical", cells) == expected


BAGS = [["1"], [], [], ["1"], ["1", "1"]]


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "", None, "1|", "1 | 1.0"],
        ["[1]", "[]", "N/A", "[1.0, null]", "['1' \"1\"]"],
        ["[np.int64(1)]", "[]", "", "[np.float32(1.0), np.float64(nan)]", "[np.str_('1'), np.uint8(1)]"],
        ["[1e+00]", "[]", "", "[1.e+00 nan]", "[1.0E0,1]"],
        [[1], [], None, [1, None], (1, "1")],
        [1, "", float("nan"), np.array([1.0, np.nan]), "1|1"],
        pa.array([[1], [], None, [1, None], [1, 1]]),
        pa.array([[9], [1], [], None, [1, None], [1, 1]], pa.large_list(pa.float64()))[1:],
        pl.Series([["1"], [], None, ["1", None], ["1", "1"]]),
        pd.Series([[1], [], None, [1, None], [1, 1]], index=[5, 4, 3, 2, 1]),
    ],
)
def test_bags_in_every_form(cells):
    assert read("multi_hot", cells) == BAGS


def test_bags_of_one_number_or_of_nothing():
    assert read("multi_hot", pa.array([3.0, None])) == [["3"], []]
    assert read("multi_hot", pa.array([[], None])) == [[], []]


@pytest.mark.parametrize("padding", [0, -1])
def test_padding_is_no_id_in_any_form_of_a_bag(padding):
    bags = {"x": {"padding": padding, "codes": 20}, "y": {}}
    features = FeaturesConfig(multi_hot=bags, live={"counters": [{"by": "x", "windows": ["1h"]}]})
    data = DataConfig(path="logs", label="clicked")
    padded, plain = feature_columns(features, data)[:2]
    assert (plain.key, live_inputs(features, data)[0].nulls) == ("multi_hot:y", padded.nulls)
    rows = np.array([[10, padding, padding], [padding, 4, 5], [padding] * 3])
    texts = ["|".join(map(str, row)) for row in rows]
    for cells in (rows, rows.tolist(), pa.array(list(rows * 1.0)), texts, [str(row * 1.0) for row in rows]):
        assert read("multi_hot", cells, nulls=padded.nulls, codes=20) == [["10"], ["4", "5"], []]


def test_brackets_that_make_no_list_stay_in_their_ids():
    cells = ["(none listed)", "[a]|[b]", '["[a]"]', "[np.str_('f(x), y')]"]
    assert read("multi_hot", cells) == [["(none listed)"], ["[a]", "[b]"], ["[a]"], ["f(x), y"]]
    assert read("multi_hot", ["[deleted]", "a"], nulls=("[deleted]",)) == [[], ["a"]]


@pytest.mark.parametrize(
    "text", ["[1 2 ... 9]", "[a, b]", "[a]", "[a b]", "{1,2}", "{1}", "(1, 2)", "(1,)", "(np.int64(1),)"]
)
def test_a_list_that_cannot_be_read_back_is_refused_at_any_length(text):
    for cells in ([text], pa.array([text])):
        with pytest.raises(InputError, match="is a printed list"):
            read("multi_hot", cells)


FLOAT32_COLUMNS = {
    "polars": lambda ids: pl.Series(ids, nan_to_null=True),
    "nullable": lambda ids: pd.Series(ids, dtype="Float32"),
    "arrow": lambda ids: pd.Series(ids, dtype="float32[pyarrow]"),
    "sparse": lambda ids: pd.Series(ids, dtype="Sparse[float32]"),
    "category": lambda ids: pd.Series(ids, dtype="category"),
    "bare category": pd.Categorical,
    "nullable category": lambda ids: pd.Series(ids, dtype="Float32").astype("category"),
    "polars lists": lambda ids: pl.Series(ids[:, None].tolist(), dtype=pl.List(pl.Float32)),
    "polars array lists": lambda ids: pl.Series(ids[:, None]),
    "arrow lists": lambda ids: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(list(ids[:, None])))),
    "numpy lists": lambda ids: pd.Series(list(ids[:, None])),
}


@pytest.mark.parametrize("form", FLOAT32_COLUMNS)
def test_a_float32_id_that_has_lost_digits_is_refused_in_every_frame(form):
    role, make = "multi_hot" if "lists" in form else "categorical", FLOAT32_COLUMNS[form]
    expected = [["7"], [], ["0.1"]] if "lists" in form else ["7", None, "0.1"]
    assert read(role, make(np.array([7, np.nan, 0.1], np.float32))) == expected
    column, cells = Column(name="x", role=role), make(np.array([7, 27182819], np.float32))
    with pytest.raises(InputError, match=r"row 2, .* has lost digits"):
        read_rows({"x": cells}, [column])
    with pytest.raises(InputError, match=r"row 2, .* has lost digits"):
        read_as_request(column, cells)
    if role == "categorical":
        assert read("dense", cells) == [7, 27182820]


def test_float64_ids_keep_their_digits_in_every_frame():
    for cells in (pl.Series([27182819.0]), pd.Series([27182819.0], dtype="category")):
        assert read("categorical", cells) == ["27182819"]


def test_numbers_and_labels():
    cells = ["1.5", " -2 ", "+3", "1e3", 4, True, "", "NaN", "n/a", None]
    assert read("dense", cells) == [1.5, -2, 3, 1000, 4, 1, None, None, None, None]
    assert read("dense", pa.array([decimal.Decimal("1.25")])) == [1.25]
    assert read("dense", ["1 234.5", "1'000", "\u22122", "\uff11\uff12"]) == [1234.5, 1000, -2, 12]
    assert read("label", [0, 1, "1.0", "False", True, "Yes", "n", "T"]) == [0, 1, 1, 0, 1, 1, 0, 1]


def test_the_spellings_of_null_can_be_changed():
    assert read("categorical", ["NA", "?", ""], nulls=("?",)) == ["NA", None, None]
    for role in ("categorical", "calendar"):
        assert read(role, [-999, -999.0, "-999.0"], nulls=("-999",)) == [None] * 3
    with pytest.raises(InputError, match="Give the row one"):
        read("label", pa.array([-1.0]), nulls=("-1",))
    for cells in (["-999", "-999.0", "?", "1"], [-999, -999.0, None, 1], pa.array([-999, -999, None, 1])):
        assert read("dense", cells, nulls=("?", "-999")) == [None, None, None, 1]


@pytest.mark.parametrize(
    ("positive", "cells", "expected"),
    [
        ([">50K"], ["<=50K", ">50K", " >50k.", "<=50K."], [0, 1, 1, 0]),
        (["4", "5"], [3, 4.0, "5", "4.5"], [0, 1, 1, 0]),
        ([">=4"], ["3.5", "4", "5", "-1"], [0, 1, 1, 0]),
        (["< 0.5"], pa.array([0.25, 0.5]), [1, 0]),
        (["true"], [True, False], [1, 0]),
    ],
)
def test_positive_values_make_a_label(positive, cells, expected):
    assert read("label", cells, positive=positive) == expected


@pytest.mark.parametrize(
    "text",
    [
        "2024/01/31 18:05",
        "31.01.2024 18:05:00",
        "31/01/2024 18:05",
        "1/31/2024 6:05 PM",
        "31 Jan 2024 18:05",
        "31-jan-2024 18:05",
        "January 31, 2024 6:05:00 pm",
        "Wed, 31 Jan 2024 18:05:00 GMT",
        "2024-01-31 18:05:00 UTC",
        "2024-01-31T13:05:00-0500",
        "31/Jan/2024:19:05:00 +0100",
        "[31/Jan/2024:11:05:00 -0700]",
        "1706724300",
        "1706724300000",
        "1706724300000000000",
    ],
)
def test_common_spellings_of_one_time(text):
    assert read("time", [text]) == read("calendar", [text]) == [1706724300]


def test_the_order_of_day_and_month_is_never_guessed():
    january = pa.array(["02/01/2024", "31/01/2024"])
    assert (
        read("time", january) == read("calendar", january, time_format="%d/%m/%Y") == [1704153600, 1706659200]
    )
    for role, cells in (("time", january[:1]), ("calendar", january)):
        with pytest.raises(InputError, match=r"row 1, .* day or its month first\. Set time_format"):
            read(role, cells)


def test_a_time_format_reads_packed_digits_and_still_takes_iso_8601():
    assert (
        read("calendar", [14102923, 14102923.0, "2014-10-29 23:00"], time_format="%y%m%d%H")
        == [1414623600] * 3
    )
    assert read("calendar", ["5000"], time_format="ms") == [5]


@settings(max_examples=400)
@given(
    st.sampled_from(["categorical", "multi_hot", "dense", "calendar"]),
    st.lists(
        st.lists(
            st.sampled_from([*"0017.-+eE |[],'_\t\x1f\xa0\u0301", "NA", "True", "nan", "2024-01-31"]),
            max_size=5,
        ).map("".join),
        min_size=1,
        max_size=3,
    ),
)
def test_arrays_and_single_values_are_read_alike(role, texts):
    column = Column(name="x", role=role)
    singly = outcome(lambda: [TYPES[role].read_one(column, text) for text in texts])
    assert outcome(lambda: read_rows({"x": pa.array(texts)}, [column]).column(0).to_pylist()) == singly


def test_times_compare_across_spellings():
    spellings = [
        "1970-01-02",
        "1970-01-02 00:00:00",
        "1970-01-02T01:00:00+01:00",
        "1970-01-02T00:00:00.000000000Z",
    ]
    assert read("time", spellings) == [86400] * 4
    assert read("time", pa.array([86400], pa.timestamp("s", "Asia/Tokyo"))) == [86400]
    assert read("time", pa.array([dt.date(1970, 1, 2)])) == [86400]
    assert read("time", ["9", "10"]) == [9, 10]


@pytest.mark.parametrize(
    ("role", "cells", "message"),
    [
        ("dense", ["1"] * 40 + ["12 EUR", "y"], 'row 41, column x: "12 EUR" is not a number'),
        ("dense", ["1,5"], '"1,5" is not a number'),
        ("dense", [1, float("inf")], 'row 2, column x: "inf" is too large'),
        ("dense", [1, [2]], "row 2, column x"),
        ("dense", pa.array([dt.date(2024, 1, 1)]), "not numbers"),
        ("label", [0, 1, 2], 'row 3, column x: "2" is not a binary label'),
        ("label", [0, None], "row 2, column x: an empty value is not a binary label"),
        ("label", ["maybe"], "name the clicks in data.positive"),
        ("time", ["2024-01-01", "2024-02-30"], 'row 2, column x: "2024-02-30" is not a time'),
        ("time", pa.array(["2024-01-31 18-05"]), "is not a time"),
        ("categorical", pa.array([2**30], pa.date32()), "cannot be read"),
        ("time", ["2024-01-01", None], "row 2, column x: an empty value is not a time"),
        ("calendar", ["2024-01-01", 14102923], 'row 2, column x: "14102923" is no time since 1970'),
        ("categorical", ["a", "a", float(2**53)], "row 3, column x"),
        ("categorical", [1.4e19], "has lost digits"),
        ("multi_hot", [{"a"}], "is a set, but a bag takes a list of ids"),
        *(
            ("categorical", cells, "has lost digits")
            for text in ("1E+19", "1.2345678E17", "9.87654E+11", "9,87654E+11", "9.9E+12", "9.87654e+06")
            for cells in ([text], pa.array([text]))
        ),
        ("categorical", pa.array(np.array([2049], np.float16)), "has lost digits"),
        ("categorical", pa.array([2.0**24], pa.float32()), "has lost digits"),
        ("categorical", ["a", b"caf\xe9"], "row 2, column x"),
        ("categorical", ["\ud800"], "is not UTF-8"),
        ("categorical", ["a\0b"], r'"a\x00b" holds a NUL'),
        ("categorical", pa.array([["a"]]), "A list belongs under multi_hot"),
        ("multi_hot", [["a", "b"], [], [["c"]]], "row 3, column x"),
        *(
            ("multi_hot", cells, "a bag cannot hold lists")
            for cells in (
                [[[1]]],
                ["[[1], [2]]"],
                [np.ones((2, 2))],
                pa.array([[[1]]]),
                pa.array([[{"a": 1}]]),
            )
        ),
        ("multi_hot", ["[np.float32(2.7182818e+07)]"], "has lost digits"),
        ("multi_hot", [[1], np.array([2**24], np.float32)], "row 2, column x: "),
        ("multi_hot", ["a", "|".join("a" * 100_001)], "is a bag of more than 100,000 ids"),
        ("multi_hot", pa.array(["a", "|" * 200_000]), "row 2, column x: this is a bag of more than 100,000"),
    ],
)
def test_a_bad_cell_is_named(role, cells, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(role, cells)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"a": 1, "price": 1}, {"a": 1, "pirce": 1}], 'row 2, has no column "price". Did you mean "pirce"?'),
        ({"a": [1], "z": [1]}, 'has no column "price". Its unused columns are: "z".'),
        ({"b": [1]}, 'has no column "a", nor "price"'),
        ({"a": [1], "price": [1, 2]}, "differ in length"),
        ({"a": "xy", "price": 1}, "pass [record]"),
        ([[1, 2]], "row 1"),
        ("clicks.csv", "not a str"),
        (pd.DataFrame([[1, 2, 3]], columns=["a", "price", "price"]), "more than one column"),
    ],
)
def test_misshapen_rows_are_named(rows, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_rows(rows, [Column(name="a", role="categorical"), Column(name="price", role="dense")])


@pytest.mark.parametrize("rows", [[{"like_ms": 1, "z": 1}], {"LIKE_MS": [1], "z": [1]}])
def test_a_column_with_a_use_of_its_own_is_not_offered_for_a_missing_one(rows):
    with pytest.raises(InputError, match=r'no column "time_ms". Its unused columns are: "z".$'):
        read_rows(rows, [Column(name="time_ms", role="dense")], [Column(name="like_ms", role="dense")])
