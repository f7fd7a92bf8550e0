"""What the monitor notes on a registered model, for the status page and `ctrflow status`."""

from datetime import datetime, timedelta
from itertools import groupby
from typing import ClassVar, NamedTuple

from ctrflow.evaluation.ab_test.result import AbTest, Outcome
from ctrflow.registry.notes import Note, ShortText

# The live AUC keeps one point of each hour for a day, and one of each eight hours for a month. With one more
# for each change of the champion, that would outgrow a tag, so the oldest beyond `MAX_POINTS` go too.
RECENT, KEPT = timedelta(days=1), timedelta(days=31)
RECENT_STEP, OLD_STEP = 3600, 8 * 3600  # seconds
MAX_POINTS = 150


class MonitorNote(Note):
    """The drift that the monitor's latest comparison found."""

    KEY: ClassVar[str] = "monitor"

    time: datetime
    version: int  # the champion's
    drift: ShortText | None  # a clause that says what has drifted, if anything has
    link: str  # the run's page in Prefect's dashboard


class AucPoint(NamedTuple):
    """One measurement of the champion's AUC on recent traffic."""

    time: int  # of the monitor's run, in seconds since 1970
    version: int
    auc: float


class LiveAuc(Note):
    """The champions' AUC on recent traffic, over the last month."""

    KEY: ClassVar[str] = "live_auc"

    points: tuple[AucPoint, ...] = ()  # oldest first
    test_auc: float | None = None  # of the newest point's version, on its test rows
    window: str = ""  # a digest of the newest measurement, which repeats until new labels come

    def with_point(self, point: AucPoint, test_auc: float | None, window: str) -> "LiveAuc":
        """Returns the note with one more point. Of points that are close in time, the newest stays."""

        def slot(old: AucPoint) -> tuple[int, int]:
            is_recent = point.time - old.time < RECENT.total_seconds()
            return old.version, old.time // (RECENT_STEP if is_recent else OLD_STEP)

        kept = [old for old in (*self.points, point) if point.time - old.time < KEPT.total_seconds()]
        thinned = [list(close)[-1] for _, close in groupby(kept, slot)]
        return LiveAuc(points=tuple(thinned[-MAX_POINTS:]), test_auc=test_auc, window=window)


class AbTestNote(Note):
    """The latest result of the model's latest A/B test. It stays after the test has ended."""

    KEY: ClassVar[str] = "ab_test"

    time: datetime  # when the monitor measured it
    test: AbTest
    refusal: ShortText | None = None  # why `ab_test.promote` did not promote a challenger that has won
    announced: tuple[Outcome, ...] = ()  # the outcomes of this test that have had their event

    def is_running(self, champion: int | None, challenger: int | None) -> bool:
        """Whether the test's two versions still have their aliases."""
        return (self.test.champion.version, self.test.challenger.version) == (champion, challenger)
