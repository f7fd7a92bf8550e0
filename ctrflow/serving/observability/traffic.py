"""What a model's servers did in a stretch of time: requests, errors by cause, latency and scores."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from ctrflow.records import Record
from ctrflow.wording import counted, percent, period

OK = 200
MIN_ERRORS = 5  # fewer errors than this are no finding, whatever their share
BINS_PER_DOUBLING = 4  # of the latency's histogram, so a quantile is off by 9% at most
_MEANINGS = {
    400: "bad request",
    401: "missing or wrong token",
    403: "foreign Host or Origin",
    404: "unknown model or version",
    408: "body too slow",
    413: "body too large",
    415: "unsupported body",
    499: "cancelled, or past its deadline",
    500: "server fault",
    503: "overloaded or not ready",
}


class Answer(NamedTuple):
    """How a request ended. gRPC's codes are under HTTP's numbers."""

    status: int
    detail: str = ""  # may name one of the model's columns, but never holds what a client sent

    def __str__(self) -> str:
        detail = self.detail or "the body's form, or another fault" * (self.status == 400)
        return f"{self.status} {_MEANINGS[self.status]}" + f": {detail}" * bool(detail)


def latency_bin(seconds: float) -> int:
    """Returns the bin of the latency's histogram that this time falls into."""
    return round(BINS_PER_DOUBLING * math.log2(seconds + 1e-9))


@dataclass
class Counts:
    """The counts of one stretch of time. Those of several stretches or servers add up."""

    answers: Counter[Answer] = field(default_factory=Counter)
    latencies: Counter[int] = field(default_factory=Counter)  # the answered requests in each `latency_bin`
    scored_rows: Counter[str] = field(default_factory=Counter)  # by version
    score_sums: dict[str, float] = field(default_factory=dict)  # of the main task, by version

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        """Adds up the counts of several stretches."""
        total = cls()
        for part in parts:
            total.answers.update(part.answers)
            total.latencies.update(part.latencies)
            for version, rows in part.scored_rows.items():
                total.add_scores(version, rows, part.score_sums[version])
        return total

    def add_scores(self, version: str, rows: int, score_sum: float) -> None:
        """Counts `rows` scores of one version, which add up to `score_sum`."""
        self.scored_rows[version] += rows
        self.score_sums[version] = self.score_sums.get(version, 0) + score_sum

    @property
    def errors(self) -> Counter[Answer]:
        """The requests that got no scores, by cause."""
        return Counter({answer: count for answer, count in self.answers.items() if answer.status != OK})

    def latency_ms(self, quantile: float) -> float | None:
        """Returns a quantile of the answered requests' latency, or None if no request was answered."""
        left = quantile * self.latencies.total()
        for number, count in sorted(self.latencies.items()):
            if (left := left - count) <= 0:
                return float(1000 * 2 ** (number / BINS_PER_DOUBLING))
        return None


class ErrorCause(Record):
    """The requests that failed for one cause."""

    status: int
    cause: str
    requests: int


class Traffic(Record):
    """The summary of a stretch of time. `str` words it as a clause."""

    start: datetime
    end: datetime
    requests: int
    errors: int
    error_rate: float
    causes: tuple[ErrorCause, ...]  # the commonest first
    median_ms: float | None  # the latency of the answered requests
    p99_ms: float | None

    @classmethod
    def of(cls, counts: Counts, start: datetime, end: datetime) -> "Traffic":
        """Sums up the `counts` of the time from `start` to `end`."""
        requests, errors = counts.answers.total(), counts.errors
        return cls(
            start=start,
            end=end,
            requests=requests,
            errors=errors.total(),
            error_rate=errors.total() / max(requests, 1),
            causes=tuple(
                ErrorCause(status=answer.status, cause=str(answer), requests=count)
                for answer, count in errors.most_common()
            ),
            median_ms=counts.latency_ms(0.5),
            p99_ms=counts.latency_ms(0.99),
        )

    def has_too_many_errors(self, limit: float) -> bool:
        """Whether more than the share `limit` of the requests failed, and more than a few."""
        return self.errors >= MIN_ERRORS and self.error_rate > limit

    @property
    def error_summary(self) -> str:
        """A clause that says how many requests failed, and how many of them for the commonest cause."""
        requests = counted(self.requests, "request")
        if not self.errors:
            return f"none of {requests} failed" if self.requests > 1 else "the only request was answered"
        failed = f"{self.errors:,} of {requests} failed ({percent(self.error_rate)})"
        first, *others = self.causes
        if not others:
            return f"{failed}, {'all ' * (self.errors > 1)}with {first.cause}"
        rest = f"{self.errors - first.requests:,} with {'other causes' if others[1:] else others[0].cause}"
        return f"{failed}: {first.requests:,} with {first.cause}, and {rest}"

    def __str__(self) -> str:
        if not self.requests:
            return f"{period(self.start, self.end)}, there was no request"
        text = f"{period(self.start, self.end)}, {self.error_summary}"
        if self.median_ms and self.p99_ms:
            text += (
                f". The median latency was {milliseconds(self.median_ms)}, and the 99th percentile "
                f"{milliseconds(self.p99_ms)}"
            )
        return text


def milliseconds(value: float) -> str:
    """Writes a latency with its unit, and with no more digits than the histogram has."""
    return f"{float(f'{value:.2g}'):,g} ms"
