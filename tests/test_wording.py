"""How numbers and times are worded in messages."""

from datetime import UTC, datetime

from ctrflow.serving.live.ingest import IngestResult
from ctrflow.wording import counted, period


def test_a_number_agrees_with_its_words():
    assert [counted(n, "file") for n in (0, 1, 1200)] == ["0 files", "1 file", "1,200 files"]
    assert [counted(n, "row is", "rows are") for n in (1, 2)] == ["1 row is", "2 rows are"]


def test_ingest_counts_one_of_each_in_the_singular():
    fed = IngestResult(name="ads", files=1, rows=1, clicks=1, bad_rows=1, unfinished_files=0)
    assert str(fed) == "Fed 1 row and 1 click from 1 file to the store of ads. 1 bad row was set aside."


def test_a_period_within_one_minute_is_a_moment():
    start = datetime(2024, 5, 6, 7, 8, 9, tzinfo=UTC)
    assert period(start, start.replace(second=50)) == "at 2024-05-06 07:08 UTC"
    assert period(start, start.replace(minute=9)) == "from 2024-05-06 07:08 to 07:09 UTC"
