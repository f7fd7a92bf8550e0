"""The result of an A/B test, and its words for the terminal, the reports and the status page."""

from datetime import datetime
from typing import Literal, NamedTuple

from ctrflow.config.operations import AbMetric
from ctrflow.records import Record
from ctrflow.wording import period

Role = Literal["champion", "challenger"]
Outcome = Literal["too early", "undecided", "challenger won", "champion won", "split is off"]
METRIC_NAMES: dict[AbMetric, str] = {"click_rate": "click rate", "logloss": "log loss"}


class Arm(Record):
    """The labelled rows of the users who were drawn for one version."""

    version: int
    users: int
    rows: int
    logged_rows: int  # with a label or not
    click_rate: float | None  # None without rows, as is the log loss
    logloss: float | None


class Difference(Record):
    """The challenger's figure minus the champion's, with a 95% interval that holds at all looks at once."""

    value: float
    low: float
    high: float
    better: Role | None  # the arm that is shown to be better, if the interval leaves out zero


class Line(NamedTuple):
    """One line of a result's table, as text."""

    title: str
    champion: str
    challenger: str
    difference: str = ""
    interval: str = ""


class AbTest(Record):
    """How the two arms of a canary compare. `str` words the outcome as a clause."""

    outcome: Outcome
    metric: AbMetric  # the figure that decides the outcome
    champion: Arm
    challenger: Arm
    click_rate: Difference | None  # None until there are enough users and clicks, as is the log loss
    logloss: Difference | None
    percent: float  # of the routing keys that were to be drawn for the challenger
    unit: Literal["users", "requests"]  # what was drawn. Requests without a routing key are drawn one by one
    start: datetime  # of the first labelled row
    end: datetime  # of the last
    days: int  # the UTC days that have a labelled row
    fallback_rows: int  # the challenger's rows, with a label or not, that the champion had to answer
    last_fallback: datetime | None

    @property
    def is_decided(self) -> bool:
        """Whether the outcome calls for a decision: one arm has won, or the test is broken."""
        return self.outcome not in ("too early", "undecided")

    @property
    def may_be_lost_labels(self) -> bool:
        """Whether one arm has won by no more than the arms differ in the share of their rows with a label.

        An arm that loses a tenth of its non-clicks seems to have a click rate that is a tenth higher.
        """
        found, base = getattr(self, self.metric), getattr(self.champion, self.metric)
        if not (found and found.better):
            return False
        less, more = sorted(arm.rows / arm.logged_rows for arm in (self.champion, self.challenger))
        return bool((more / less - 1) * base > min(abs(found.low), abs(found.high)))

    @property
    def heads(self) -> Line:
        """The headings of `lines`."""
        versions = f"Champion ({self.champion.version})", f"Challenger ({self.challenger.version})"
        return Line("Arm", *versions, "Difference", "95% interval")

    @property
    def lines(self) -> list[Line]:
        """The table of both arms' figures."""
        arms = self.champion, self.challenger
        return [
            Line(self.unit.capitalize(), *(f"{arm.users:,}" for arm in arms)),
            Line("Logged rows", *(f"{arm.logged_rows:,}" for arm in arms)),
            Line("Labelled rows", *(f"{arm.rows:,}" for arm in arms)),
            *map(self.line, METRIC_NAMES),
        ]

    def line(self, metric: AbMetric) -> Line:
        """Returns the table's line for one figure."""
        cells = [_figure(metric, getattr(arm, metric)) for arm in (self.champion, self.challenger)]
        if found := getattr(self, metric):
            # "+0.8%" could be read as a relative change, so click rates differ by percentage points.
            scale, digits, unit = (100, 3, " points") if metric == "click_rate" else (1, 5, "")
            value, low, high = (f"{scale * n:+.{digits}f}" for n in (found.value, found.low, found.high))
            cells += [value + unit, f"{low} to {high}{unit}"]
        return Line(METRIC_NAMES[metric].capitalize(), *cells)

    @property
    def setting(self) -> str:
        """A clause that says which traffic the figures are of."""
        text = f"the {METRIC_NAMES[self.metric]} decides. "
        text += f"The canary was set to {self.percent:g}% of {self.unit}, {period(self.start, self.end)}"
        if self.fallback_rows:
            text += (
                f". The champion had to answer {self.fallback_rows:,} of the challenger's rows, which still "
                "count for the challenger"
            )
        return text

    def __str__(self) -> str:
        ours, theirs = (f"version {arm.version}" for arm in (self.challenger, self.champion))
        name, share = (
            METRIC_NAMES[self.metric],
            self.challenger.users / (self.challenger.users + self.champion.users),
        )
        doubt = " (but lost labels may explain that: the arms differ in their share of labelled rows)"
        return {
            "too early": (
                f"there are too few {self.unit}, clicks or non-clicks to compare {ours} with {theirs}"
            ),
            "undecided": f"neither {ours} nor {theirs} is shown to have the better {name} yet",
            "challenger won": f"{ours}, the challenger, has a better {name} than {theirs}",
            "champion won": f"{ours}, the challenger, has a worse {name} than {theirs}",
            "split is off": (
                f"{ours} has {share:.1%} of the {self.unit} with a label, but should have "
                f"{self.percent:g}%, so the arms cannot be compared. Look for labels or log files that one "
                "arm loses"
            ),
        }[self.outcome] + doubt * self.may_be_lost_labels


def _figure(metric: AbMetric, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.3%}" if metric == "click_rate" else f"{value:.5f}"
