import csv
import gzip
import io
import json
import lzma
import re
import tarfile
import zlib
from datetime import UTC, datetime
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather, orc

from ctrflow import InputError
from ctrflow.config.data import FileFormat
from ctrflow.data.readers import delimited, text
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.values.columns import Column
from ctrflow.data.values.quarantine import Quarantine

COLUMNS = [Column(name="price", role="dense"), Column(name="id", role="categorical")]
LABEL = Column(name="y", role="label")
CLEAN = "price,id,x\n1234.5,007,1\n,café,2\n".encode()
ROWS = [(1234.5, "007"), (None, "café")]
JSON = b'{"price": 1234.5, "id": "007"}\n{"id": "caf\\u00e9"}\n'


def read(path, content=None, wanted=COLUMNS, quarantine=None, **form):
    if content is not None:
        path.write_bytes(content)
    file = RawFile(DataFile(str(path)), FileFormat(**form), [column.name for column in wanted], "label")
    return [tuple(row.values()) for table, _ in file.read(wanted, quarantine) for row in table.to_pylist()]


def parquet(table):
    pq.write_table(pa.table(table), buffer := io.BytesIO())
    return buffer.getvalue()


def written(write, **options):
    write(pa.table({"price": [1234.5, None], "id": ["007", "café"]}), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def write_stream(table, out):
    with pa.ipc.new_stream(out, table.schema) as stream:
        stream.write(table)


FORMS = {
    "clean": CLEAN,
    "no last line end": CLEAN.rstrip(),
    "mark and CRLF": b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
    "CR": CLEAN.replace(b"\n", b"\r"),
    **{f"separator {s}": CLEAN.replace(b",", s) for s in (b";", b"\t", b"|", b"::", b"\x01", b" , ")},
    "empty rows": CLEAN.replace(b"\n", b"\n\n  \n,,\n"),
    "title": b"Clicks, by id\nExported on,2024-01-31\n,,\n\n" + CLEAN,
    "Excel's separator line": b"sep=;\n" + CLEAN.replace(b",", b";"),
    "header case": CLEAN.replace(b"price,id", b"PRICE ,Id"),
    "header again": CLEAN.replace(b"1\n", b"1\n\xef\xbb\xbfPrice,id,x\n"),
    "rows end with a separator": CLEAN.replace(b"1\n", b"1,\n").replace(b"2\n", b"2,\n"),
    "decimal comma": "price;id\n1.234,5;007\nN/A;café\n".encode(),
    "quoted decimal comma": 'price,id\n"1\xa0234,5",007\n,café\n'.encode(),
    "thousands comma": 'price,id\n"1,234.5",007\n,café\n'.encode(),
    "padded quotes": 'price, id\n1234.5, "007"\n, "café" \n'.encode(),
    "quoted lines": 'id,note,"price"\n"007","two\nlines, ""quoted""",1234.5\ncafé,,\n'.encode(),
    "stray quotes": 'price\tid\tx,y,z,w\n1234.5\t007\t5" disk\n\tcafé\t"Weird" Al\n'.encode(),
    "gzip": gzip.compress(CLEAN[:20]) + gzip.compress(CLEAN[20:]),
    "zstd": pa.compress(CLEAN, "zstd", asbytes=True),
    "JSON Lines": JSON,
    "JSON Lines, untidy": b"\xef\xbb\xbf\n"
    + JSON.replace(b"1234.5", b'"1234.5"').replace(b'{"id', b'\r\n{"ID'),
    "JSON Lines, gzip": gzip.compress(JSON),
    "Parquet": (PARQUET := parquet({"ID": ["007", "café"], "other": [1, 2], "price": [1234.5, None]})),
    "Parquet, gzip": gzip.compress(PARQUET),
    "ORC": (ORC := written(orc.write_table, compression="snappy")),
    "Arrow file": (ARROW := written(feather.write_feather, chunksize=1)),
    "Arrow stream": written(write_stream),
    "a header that starts as ORC does": b"ORCID," + CLEAN.replace(b"\n", b"\n,")[:-1],
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_file(tmp_path, form):
    assert read(tmp_path / "data", FORMS[form]) == ROWS


@pytest.mark.parametrize(
    ("content", "form"),
    [
        ("1234.5::007\n::café\n", {"columns": ["price", "id"]}),
        ("|1x3 a title\n1234.5, 007, a\n, café, b\n", {"columns": ["price", "id", "x"]}),
        ("1234.5,007\n,café\n", {"columns": ["label", "price", "id"]}),
        (CLEAN.decode(), {"columns": ["id", "price"]}),
        ("cost,key\n1234.5,007\n,café\n", {"columns": ["price", "id"], "skip_rows": 1}),
        ("price~id\n1234.5~007\n~café\n", {"separator": "~"}),
        ("1,2,3\n" + CLEAN.decode(), {"skip_rows": 1}),
    ],
)
def test_forms_that_a_setting_describes(tmp_path, content, form):
    assert read(tmp_path / "data", content.encode(), **form) == ROWS


def test_criteos_layout_with_and_without_its_label(tmp_path):
    row = "\t".join(["", *map(str, range(2, 14)), *(f"{n:08x}" for n in range(1, 26)), ""])
    columns = [
        Column(name=name, role="dense" if "I" in name else "categorical")
        for name in ("I1", "I13", "C1", "C26")
    ]
    for content in (f"{row}\n", f"1\t{row}\n"):
        assert read(tmp_path / "a", content.encode(), columns, format="criteo") == [
            (None, 13, "00000001", None)
        ]


@pytest.mark.parametrize(
    ("content", "form", "expected"),
    [
        ("price;id\n1.985;a\n0.5;a", {}, [1.985, 0.5]),
        ("price;id\n1.985;a\n0,5;a", {}, [1985, 0.5]),
        ("price;id\n1,985;a\n0,5;a", {}, [1.985, 0.5]),
        ("price;id\n1.985;a", {"decimal": ","}, [1985]),
        ("price;id\n1.985;a", {"decimal": "."}, [1.985]),
        ("price\tid\n1.985\ta", {}, [1.985]),
        ('price,id\n"1,985",a', {"decimal": "."}, [1985]),
        ('price,id\n"1.985",a', {"decimal": ","}, [1985]),
        ("price;id\n1.985;1,5\n0.5;a", {}, [1.985, 0.5]),
    ],
)
def test_what_decides_the_decimal_mark(tmp_path, content, form, expected):
    assert [price for price, _ in read(tmp_path / "a.csv", content.encode(), **form)] == expected


@pytest.mark.parametrize(
    ("content", "form", "message"),
    [
        ("1.985\ta\n" * 50 + "1,5\ta", {}, "not clear whether"),
        ("1.985\t" + "a" * 4_000_000 + "\n" + "1\ta\n" * 100_000 + "1.234,5\ta", {}, "not clear whether"),
        ("1.985\ta\n1,5\ta", {"decimal": "."}, 'row 2, column price: "1,5" is not a number'),
        ("1.985\ta\n1.5\ta", {"decimal": ","}, "have a decimal point"),
    ],
    ids=range(4),
)
def test_one_odd_cell_never_changes_the_meaning_of_others(tmp_path, content, form, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.tsv", f"price\tid\n{content}".encode(), **form)


def test_ids_lose_a_decimal_comma_only_where_it_is_one(tmp_path):
    assert read(tmp_path / "a.csv", b"price;id\n1,5;3,0\n2,5;") == [(1.5, "3"), (2.5, None)]
    assert read(tmp_path / "a.csv", b"price;id\n1,5;3,0\n2,5;3,1") == [(1.5, "3,0"), (2.5, "3,1")]
    assert read(tmp_path / "a.csv", b"price;id\n1;337540,0\n2;") == [(1, "337540"), (2, None)]
    assert read(tmp_path / "a.csv", b"price;id\n1.5;3,0") == [(1.5, "3,0")]


@pytest.mark.parametrize(
    ("city", "encoding"), [("Москва", "cp1251"), ("Łomża", "cp1250"), ("Nîmes", "latin-1")]
)
@pytest.mark.parametrize("rows_before", [0, 200_000])
def test_an_encoding_other_than_utf8_must_be_named(tmp_path, city, encoding, rows_before):
    content = ("price,id\n" + "1,abcdefghijklmnopqrstuvwxyz\n" * rows_before + f"2,{city}\n").encode(encoding)
    with pytest.raises(InputError, match=rf"line {rows_before + 2}: the text is not UTF-8.*data\.encoding"):
        read(tmp_path / "a.csv", content, quarantine=Quarantine(9))
    rows = read(tmp_path / "a.csv", content, encoding=encoding)
    assert (len(rows), rows[-1]) == (rows_before + 1, (2, city))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("content", [CLEAN, JSON], ids=["CSV", "JSON"])
def test_wide_encodings_must_be_named_too(tmp_path, encoding, content):
    with pytest.raises(InputError, match=r"is not UTF-8.*data\.encoding"):
        read(tmp_path / "a", content.decode().encode(encoding))
    assert read(tmp_path / "a", encoding=encoding) == ROWS


def test_a_setting_is_obeyed_even_where_another_would_fit(tmp_path):
    assert read(tmp_path / "a.csv", CLEAN, encoding="latin-1")[1] == (None, "cafÃ©")
    assert read(tmp_path / "a.csv", b'price,id\n1,"a"\n', quoting="none") == [(1, '"a"')]
    assert read(tmp_path / "a.csv", b'price,id\n1,"a\\\\b"\n', quoting="backslash") == [(1, "a\\b")]
    for form in ({"separator": ";"}, {"skip_rows": 1}, {"encoding": "utf-16"}):
        with pytest.raises(InputError, match='begins with "price,id,x'):
            read(tmp_path / "a.csv", CLEAN, **form)


@pytest.mark.parametrize(
    ("separator", "cells", "values"),
    [
        (",", [r'"TV 55\" black"', r'"a \"b\", c\\d"', r"C:\e"], ['TV 55" black', r'a "b", c\d', r"C:\e"]),
        (",", [r'"say \""', '"two\nlines"', r"\N"], ['say "', "two\nlines", None]),
        ("\t", [r'"[\"a7\",\"c2\"]"'], ['["a7","c2"]']),
        (",", [r'"C:\"', r'"a\""b"', r'"\\host"'], ["C:\\", r"a\"b", r"\\host"]),
        (
            "\t",
            ['"Solo"', '"Nimbus" Deluxe', '"open', 'shut"'],
            ['"Solo"', '"Nimbus" Deluxe', '"open', 'shut"'],
        ),
        ("\t", ['"Solo"', '"a ""b"""'], ["Solo", 'a "b"']),
        (",", ['"a,b"', '"Nimbus" Deluxe', '"c,d"', '5" disk'], ["a,b", '"Nimbus" Deluxe', "c,d", '5" disk']),
        (",", ['"u1"', '"u2"', '55" TV'], ["u1", "u2", '55" TV']),
        ("\t", ['"u1"'] * 20 + ['55" TV'], ["u1"] * 20 + ['55" TV']),
        ("\t", ['55" TV', '32" TV', '"a\tb"'], ['55" TV', '32" TV', "a\tb"]),
        (",", ['"one\nsays \\"hi\\" ok"'], ['one\nsays "hi" ok']),
        ("\x01", ["p|q"], ["p|q"]),
        ("::", ['"a::b"', "c:d"], ["a::b", "c:d"]),
        (" ", ['"a b"', '"c"'], ["a b", "c"]),
    ],
)
def test_each_way_of_quoting_gives_what_was_written(tmp_path, separator, cells, values):
    content = "".join(f"1{separator}{cell}\n" for cell in cells)
    for header, form in ((f"price{separator}id\n", {}), ("", {"columns": ["price", "id"]})):
        assert [id for _, id in read(tmp_path / "a", (header + content).encode(), **form)] == values


def test_quoting_that_shows_late_is_followed_unless_it_changes_earlier_rows(tmp_path):
    filler = ("1\t" + "a" * 1000 + "\n") * 5000
    content = 'price\tid\n1\t"a b"\n' + filler + '2\t"5\\" disk"\n'
    assert read(tmp_path / "a", content.encode())[::5001] == [(1, "a b"), (2, '5" disk')]
    content = 'price\tid\n1\t"Solo"\n' + filler + '2\t"Nimbus" Deluxe\n'
    with pytest.raises(InputError, match=r"Set data\.quoting"):
        read(tmp_path / "a", content.encode())
    assert read(tmp_path / "a", quoting="none")[::5001] == [(1, '"Solo"'), (2, '"Nimbus" Deluxe')]


def test_a_header_is_told_from_a_row(tmp_path):
    assert read(tmp_path / "a", "price,größe,id\n1,2,a\n".encode() * 2) == [(1, "a")] * 2
    assert read(tmp_path / "a", b"1,a\n2,id\n", COLUMNS[1:], columns=["price", "id"]) == [("a",), ("id",)]
    assert read(tmp_path / "a", b'id\n"x\ny"\nx\ty\n', COLUMNS[1:]) == [("x\ny",), ("x\ty",)]
    assert read(tmp_path / "a", b'price\tid\t"size\n1\ta\t2\n', quoting="none") == [(1, "a")]
    assert read(tmp_path / "a", b'price,"5\\", wide",id\n1,2,a\n', quoting="backslash") == [(1, "a")]


def test_hives_arrays_are_bags(tmp_path):
    bag = [Column(name="tags", role="multi_hot")]
    content = b"price\x01tags\n" + b"1\x01a\x02b\x02c\x02d\n" * 20 + b"2\x01\\N\n"
    assert read(tmp_path / "000000_0", content, bag)[-2:] == [(["a", "b", "c", "d"],), ([],)]


@pytest.mark.parametrize(
    "encodings",
    [
        {"id": "DELTA_BYTE_ARRAY", "price": "BYTE_STREAM_SPLIT", "y": "DELTA_BINARY_PACKED"},
        {"id": "DELTA_LENGTH_BYTE_ARRAY", "price": "PLAIN", "y": "BYTE_STREAM_SPLIT"},
    ],
)
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_every_parquet_encoding(tmp_path, encodings, version):
    table = pa.table({"price": [1234.5, None], "id": ["007", "café"], "y": [1, 0]})
    options = {"use_dictionary": False, "column_encoding": encodings, "data_page_version": version}
    pq.write_table(table, tmp_path / "a", **options)
    assert read(tmp_path / "a", None, [*COLUMNS, LABEL]) == [(*ROWS[0], 1), (*ROWS[1], 0)]


def test_sparks_timestamps_keep_their_year(tmp_path):
    times = [datetime(9999, 12, 31, tzinfo=UTC), datetime(1500, 1, 1, tzinfo=UTC)]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"until": times}), tmp_path / "a", **options)
    assert read(tmp_path / "a", None, [Column(name="until", role="calendar")]) == [
        (time.timestamp(),) for time in times
    ]


