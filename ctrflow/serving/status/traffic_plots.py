"""The status page's five plots: traffic, errors, latency, scores and live AUC."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from ctrflow.serving.observability.traffic import OK, Answer, Counts, milliseconds
from ctrflow.serving.status.exchange import Span
from ctrflow.serving.status.facts import Facts
from ctrflow.serving.status.plots import Label, Plot, Series

_VERSION_COLOURS = ("blue", "orange", "green", "purple")
_ERROR_COLOURS = ("red", "orange", "purple")  # for the commonest causes. The others are grey
_NO_REQUESTS = "No request was answered in this time."


def make_plots(facts: Facts, span: Span, intervals: Mapping[int, Counts]) -> list[Plot]:
    """Makes the plots from the counts of each of the span's intervals, by their starts."""
    registered = facts.registered
    moves = [move for move in registered.moves if move.changes_champion] if registered else []
    changes = {move.time.timestamp(): f"v{move.version}" for move in moves}
    plot = partial(Plot, span=span, now=facts.now.timestamp(), changes=changes)
    answered: dict[int, float] = {
        start: count for start, counts in intervals.items() if (count := counts.answers[Answer(OK)])
    }
    failed: dict[int, float] = {
        start: count for start, counts in intervals.items() if (count := counts.errors.total())
    }
    latencies = [
        Series(
            title, colour, {t: ms for t, counts in intervals.items() if (ms := counts.latency_ms(quantile))}
        )
        for title, colour, quantile in (("median", "blue", 0.5), ("99th percentile", "orange", 0.99))
    ]
    scores, aucs = defaultdict[str, dict[int, float]](dict), defaultdict[str, dict[int, float]](dict)
    for start, counts in intervals.items():
        for version, rows in counts.scored_rows.items():
            scores[version][start] = counts.score_sums[version] / rows
    live_auc = registered.live_auc if registered else None
    for point in live_auc.points if live_auc else ():
        aucs[str(point.version)][point.time // span.step * span.step] = point.auc
    test_auc = None
    if live_auc and live_auc.points and live_auc.test_auc:
        test_auc = Label(live_auc.test_auc, f"version {live_auc.points[-1].version} on its test rows")
    return [
        plot(
            f"Requests in each {span.step_title}",
            [Series("answered", "blue", answered), Series("failed", "red", failed)],
            write=short_count,
            if_empty="There was no request in this time.",
            has_bars=True,
        ),
        plot(
            f"Errors in each {span.step_title}",
            _by_cause(intervals),
            write=short_count,
            if_empty="No request failed in this time.",
            has_bars=True,
        ),
        plot("Latency", latencies, write=milliseconds, if_empty=_NO_REQUESTS),
        plot("Mean score", _by_version(scores), write="{:.3g}".format, if_empty=_NO_REQUESTS),
        plot(
            "Live AUC",
            _by_version(aucs),
            write="{:.3f}".format,
            if_empty="The monitor measured no AUC in this time. It needs monitor.labels, or new data files.",
            reference=test_auc,
            starts_at_zero=False,
            joins_gaps=True,
        ),
    ]


def _by_cause(intervals: Mapping[int, Counts]) -> list[Series]:
    commonest = Counts.total(intervals.values()).errors.most_common(len(_ERROR_COLOURS))
    series = {
        cause: Series(str(cause), colour, {})
        for (cause, _), colour in zip(commonest, _ERROR_COLOURS, strict=False)
    }
    others = Series("other causes", "grey", {})
    for start, counts in intervals.items():
        for cause, count in counts.errors.items():
            values = series.get(cause, others).values
            values[start] = values.get(start, 0) + count
    return [*series.values(), others]


def _by_version(values: Mapping[str, dict[int, float]]) -> list[Series]:
    """A version has the same colour in each plot. A folder's version is a digest, in hexadecimal."""
    return [
        Series(f"version {version}", _VERSION_COLOURS[(int(version, 16) - 1) % len(_VERSION_COLOURS)], own)
        for version, own in values.items()
    ]


def short_count(value: float) -> str:
    """Writes a count with three digits, such as 8.61M."""
    for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{float(f'{value / size:.3g}'):g}{unit}"
    return f"{value:.0f}"
