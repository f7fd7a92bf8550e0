"""The words for shares, periods and the monitor's outcomes."""

from datetime import UTC, datetime, timedelta

import pytest

from ctrflow.tasks.monitor_result import MonitorResult
from ctrflow.wording import percent, period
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