@pytest.mark.parametrize("write", [orc.write_table, feather.write_feather, write_stream])
def test_orc_and_arrow_have_nested_columns_and_bags(tmp_path, write):
    with (tmp_path / "a").open("wb") as out:
        write(pa.table({"x": [1, 2], "user": [{"id": 7, "age": 3}, None], "tags": [[1, 2], None]}), out)
    wanted = [Column(name="user.id", role="categorical"), Column(name="tags", role="multi_hot")]
    assert read(tmp_path / "a", None, wanted) == [("7", ["1", "2"]), (None, [])]


def test_columns_names_those_of_hives_orc_files_and_no_others(tmp_path):
    orc.write_table(pa.table({"_col0": [1234.5, None], "_col1": ["007", "café"]}), tmp_path / "a")
    assert read(tmp_path / "a", columns=["price", "id"]) == ROWS
    assert read(tmp_path / "a", ORC, columns=["id", "price"]) == ROWS


def archive(mode):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode=mode) as tar:
        (member := tarfile.TarInfo("a.csv")).size = len(CLEAN)
        tar.addfile(member, io.BytesIO(CLEAN))
    return out.getvalue()


@pytest.mark.parametrize(
    ("content", "start"),
    [
        (archive("w:gz"), "a.csv"),
        (zlib.compress(CLEAN), "x"),
        (lzma.compress(CLEAN), ""),
        (b"PK\x03\x04\x14\0", "PK"),
        (b'[{"price": 1, "id": 2}]', "[{"),
        (b'[\n  {\n    "price": 1,\n    "id": 2\n  }\n]', "["),
        (b"<rows>\n<row a='1' b='2'/>\n</rows>", "<rows>"),
        (b"1 3:1 10:1 21:0.5\n0 4:1 10:1\n", "1 3:1"),
        (b"price   id\n  1.5  007\n", "price   id"),
        (b"1,a\n2,b\n", "1,a"),
    ],
    ids=range(10),
)
def test_any_other_format_gets_the_one_message(tmp_path, content, start):
    with pytest.raises(
        InputError, match=rf'begins with "{re.escape(start)}.*formats are Parquet, ORC.*data\.columns'
    ):
        read(tmp_path / "a", content)


