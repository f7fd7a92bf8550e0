import datetime as dt
import decimal
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from ctrflow import InputError
from ctrflow.data.columns import Column
from ctrflow.data.frames import read_rows


def read(role, cells):
    return read_rows({"x": cells}, [Column(name="x", role=role)]).column(0).to_pylist()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([7, 7.0, "7", "7.0", " 7 ", np.int8(7), decimal.Decimal("7.00"), b"7"], ["7"] * 8),
        (["007", "7.50", 7.5, "-0.0", "NA", "1e5"], ["007", "7.50", "7.5", "0", "NA", "1e5"]),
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
    assert read("multi_hot", ["[deleted]", "(none listed)"]) == [["[deleted]"], ["(none listed)"]]


def test_numbers_and_labels():
    cells = ["1.5", " -2 ", "+3", "1e3", 4, True, "", "NaN", "n/a", None]
    assert read("dense", cells) == [1.5, -2, 3, 1000, 4, 1, None, None, None, None]
    assert read("dense", pa.array([decimal.Decimal("1.25")])) == [1.25]
    assert read("label", [0, 1, "1.0", "False", True]) == [0, 1, 1, 0, 1]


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
        ("dense", ["1", "x"], "row 2, column x: this row repeats the header"),
        ("dense", ["1,5"], '"1,5" is not a number'),
        ("dense", [1, float("inf")], 'row 2, column x: "inf" is too large'),
        ("dense", [1, [2]], "row 2, column x"),
        ("dense", pa.array([dt.date(2024, 1, 1)]), "not numbers"),
        ("label", [0, 1, 2], 'row 3, column x: "2" is not a binary label'),
        ("label", [0, None], "row 2, column x: an empty value is not a binary label"),
        ("label", ["yes"], '"yes" is not a binary label'),
        ("time", ["2024-01-01", "01/02/2024"], 'row 2, column x: "01/02/2024" is not a time'),
        ("time", ["2024-01-01", None], "row 2, column x: an empty value is not a time"),
        ("time", [5, "2024-01-01"], "row 2"),
        ("categorical", ["a", "a", float(2**53)], "row 3, column x"),
        ("categorical", [1.4e19], "has lost digits"),
        ("categorical", ["1E+19"], "has lost digits"),
        ("categorical", pa.array([2.0**24], pa.float32()), "has lost digits"),
        ("categorical", ["a", b"caf\xe9"], "row 2, column x"),
        ("categorical", ["\ud800"], "is not UTF-8"),
        ("categorical", ["a\0b"], r'"a\x00b" holds a NUL'),
        ("categorical", pa.array([["a"]]), "A list belongs under multi_hot"),
        ("multi_hot", [["a", "b"], [], [["c"]]], "row 3, column x"),
        *(
            ("multi_hot", [text], "is a printed list")
            for text in ("['a']", "[]", "[a, b]", "{1,2}", "(1, 2)")
        ),
        ("multi_hot", [[1], np.array([2**24], np.float32)], "row 2, column x: "),
        ("multi_hot", ["a", "|".join("a" * 100_001)], "row 2, column x: the bag has 100,001 ids"),
    ],
)
def test_a_bad_cell_is_named(role, cells, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(role, cells)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"a": 1, "price": 1}, {"a": 1, "pirce": 1}], 'row 2, has no column "price". Did you mean "pirce"?'),
        ({"a": [1]}, 'has no column "price"'),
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
