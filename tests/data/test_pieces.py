"""A large file that is read in pieces gives what it gives whole: the same rows, bad rows and errors."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrflow import InputError
from ctrflow.config.data import DataConfig, FileFormat
from ctrflow.data.readers import pieces
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.readers.text import read_lines
from ctrflow.data.sources import row_estimate
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting import reading
from ctrflow.data.splitting.assignment import PARTS
from ctrflow.data.splitting.stage import SplitSummary, read_part, split_data
from ctrflow.data.values.columns import Column
from ctrflow.data.values.quarantine import QUARANTINE

COLUMNS = [Column(name="user", role="categorical"), Column(name="x", role="dense")]
NAMES = ["time", "y", "user", "x"]
SIZE = 500  # which gives text pieces of about a hundred rows


def cells(count=1000):
    rng = np.random.default_rng(0)
    return [[1_700_000_000 + rng.integers(10**5), n % 2, f"ü{n % 17}", n / 8] for n in range(count)]


def text(rows, separator="\t", end="\n", top=None):
    lines = [separator.join(map(str, row)) for row in (*([NAMES] if top is None else top), *rows)]
    return end.join(lines).encode(errors="surrogateescape")


def changed(changes):
    rows = cells()
    for number, row in changes.items():
        rows[number] = row
    return rows


def count_pieces(path, **form):
    return len(RawFile(DataFile(str(path)), FileFormat(**form), NAMES).pieces(SIZE))


@pytest.fixture
def outcome(tmp_path, monkeypatch):
    """Returns all that a split of the file `log` gives, in pieces or whole, or its error."""
    monkeypatch.setattr(pieces, "_SCANNED_BYTES", 97)

    def split(excerpt_bytes, **settings):
        monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path / f"home-{excerpt_bytes}"))
        monkeypatch.setattr(reading, "EXCERPT_BYTES", excerpt_bytes)
        try:
            folder = split_data(
                Source.open(DataConfig(path="log", label="y", time="time", **settings), tmp_path), COLUMNS
            )
        except InputError as error:
            return str(error)
        rows = [row for table in read_part(folder, *PARTS) for row in table.to_pylist()]
        bad = sorted(
            map(json.loads, (folder / QUARANTINE).read_text().splitlines()), key=lambda row: row["row"]
        )
        return rows, bad, SplitSummary.read(folder)

    def both(**settings):
        in_pieces = split(SIZE, **settings)
        assert in_pieces == split(1 << 30, **settings)
        return in_pieces

    return both


@pytest.mark.parametrize(
    ("content", "form"),
    [
        (text(cells()), {}),
        (text(cells(), ",", "\r\n") + b"\r\n", {}),
        (text(cells(), "::", top=[]), {"columns": NAMES, "separator": "::"}),
        (b"\xef\xbb\xbf" + text(cells(), top=[["Clicks of May"], NAMES]), {}),
        (text(cells(), top=[["a"], ["b"], NAMES]), {"skip_rows": 2}),
        (text([*cells()[:300], [], [], NAMES, *cells()[300:]]), {}),
    ],
    ids=["tsv", "windows", "headerless", "title", "skipped", "joined"],
)
def test_text_gives_the_same_rows(tmp_path, outcome, content, form):
    (tmp_path / "log").write_bytes(content)
    assert count_pieces(tmp_path / "log", **form) > 5
    assert len(outcome(**form)[0]) == 1000


def test_earlier_rows_allow_a_piece_its_blank_lines(tmp_path, outcome, monkeypatch):
    monkeypatch.setattr("ctrflow.data.readers.text.MAX_EMPTY_LINES", 200)
    (tmp_path / "log").write_bytes(text([*cells(), *[[""] * 4] * 1500]))
    assert len(outcome()[0]) == 1000


def test_bad_rows_keep_their_numbers(tmp_path, outcome):
    (tmp_path / "log").write_bytes(text(changed({3: [], 420: [1, 2], 777: [1_700_000_000, 1, "u", "oops"]})))
    assert [row["row"] for row in outcome(max_bad_rows=2)[1]] == [421, 778]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (changed({777: [1_700_000_000, 1, "u", "oops"]}), "row 778, column x"),
        (changed({777: [1_700_000_000, 1, "\udcff", 1]}), "line 779: the text is not UTF-8"),
        (
            [
                [*row[:1], row[1] or -(n > 900), *row[2:]]
                for n, row in enumerate(cells())
                if not 600 < n < 900
            ],
            "both -1 and 0",
        ),
        ([[row[0], row[1] or -(n < 850), *row[2:]] for n, row in enumerate(cells())], "row 1, column y"),
    ],
    ids=["value", "encoding", "labels", "labels in one piece"],
)
def test_errors_are_those_of_the_whole_file(tmp_path, outcome, rows, message):
    (tmp_path / "log").write_bytes(text(rows))
    assert count_pieces(tmp_path / "log") > 5
    assert message in outcome()


@pytest.mark.parametrize(
    ("content", "form"),
    [
        (text(changed({900: [1_700_000_000, 1, '"a\nb"', 1]})), {}),
        (text(changed({900: [1_700_000_000, 1, "a", "1,5"]})), {}),
        (text(changed({900: ["1700000000\t1\ta\t1\r1700000001", 1, "a", 1]})), {}),
        (text(cells(), ";"), {}),
        (text(cells()).decode().encode("utf-16"), {"encoding": "utf-16"}),
        (pa.compress(text(cells()), "gzip", asbytes=True), {}),
    ],
    ids=["quote", "comma", "return", "semicolons", "utf-16", "gzip"],
)
def test_text_whose_lines_may_depend_on_earlier_ones_is_read_whole(tmp_path, content, form):
    (tmp_path / "log").write_bytes(content)
    assert count_pieces(tmp_path / "log", **form) == 0


@pytest.mark.parametrize("group_rows", [7, 400])
def test_parquet_gives_the_same_rows(tmp_path, outcome, group_rows):
    rows = changed({777: [1_700_000_000, 2, "u", 1]})
    pq.write_table(pa.table(list(map(list, zip(*rows, strict=True))), NAMES), tmp_path / "log", group_rows)
    assert count_pieces(tmp_path / "log") > 2
    found, bad, _ = outcome(max_bad_rows=1)
    assert (len(found), [row["row"] for row in bad]) == (999, [778])


@pytest.mark.parametrize("form", ["text", "gzip", "parquet", "arrow"])
def test_the_rows_of_all_files_are_estimated_early(tmp_path, monkeypatch, form):
    monkeypatch.setattr(row_estimate, "MIN_BYTES", 0)
    files, table = [], pa.table(list(map(list, zip(*cells(5000), strict=True))), NAMES)
    for number in range(4):
        files.append(DataFile(str(path := tmp_path / str(number))))
        if form == "parquet":
            pq.write_table(table, path)
        elif form == "arrow":
            with pa.ipc.new_file(str(path), table.schema) as writer:
                writer.write_table(table)
        else:
            path.write_bytes(pa.compress(text(cells(5000)), "gzip") if form == "gzip" else text(cells(5000)))
    estimate = row_estimate.RowEstimate(row_estimate.file_sizes(files))
    assert estimate.add(files[0], 5000) == (None if form == "arrow" else pytest.approx(20_000, rel=0.01))
    assert estimate.add(files[1], 10) == pytest.approx(20_000, rel=0.01)


def test_a_late_column_does_not_make_each_run_open_every_file(tmp_path, monkeypatch):
    for number in range(30):
        names = NAMES if number > 26 else NAMES[:3]
        rows = [[time, y, f"{user}-{number}", x][: len(names)] for time, y, user, x in cells(40)]
        (tmp_path / f"{number}.tsv").write_bytes(text(rows, top=[names]))
    opened, real = [], RawFile.__init__
    monkeypatch.setattr(
        RawFile, "__init__", lambda self, file, *rest: opened.append(file) or real(self, file, *rest)
    )
    monkeypatch.setattr(reading, "EXCERPT_BYTES", SIZE)
    folder = split_data(Source.open(DataConfig(path="*.tsv", label="y", time="time"), tmp_path), COLUMNS)
    assert sum(rows[COLUMNS[1].key].null_count for rows in read_part(folder, *PARTS)) == 27 * 40
    assert len(opened) <= 3 * 30


@pytest.mark.parametrize(
    ("limit", "message"), [(0, "row 5, column x"), (1, "first is .*row 5,.* last is .*row 61")]
)
def test_the_first_bad_row_is_named_though_a_later_batch_is_malformed(tmp_path, monkeypatch, limit, message):
    monkeypatch.setattr(read_lines, "__defaults__", (500, None, 0, None))
    (tmp_path / "log").write_bytes(text(changed({4: [1_700_000_000, 1, "u", "oops"], 60: [1, 2]})))
    with pytest.raises(InputError, match=message):
        split_data(Source.open(DataConfig(path="log", label="y", max_bad_rows=limit), tmp_path), COLUMNS)