def test_json_keeps_large_ids_and_both_formats_name_nested_columns(tmp_path):
    ids = [2**53, 2**53 + 1, None, 2**64 + 1]
    content = "".join(json.dumps({"user": {"id": id}, "price": 1}) + "\n" for id in ids).encode()
    nested = [Column(name="user.id", role="categorical")]
    assert read(tmp_path / "a", content, nested) == [(id and str(id),) for id in ids]
    assert read(tmp_path / "a", parquet({"user": [{"id": 7, "age": 3}, None]}), nested) == [("7",), (None,)]


def test_folders_named_for_a_value_give_columns(tmp_path):
    for folder, expected in (("id=New%20York", "New York"), ("id=__HIVE_DEFAULT_PARTITION__", None)):
        (tmp_path / folder).mkdir()
        assert read(tmp_path / folder / "a.parquet", parquet({"price": [1, 2]})) == [
            (1, expected),
            (2, expected),
        ]


def test_a_row_of_empty_cells_is_a_row_only_where_all_may_be_null(tmp_path):
    assert read(tmp_path / "a.csv", b"price\n1\n\n2\n", COLUMNS[:1]) == [(1,), (None,), (2,)]
    assert read(tmp_path / "a.csv", b"price,id\n1,a\n,\n\n") == [(1, "a"), (None, None)]
    assert read(tmp_path / "a.csv", b"price,y\n1,-1\n,\n2,1\n", [COLUMNS[0], LABEL]) == [(1, 0), (2, 1)]


