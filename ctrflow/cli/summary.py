"""Showing the results of flows, and a model's versions, as text for a terminal."""

from __future__ import annotations

import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from ctrflow.errors import MAX_NAME, quote
from ctrflow.wording import moment, sentence

if TYPE_CHECKING:
    from ctrflow.evaluation.ab_test.result import AbTest
    from ctrflow.evaluation.gate.verdict import Check
    from ctrflow.evaluation.metrics.slices import ColumnSlices
    from ctrflow.registry.entries import Version
    from ctrflow.serving.status.monitor_notes import AbTestNote
    from ctrflow.tasks.results import Result, RunResult

MIN_CLASS_ROWS = 30  # a slice with fewer rows of a class is too noisy to be named the weakest
WIDTH, MIN_WRAP = 120, 24  # a line's width without a terminal, and a wrapped column's least width


def of_result(result: Result) -> str:
    """Returns a flow's result as text: its reason, and the main figures that the reason lacks.

    `--json` and the run's report have the other figures.
    """
    from ctrflow.tasks.monitor_result import MonitorResult
    from ctrflow.tasks.results import RunResult, ScoreResult

    if isinstance(result, RunResult):
        return of_run(result)
    text = f"\n{result.name}: {result.headline}. {result.sentence}"
    if isinstance(result, ScoreResult) and result.rows:
        text += f"\nThe mean score is {result.mean_score:.4g}."
    if isinstance(result, MonitorResult) and (drift := result.drift) and drift.auc:
        before = f", and was {drift.baseline_auc.value:.4f} on its test rows" if drift.baseline_auc else ""
        text += f"\nThe champion's AUC is {drift.auc.value:.4f} on {drift.auc.rows:,} labelled rows{before}."
        for label, auc in drift.other_aucs.items():
            text += f"\nIts AUC for {quote(label)} is {auc.value:.4f} on {auc.rows:,} rows."
    if isinstance(result, MonitorResult) and result.ab_test:
        text += f"\n\n{_of_arms(result.ab_test)}"
    return text


def of_run(result: RunResult) -> str:
    """Returns the summary of a run that registered a version, with a titled line for each subject."""
    rows, through = result.rows, result.trained_through
    lines = [
        ("Model", f"{result.name}, version {result.version}, trained on {result.trained_on}"),
        *[("Continues", f"version {result.continues}")] * bool(result.continues),
        *(
            ("" if number else "Tuned", f"{key}: {value}")
            for number, (key, value) in enumerate(result.tuned.items())
        ),
        ("Rows", f"{rows.train:,} train, {rows.validation:,} validation, {rows.test:,} test"),
        *([] if through is None else [("", f"trained through {_time(through)}")]),
        *(
            [("Withheld", f"{result.withheld_rows:,} rows, whose clicks may still come")]
            * bool(result.withheld_rows)
        ),
        *(
            ("" if number else "Clicks", f"{quote(label)}: {counts}")
            for number, (label, counts) in enumerate(result.events.items())
        ),
        *(
            [("Bad rows", f"{result.bad_rows:,}, listed in {_short(result.quarantine)}")]
            if result.quarantine
            else []
        ),
        *_evaluation(result),
        *(("Cache", f"{cache.name} is {cache.verdict}") for cache in result.cache),
        *(("Cache", reads.verdict) for reads in result.host_reads),
        *_gate(result),
        ("Profile", _short(result.profile)),
        ("Plots", _short(result.plots)),
        ("Bundle", _short(result.bundle)),
    ]
    return "".join(f"\n{title:<9} {text}" for title, text in lines)


def _evaluation(result: RunResult) -> Iterator[tuple[str, str]]:
    test, weighted = result.metrics, f", weighted by {quote(result.weight)}" if result.weight else ""
    yield "Test", f"AUC {test.auc:.4f}, log loss {test.logloss:.4f}, PR-AUC {test.pr_auc:.4f}{weighted}"
    calibration = f"{test.calibration_error:.2g}, predicted / observed {test.predicted_over_observed:.3f}"
    yield "", f"normalised entropy {test.normalized_entropy:.4f}, calibration error {calibration}"
    for number, (label, metrics) in enumerate(result.tasks.items()):
        ratio = metrics.predicted_over_observed
        figures = f"AUC {metrics.auc:.4f}, log loss {metrics.logloss:.4f}, predicted / observed {ratio:.3f}"
        yield "" if number else "Tasks", f"{quote(label)}: {figures}"
    if users := result.users:
        auc = "no AUC" if users.auc is None else f"AUC {users.auc:.4f}"
        yield "Per user", f"{auc}: {users.judged_users:,} of {users.users:,} users have rows of both classes"
    if (ranking := result.ranking) and ranking.auc is not None:
        figures = f"AUC {ranking.auc:.4f}, NDCG {ranking.ndcg:.4f}, MRR {ranking.mrr:.4f}"
        yield "Ranking", f"{figures}, within {ranking.judged_groups:,} values of {quote(ranking.column)}"
    for number, column in enumerate(result.slices):
        yield "" if number else "Slices", f"{quote(column.column)}: {_weakest(column)}"
    if result.importance:
        for number, entry in enumerate(result.importance.columns[:3]):
            rise = f"log loss {entry.logloss_rise:+.2g} when shuffled"
            yield "" if number else "Relies on", f"{quote(entry.column, MAX_NAME)}: {rise}"


