"""A body that is read as a table gives what it gives as Python values: scores, errors and logged rows."""

import json
import random
from collections import Counter

import numpy as np
import pytest

from ctrflow.bundle.scoring import Bundle
from ctrflow.data.values.columns import Column
from ctrflow.data.values.packed_list import PackedList
from ctrflow.errors import InputError
from ctrflow.features.encoder.requests import RequestReader
from ctrflow.features.encoder.selecting import ColumnSelector, as_list
from ctrflow.serving.http.invocations import decode_invocation, decode_json, decode_table
from ctrflow.serving.http.json_tables import has_many_rows
from ctrflow.serving.observability.extra_columns import extra_columns
from tests.processes import call
from tests.serving.traffic import ROWS

EDGES = [2**bits + step for bits in (7, 8, 16, 32, 53, 63, 64) for step in (-1, 0, 1)] + [10**19, 2 * 10**19]
NUMBERS = [
    *(str(sign * edge) for edge in EDGES for sign in (1, -1)),
    *("0", "-0", "-0.0", "7", "7.0", "1e2", "1E+2", "2.5e-3", "0.30000000000000004", "null"),
    *("5e-324", "2.2250738585072011e-308", "1e-999", "9007199254740993.0", f"0.{'3' * 400}"),
]
TEXTS = [
    *map(json.dumps, ("007", "7", "", " a ", "null", "t1|t5", "é😀", 'a"],[{', "\\", "a" * 31, "b" * 32)),
    *('"é😀"', r'"\u0000\/"', '"a,b: ]}"', f'"{"c" * 300}"'),
]
ODD = [
    *("true", "false", "1e999", "-1e999", "9" * 400, "9" * 5000, f"{'9' * 30}.5", "NaN", "-Infinity"),
    *(r'"\ud800"', r'"\udc00\ud800"', '"\udce9"', '"\udced\udca0\udc80"', '"\n"', r'"\x"', "01", "1.", "+1"),
    *("{}", '{"city": 1}', "[[1]]", "[{}]", "[1,]", "[" * 199 + "]" * 199, "[" * 2000 + "]" * 2000),
]
NAMES = ['"other"', '"USER"', '"user"', r'"\u0075ser"', '"Time"', '"time"', '"a.b"', '""', '"é"', r'"\""']
OTHER_KEYS = [
    *('"params": {"top_k": 2}', '"params": {"top_k": 0}', '"top_k": 1', '"x": NaN', '"x": "\udce9"'),
    *(
        '"instances": [{"a": 1}]',
        '"dataframe_records": null',
        r'"dataframe_r\u0065cords": [{"a": 1}, {"a": 2}]',
    ),
    *('"dataframe_split": null', '"dataframe_split": {}', '"inputs": null', f'"x": {"[" * 201}{"]" * 201}'),
]


def random_body(rng):
    """Return a body that is mostly a plain table of the test model's columns, with a few oddities."""
    gap = rng.choice(["", " ", "\r\n\t "])

    def listed(parts, ends="[]"):
        return ends[0] + gap + f"{gap},{gap}".join(parts) + gap + ends[1]

    def spoilt(parts, additions, chance):
        parts = list(parts)
        while rng.random() < chance:
            at = rng.randrange(len(parts) + 1)
            parts[at : at + rng.randrange(2)] = rng.sample(additions, rng.randrange(2))
        return parts

    def cell(name):
        if rng.random() < 0.01:
            return rng.choice(ODD + TEXTS)
        if name in ('"tags"', '"other"') and rng.random() < 0.7:
            return listed(rng.choices(NUMBERS[-15:] + TEXTS, k=rng.randrange(4)))
        if name == '"price"':
            return rng.choice([rng.choice(NUMBERS), repr(rng.lognormvariate(0, 9))])
        return rng.choice(rng.choice([NUMBERS, TEXTS]))

    names = spoilt(rng.sample(['"price"', '"user"', '"city"', '"tags"'], 4), NAMES, 0.5)
    form = rng.choice(["dataframe_records", "instances", "dataframe_split", "dataframe_split"])
    rows = []
    for _ in range(rng.randrange(6)):
        own = spoilt(names, NAMES, 0.02)
        if (form == "dataframe_split") != (rng.random() < 0.01):
            rows.append(listed(map(cell, own)))
        else:
            rows.append(listed((f"{name}{gap}:{gap}{cell(name)}" for name in own), "{}"))
    given = listed(spoilt(rows, ["5", "[]", "{}", '"a"'], 0.03))
    if form == "dataframe_split":
        parts = [f'"columns":{listed(spoilt(names, ["1", *NAMES], 0.05))}', f'"data":{gap}{given}']
        given = listed(
            spoilt(rng.sample(parts, 2), ['"index": [0]', '"data": [[1]]', '"data": 1'], 0.1), "{}"
        )
    body = gap + listed(spoilt([f'"{form}":{gap}{given}'], OTHER_KEYS, 0.2), "{}") + gap
    return "".join(spoilt(body, [*'"\\,:[]{}0e-. \0', "\ufeff"], 0.1)).encode(errors="surrogateescape")