@pytest.mark.parametrize("content", [b"price,id", b"price,id\n"])
def test_a_header_alone_has_no_rows(tmp_path, content):
    assert read(tmp_path / "a.csv", content) == []


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(*[st.text('ab,;|"\n é', max_size=6).map(lambda s: f"<{s}>")] * 3), min_size=1, max_size=9
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(4, 200),
)
def test_what_csv_writes_comes_back_wherever_the_blocks_end(
    tmp_path_factory, rows, separator, end, quoting, size
):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator=end, quoting=quoting).writerows(
        [("a", "b", "c"), *rows]
    )
    columns = [Column(name=name, role="categorical") for name in "abc"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "read_lines", partial(text.read_lines, size=size))
        assert read(tmp_path_factory.getbasetemp() / "a.csv", out.getvalue().encode(), columns) == rows


@settings(max_examples=150)
@given(st.lists(st.tuples(*[st.text('ab,"\\\n', max_size=5).map(lambda s: f"<{s}>")] * 2), max_size=6))
def test_what_spark_writes_comes_back(tmp_path_factory, rows):
    def written(cell):
        return '"' + re.sub(r'(["\\])', r"\\\1", cell) + '"' if re.search('[,"\n]', cell) else cell

    rows = [*rows, ('5" disk', "a")]
    content = "".join(",".join(map(written, row)) + "\n" for row in [("a", "b"), *rows])
    columns = [Column(name=name, role="categorical") for name in "ab"]
    assert read(tmp_path_factory.getbasetemp() / "a.csv", content.encode(), columns) == rows