def _gate(result: RunResult) -> Iterator[tuple[str, str]]:
    yield "Gate", f"{'promoted' if result.promoted else f'not promoted ({result.outcome})'}: {result.reason}"
    if result.is_judged_again:
        yield "", f"version {result.version} is not new, and was judged before"
    if result.checks:
        yield "Checks", of_checks(result.checks, list(result.tasks))
    champion = f"version {result.champion}" if result.champion else "none"
    yield (
        "Champion",
        champion + (f"; the challenger is version {result.challenger}" if result.challenger else ""),
    )


def of_checks(checks: Sequence[Check], labels: Sequence[str]) -> str:
    """Lists the gate's checks by their status. A check that all `labels` agree on is named once."""

    def title(check: Check) -> str:
        statuses = [other.status for other in checks if other.name == check.name]
        if statuses == [check.status] * len(labels):
            return check.name
        return check.title if check.task or len(statuses) == 1 else f"{check.name} of {labels[0]}"

    return "; ".join(
        f"{status}: {', '.join(titles)}"
        for status in ("failed", "inconclusive", "passed", "skipped")
        if (titles := dict.fromkeys(title(check) for check in checks if check.status == status))
    )


def _weakest(column: ColumnSlices) -> str:
    """Says how many slices a column has, and which of the larger slices has the lowest AUC."""
    judged = [piece for piece in column.slices if piece.auc is not None]
    notes = [f"{len(column.slices)} in all"]
    if large := [piece for piece in judged if min(piece.clicks, piece.rows - piece.clicks) >= MIN_CLASS_ROWS]:
        low = min(large, key=lambda piece: piece.auc or 0)
        notes.append(f"weakest of the larger: {low.label}, AUC {low.auc:.4f} on {low.rows:,} rows")
    if len(judged) < len(column.slices):
        notes.append(f"{len(column.slices) - len(judged)} of one class, with no AUC")
    return "; ".join(notes)


def next_steps(demo: Path) -> str:
    """Returns the commands to try after the demo, whose files are in the folder `demo`."""
    from ctrflow.cli.demo import CONFIG, REQUEST, SAMPLE

    ctrflow = _program("ctrflow")
    steps = [
        f"{ctrflow} predict movielens {_short(demo / SAMPLE)}",
        f"{ctrflow} serve movielens   # then, in another terminal:",
        f"curl 127.0.0.1:8000/invocations -H 'Content-Type: application/json' -d @{_short(demo / REQUEST)}",
        f"{ctrflow} run {_short(demo / CONFIG)}   # after editing it, to send a challenger",
        f"{ctrflow} status movielens",
        f"{ctrflow} up {_short(demo / CONFIG)}   # the Prefect and MLflow dashboards, and the server",
    ]
    return "\nTry next:" + "".join(f"\n  {step}" for step in steps)


def of_versions(name: str, champion: int | None, challenger: int | None, versions: list[Version]) -> str:
    """Returns the table of `ctrflow status`, in which * marks the champion and + the challenger."""
    trained = {version.version: version.trained_through for version in versions}
    lines = [
        (f"{name}: the champion is version {champion}" if champion else f"{name} has no champion")
        + (f"; the challenger is version {challenger}" if challenger else ""),
        *(
            f"The {role} was trained through {_time(through)}."
            for role, number in (("champion", champion), ("challenger", challenger))
            if number and (through := trained.get(number)) is not None
        ),
        f"  {'version':<8} {'created (UTC)':<17} {'AUC':<7} {'log loss':<9} reason",
    ]
    for version in versions:
        auc, logloss = ("-" if value is None else f"{value:.4f}" for value in (version.auc, version.logloss))
        mark = {challenger: "+", champion: "*"}.get(version.version, " ")
        reason = "[withdrawn] " * version.withdrawn + (version.reason or "not judged")
        start = f"{mark} {version.version:<8} {version.created:%Y-%m-%d %H:%M}  {auc:<7} {logloss:<9} "
        lines.append(_wrapped(start, reason))
    if len(versions) > 1:
        note = (
            "Each AUC and log loss is on that version's own test rows, so they do not rank the versions. "
            "The gate compares two versions on the same rows."
        )
        lines += ["", _wrapped("", note)]
    return "\n".join(lines)


def of_ab_test(note: AbTestNote, is_running: bool) -> str:
    """Returns the latest A/B test as `ctrflow status` shows it."""
    title = "A/B test" if is_running else "The last A/B test, which has ended"
    outcome = _wrapped("", f"{title}, as of {moment(note.time)}: {note.test}.")
    return f"{outcome}\n{_of_arms(note.test)}"


def _of_arms(test: AbTest) -> str:
    lines = [test.heads, *test.lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    return "\n".join([*table, _wrapped("", sentence(test.setting))])


def _time(time: float | datetime) -> str:
    return moment(time) if isinstance(time, datetime) else f"the time {time:.15g}"


def _wrapped(start: str, text: str) -> str:
    """Wraps `text` in a column to the right of `start`. Paths and names stay whole, so they can be copied."""
    room = max(shutil.get_terminal_size((WIDTH, 0)).columns - len(start), MIN_WRAP)
    lines = textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
    return start + f"\n{'':{len(start)}}".join(lines)


def _program(name: str) -> str:
    """Returns how to call a program from this shell, in which the virtual environment may not be active."""
    installed = Path(sys.executable).with_name(name)
    return name if shutil.which(name) == str(installed) or not installed.exists() else _short(installed)


def _short(path: Path) -> str:
    """Returns a path as one would type it in a shell: quoted, and relative if it is under this folder."""
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))