def outcome(function, *arguments):
    try:
        return repr(function(*arguments))  # which tells 1 from 1.0 and from True, and 0.0 from -0.0
    except InputError as error:
        return f"refused: {error.message('client')}"


def test_random_bodies_give_the_same_scores_errors_and_logged_columns(built):
    bundle, rng, seen = Bundle(built.bundle, threads=1), random.Random(0), Counter()
    with_optional = ColumnSelector([Column(name="user", role="categorical")], ["time", "a.b"])

    def scores(decode, body):
        request = decode(body)
        return request.top_k, bundle.score_rows(request.rows).tolist()

    def logged(decode, body):
        rows = decode(body).rows
        cells, count = with_optional.select(rows)
        return {name: as_list(cells[name]) for name in sorted(cells)}, extra_columns(rows, count, cells)

    for body in (random_body(rng) for _ in range(3000)):
        if outcome(decode_table, body) == "None":
            seen["no table"] += 1
            continue
        for use in (logged, scores):
            found = outcome(use, decode_table, body)
            assert found == outcome(use, decode_json, body), body
        seen["refused" if found.startswith("refused") else "scored"] += 1
    assert min(seen[kind] for kind in ("no table", "refused", "scored")) > 200, seen


def test_random_vectors_give_the_same_numbers_and_errors():
    columns, rng, seen = [Column(name="v", role="vector", length=2)], random.Random(0), Counter()
    reader, numbers = RequestReader(columns, columns, []), [*NUMBERS, "1e38", "1.00000001e38", "true", '"1"']

    def read(decode, body):
        return reader.read(reader.select(decode(body).rows)).vectors[0].to_pylist()

    for _ in range(500):
        lists = [f"[{','.join(rng.choices(numbers, k=rng.choice([0, 1, 3, *[2] * 30])))}]" for _ in range(9)]
        cells = rng.sample([*lists, "null", rng.choice(['"1|2"', "1"])], 3)
        body = '{"dataframe_split": {"columns": ["v"], "data": [[' + "],[".join(cells) + "]]}}"
        found = outcome(read, decode_table, body.encode())
        assert found == outcome(read, decode_json, body.encode()), body
        seen[found.startswith("refused")] += 1
    assert min(seen[True], seen[False]) > 100


def test_one_long_row_is_not_read_as_a_table():
    assert decode_invocation(json.dumps({"instances": [{"v": [0.5] * 9000}]}).encode()).rows == [
        {"v": [0.5] * 9000}
    ]


def test_floats_are_rounded_as_python_rounds_them():
    floats = np.random.default_rng(0).integers(0, 0x7FF << 52, 3000).view(np.float64).tolist()
    texts = [f"{value:.{digits}e}" for value in floats for digits in (0, 14, 16, 25)]
    body = f'{{"instances": [{{"a": [{",".join(texts)}]}}]}}'.encode()
    assert decode_table(body).rows["a"].tolist() == [list(map(float, texts))]


def test_only_a_column_with_an_escape_or_a_huge_integer_becomes_python_values():
    row = {"plain": "é", "id": 2**64 - 1, "bag": [-1, 0.5, None, "a"], "escape": "\n", "huge": 2**64}
    rows = decode_invocation(json.dumps({"instances": [row] * 500}, ensure_ascii=False).encode()).rows
    assert [name for name, cells in rows.items() if not isinstance(cells, PackedList)] == ["escape", "huge"]
    assert {name: as_list(cells) for name, cells in rows.items()} == {n: [v] * 500 for n, v in row.items()}


@pytest.mark.parametrize(
    ("row", "count", "message"),
    [([1], 100_001, "data has 100,001 rows"), ([[0] * 100], 50_001, "over 5,000,000 values")],
)
def test_a_table_keeps_to_the_limits(row, count, message):
    data = ",".join([json.dumps(row)] * count)
    with pytest.raises(InputError, match=message):
        decode_invocation(f'{{"dataframe_split": {{"columns": ["a"], "data": [{data}]}}}}'.encode())


def test_a_server_ranks_a_table_and_names_its_bad_row(server, model):
    url, rows = f"{server.url}/invocations", ROWS * 40
    assert has_many_rows(json.dumps(rows).encode())
    answer = call(url, {"dataframe_records": rows, "params": {"top_k": 3}})[1]
    expected = model.predict(rows)
    np.testing.assert_allclose(answer["predictions"], np.sort(expected)[:-4:-1], atol=1e-6)
    np.testing.assert_allclose(answer["predictions"], expected[answer["indices"]], atol=1e-6)
    answer = call(url, {"dataframe_records": [*rows, ROWS[0] | {"price": "12 EUR"}]})[1]
    assert 'row 801, column price: "12 EUR" is not a number' in answer["message"]