def test_an_open_quote_costs_only_its_own_row(tmp_path):
    quarantine = Quarantine(9)
    rows = read(tmp_path / "a.csv", b'price,id\n1,"a\n2,b\n3,"c"\n4,"d\n5,e\n', quarantine=quarantine)
    assert (rows, quarantine.rows) == ([(2, "b"), (3, "c"), (5, "e")], 2)


SHORT = b"price,id\n1.5,007\n,b\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no header"),
        (
            b"7,a\n" + SHORT,
            "line 1 looks like a row, but the header is on line 2. Move the header up, or set data.skip",
        ),
        (b'price,id,"two\nlines"\n1,a,b\n', "header must be one line"),
        (b'price\tid\tx\n1\ta\t"Al\n2\tb\tx\n3\tc\t12"\n', "row 1: a quote"),
        (b"price;id\n12;a\n1.985;b\n", 'row 2, column price: with "1.985", it is not clear whether'),
        (b'price,id\n"1,985",b\n', "Set data.decimal"),
        (b"prize,id\n1,a\n", 'has no column "price". Did you mean "prize"?'),
        (b"price,id,id\n1,a,b\n", 'more than one column named "id"'),
        (b"price,id" + b",x" * 30_000 + b"\n", "30,002 columns, and the limit is 20,000"),
        (SHORT + b"ID,price\nb,3\n", "row 3: this is the header again, in another order"),
        (SHORT + b"3\n", 'row 3: "3" has 1 cell, but there are 2 columns'),
        (SHORT + b"\n3,a,b\n", "row 4"),
        (SHORT + b'3,"open\n', "row 3: a quote is not closed"),
        (SHORT + b'3,"open\n4,"swallowed\n5,c\n', "row 3: a quote is not closed"),
        (SHORT + b"1,a\n" * 1_200_000 + b"x,a\n", 'row 1200003, column price: "x" is not a number'),
        (SHORT + b"1," + b"a" * 9_000_000, "line 4: the row is over the limit"),
        (b"a" * 9_000_000, "line 1: the row is over the limit"),
        (JSON + b'{"id": 1,}\n', "row 3: this is not a JSON object"),
        (JSON + b'{"id": {"a": 1}}\n', "row 3, column id"),
        (JSON + b'{"id": ' + b"[" * 100_000 + b"\n", "row 3: this is not a JSON object"),
        (b'{"price": 1}\n', 'has no column "id"'),
        (ARROW[:-20], "damaged or cut short"),
        (ORC[:-40], "damaged or cut short"),
        (gzip.compress(SHORT * 1000)[:-20], "damaged or cut short"),
        (b"PAR1 and no footer", "damaged or cut short"),
        (parquet({"price": [[1]], "id": [1]}), "column price: this holds list"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"clicks\.dat.*{re.escape(message)}"):
        read(tmp_path / "clicks.dat", content)


