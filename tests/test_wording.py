"""The words for shares, periods and the monitor's outcomes."""

from datetime import UTC, datetime, timedelta

import pytest

from ctrflow.serving.live.ingest import IngestResult
from ctrflow.tasks.monitor_result import MonitorResult
from ctrflow.wording import counted, percent, period
from tests.serving.status_scene import ab_test


def test_the_winner_of_an_ab_test_is_not_shown_with_the_losers_version():
    result = MonitorResult(name="ads", version=1, reason="it won", ab_test=ab_test(1, 3))
    assert result.headline == "challenger won (champion 1, challenger 3)"
    assert result.caption == "challenger won, champion 1, challenger 3"


@pytest.mark.parametrize(
    ("share", "text"),
    [(0, "0.0%"), (1 / 2504, "under 0.1%"), (0.25, "25.0%"), (0.9999, "over 99.9%"), (1, "100.0%")],
)
def test_a_share_is_never_rounded_to_none_or_all(share, text):
    assert percent(share) == text


def test_a_period_within_a_minute_is_a_moment():
    start = datetime(2024, 1, 31, 18, 5, tzinfo=UTC)
    assert period(start, start + timedelta(seconds=59)) == "at 2024-01-31 18:05 UTC"
    assert period(start, start + timedelta(seconds=60)) == "from 2024-01-31 18:05 to 18:06 UTC"


def test_a_number_agrees_with_its_words():
    assert [counted(n, "file") for n in (0, 1, 1200)] == ["0 files", "1 file", "1,200 files"]
    assert [counted(n, "row is", "rows are") for n in (1, 2)] == ["1 row is", "2 rows are"]


def test_ingest_counts_one_of_each_in_the_singular():
    fed = IngestResult(name="ads", files=1, rows=1, clicks=1, bad_rows=1, unfinished_files=0)
    assert str(fed) == "Fed 1 row and 1 click from 1 file to the store of ads. 1 bad row was set aside."
