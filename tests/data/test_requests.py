import datetime
import decimal
import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctrflow import InputError
from ctrflow.data.readers.frames import read_rows
from ctrflow.data.types import TYPES
from ctrflow.data.types.bag import MAX_BAG_LENGTH
from ctrflow.data.values.columns import Column
from ctrflow.features.encoder import requests
from tests.data.one_column import read_as_request
from tests.data.test_values import outcome

WORDS = [
    "7",
    "0",
    ".0",
    "-",
    "+",
    " ",
    "|",
    ";",
    "NA",
    "N/A",
    "/",
    "True",
    "[",
    "]",
    '"',
    "é",
    "\0",
    "e",
    "\t",
]
EDGES = [
    sign * 2**bits + step
    for sign in (1, -1)
    for bits in (5, 7, 8, 15, 16, 31, 32, 53, 63, 64)
    for step in (-1, 0)
]
SINGLE = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-40, 300),
    st.sampled_from([*EDGES, -999, -0.0, 7.0, 1e15, 1e16, 1e39, "x" * 40, "y" * 300, b"7", b"\xff"]),
    st.sampled_from([decimal.Decimal("1E-7"), datetime.datetime(2020, 1, 1), np.float32(0.1), {"a": 1}]),
    st.floats(),
    st.lists(st.sampled_from(WORDS), max_size=4).map("".join),
)
COLUMNS = [
    Column(name="x", role=role, **options)
    for role in ("dense", "categorical", "multi_hot")
    for options in ({}, {"nulls": ("-999", "7")}, {"separator": "/"}, {"separator": "; "}, {"codes": 200})
]


@settings(max_examples=1500)
@given(st.sampled_from(COLUMNS), st.lists(SINGLE | st.lists(SINGLE, max_size=3), min_size=1, max_size=2))
def test_the_compiled_check_reads_every_value_as_its_role_does(column, cells):
    expected = outcome(lambda: [TYPES[column.role].read_one(column, cell) for cell in cells])
    assert outcome(lambda: read_as_request(column, cells)) == expected


def assert_read_alike(column, cell):
    """The reader of one value, the reader of arrays and the compiled check give one result."""
    expected = outcome(lambda: [TYPES[column.role].read_one(column, cell)])
    assert outcome(lambda: read_as_request(column, [cell])) == expected, cell
    assert outcome(lambda: read_rows({"x": pa.array([cell])}, [column])[0].to_pylist()) == expected, cell


@pytest.mark.parametrize("role", ["categorical", "multi_hot"])
def test_ids_with_exponents_are_read_alike_on_every_path(role):
    rng = random.Random(0)
    parts = [("", "", "-"), ("0", "1", "12"), ("", ".", ".5", ".25", ".23457"), "eE", ("", "+", "-")]
    for _ in range(500):
        text = "".join(map(rng.choice, [*parts, ("", "1", "05", "7", "11", "17", "400")]))
        assert_read_alike(Column(name="x", role=role, separator=rng.choice("|-.")), text)


def test_printed_lists_are_read_alike_on_every_path():
    rng = random.Random(0)
    items = ["7", "0", "a7", "'a'", "'a]'", "[7]", "1e+05", "nan", "np.int64(7)", "np.str_('a')"]
    for _ in range(600):
        opening, closing = rng.choice(["[]", "[]", "{}", "()", "[)", (" [", "] "), ("[\n", "]"), ("", "")])
        inner = rng.choice([",", ", ", " ", "|"]).join(rng.choices(items, k=rng.randrange(3)))
        column = Column(name="x", role="multi_hot", separator=rng.choice("|, "), nulls=("0", "{}"))
        assert_read_alike(column, opening + inner + closing)


@pytest.mark.parametrize("separator", ["|", ",", " ", "+"])
@pytest.mark.parametrize("odd", [" 7", "7 ", "+7", "7.0", "7.5E1", "7E-1", "7\t", "7\xa0", "NA"])
def test_one_odd_id_is_noticed_wherever_it_stands_in_a_long_bag(odd, separator):
    """A bag's bytes are checked many at a time, and the last few by themselves."""
    column = Column(name="x", role="multi_hot", separator=separator)
    for place in range(100):
        bag = separator.join(["12"] * place + [odd] + ["12"] * (99 - place))
        expected = outcome(lambda bag=bag: [TYPES["multi_hot"].read_one(column, bag)])
        assert outcome(lambda bag=bag: read_as_request(column, [bag])) == expected


@pytest.mark.parametrize(
    ("role", "cells"),
    [
        ("dense", [1, -2.5, None, float("nan"), 2**63]),
        (
            "categorical",
            ["a-b", "4e0c7a1b-7e12", "1.2.3", "12e4", "", None, -70_000, 2**64 - 1, 7.0, "z" * 70_000],
        ),
        ("multi_hot", [["a", 1, None] * 30_000, "a|b||c", None, [], 5]),
    ],
)
def test_plain_values_never_leave_the_compiled_check(role, cells, monkeypatch):
    column = Column(name="x", role=role)
    monkeypatch.delattr(requests, "_checked")
    assert read_as_request(column, cells) == [TYPES[role].read_one(column, cell) for cell in cells]


def test_the_padding_of_one_bag_sends_no_other_column_out_of_the_compiled_check(monkeypatch):
    columns = [Column(name=role, role=role) for role in ("dense", "categorical", "multi_hot")]
    columns.append(Column(name="padded", role="multi_hot", nulls=("0",)))
    reader = requests.RequestReader(columns, columns, [])
    monkeypatch.delattr(requests, "_checked")
    record = {"dense": 0, "categorical": 0, "multi_hot": [0], "padded": [10]}
    assert reader.read(reader.select([record])).nulls.tolist() == [0] * 4


@pytest.mark.parametrize("bag", [["a"] * (MAX_BAG_LENGTH + 1), "a|" * MAX_BAG_LENGTH], ids=["list", "text"])
def test_a_bag_past_the_limit_is_refused(bag):
    with pytest.raises(InputError, match=r"row 2, column x: .* more than 100,000 ids"):
        read_as_request(Column(name="x", role="multi_hot"), [[], bag])