WHOLE_FILES = {
    "csv": (SHORT + b"3,abc\n", 5),
    "quoted csv": (SHORT + b'3,"abc"\n', 3),
    "csv with a cell of two lines": (SHORT + b'3,"a\nbc"\n', 5),
    "csv with a number last": (b"id,price\na,1\nb,1e-05\n", 3),
    "csv of many batches": (SHORT + b"1,a\n" * 1_200_000 + b"3,abc\n", 5),
    "half a character": (SHORT + "3,café\n".encode(), 2),
    "json lines": (JSON, 5),
    "one line of json": (b'{"price": 1, "id": "a"}\n', 5),
    "gzip": (gzip.compress(SHORT * 1000), 20),
    "parquet": (parquet({"price": [1.0], "id": ["a"]}), 20),
    "arrow": (ARROW, 20),
    "orc": (ORC, 40),
}


@pytest.mark.parametrize("kind", WHOLE_FILES)
def test_a_file_that_was_cut_short_is_to_be_copied_again(tmp_path, kind):
    whole, lost = WHOLE_FILES[kind]
    with pytest.raises(
        InputError, match=r"(?s)clicks\.dat.*cut short.*whole file again, or move it"
    ) as caught:
        read(tmp_path / "clicks.dat", whole[:-lost])
    assert "move it" not in caught.value.message("flags")
    assert read(tmp_path / "clicks.dat", whole)


def test_utf_16_that_ends_in_half_a_character_was_cut_short(tmp_path):
    with pytest.raises(InputError, match=r"middle of a character\..*whole file again"):
        read(tmp_path / "clicks.dat", SHORT.decode().encode("utf-16")[:-3], encoding="utf-16")


@pytest.mark.parametrize(
    "content", [SHORT + b"3\n", SHORT + b"3\n4,a", JSON + b'{"id": \n', JSON + b'{"id": \n{"id": 1}']
)
def test_only_a_last_row_without_a_line_end_counts_as_cut_short(tmp_path, content):
    with pytest.raises(InputError, match="row 3") as caught:
        read(tmp_path / "clicks.dat", content)
    assert "cut short" not in str(caught.value)
