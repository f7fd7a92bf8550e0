import gzip
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrflow import InputError
from ctrflow.data.columns import Column
from ctrflow.data.files import find_files, read_file

COLUMNS = [Column(name="price", role="dense"), Column(name="id", role="categorical")]
CLEAN = b"price,id\n1.5,007\n,b\n"
ROWS = [(1.5, "007"), (None, "b")]


def read(path, content=None, columns=COLUMNS):
    if content is not None:
        path.write_bytes(content)
    return [tuple(row.values()) for table in read_file(path, columns) for row in table.to_pylist()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.csv", CLEAN.rstrip()),
        ("a.csv", b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n")),
        ("a.csv", CLEAN.replace(b"\n", b"\r")),
        ("a.csv", CLEAN.replace(b",", b";")),
        ("a.csv", CLEAN.replace(b",", b" , ")),
        ("a.csv", CLEAN.replace(b"\n", b"\n\n")),
        ("a.csv", b'id,note,"price"\n"007","two\nlines, ""quoted""",1.5\nb,caf\xe9,\n'),
        ("a.tsv", b'price\tid\tx,y,z,w\n1.5\t007\t5" disk\n\tb\t\n'),
        ("a.tsv", b'price\tid\tx\n1.5\t007\t"Weird" Al\n\tb\t\n\n'),
        ("a.csv.gz", gzip.compress(CLEAN, mtime=0)),
    ],
)
def test_forms_of_one_file(tmp_path, name, content):
    assert read(tmp_path / name, content) == ROWS


def test_parquet(tmp_path):
    pq.write_table(pa.table({"id": ["007", "b"], "other": [1, 2], "price": [1.5, None]}), tmp_path / "a.pq")
    assert read(tmp_path / "a.pq") == ROWS


def test_in_one_column_an_empty_line_is_a_row(tmp_path):
    assert read(tmp_path / "a.csv", b"price\n1\n\n2\n", COLUMNS[:1]) == [(1,), (None,), (2,)]


@pytest.mark.parametrize("content", [b"price,id", b"price,id\n"])
def test_a_header_alone_has_no_rows(tmp_path, content):
    assert read(tmp_path / "a.csv", content) == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"", "has no header"),
        ("a.json", b"[" + b"1234" * 100_000 + b"]", "has no column"),
        ("a.csv", b'price,id,"two\nlines"\n1,a,b\n', "header must be one line"),
        ("a.tsv", b'price\tid\tx\n1\ta\t"Al\n2\tb\tx\n3\tc\t12"\n', "row 1: a quote"),
        ("a.csv", b"price;id\n12;a\n1.985;b\n", "row 2, column price: in a file with semicolons"),
        ("a.csv", b"Price,id\n1,a\n", 'has no column "price". Did you mean "Price"?'),
        ("a.csv", b"price,id,id\n1,a,b\n", 'more than one column named "id"'),
        ("a.csv", CLEAN + b"3\n", 'row 3: "3" has 1 cells, but the header has 2'),
        ("a.csv", CLEAN + b"3,a,b\n", "row 3"),
        ("a.csv", CLEAN + b'3,"open\n4,swallowed\n', "row 3: a quote is not closed"),
        ("a.csv", CLEAN + b'3,"open\n4,"swallowed\n5,c\n', "row 3: a quote is not closed"),
        ("a.csv", CLEAN + b"3,caf\xe9\n", "row 3, column id"),
        ("a.csv", CLEAN + b"1,a\n" * 1_200_000 + b"x,a\n", 'row 1200003, column price: "x" is not a number'),
        ("a.csv", CLEAN + b"1," + b"a" * 9_000_000, "row 3: the row is over the limit"),
        ("a.csv", CLEAN.decode().encode("utf-16"), "neither UTF-8 text nor Parquet"),
        ("a.csv.gz", gzip.compress(CLEAN * 1000, mtime=0)[:-20], "damaged or cut short"),
        ("a.parquet", b"PAR1 and no footer", "damaged or cut short"),
        ("absent.csv", None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{re.escape(message)}"):
        read(tmp_path / name, content)


@pytest.mark.parametrize("pattern", ["logs", "logs/*", "logs/**/day*.csv", "{base}/logs"])
def test_files_come_in_natural_order_without_bookkeeping(tmp_path, pattern):
    base = tmp_path / "odd [name]"
    (base / "logs/_temporary").mkdir(parents=True)
    for name in ("day10.csv", "day2.csv", "_SUCCESS", ".day2.csv.crc", "_temporary/day3.csv"):
        (base / "logs" / name).touch()
    assert [path.name for path in find_files(pattern.format(base=base), base)] == ["day2.csv", "day10.csv"]


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "clicks.csv").touch()
    with pytest.raises(InputError, match=r'No data file is at .*click\.csv.*Did you mean "clicks\.csv"'):
        find_files("click.csv", tmp_path)
