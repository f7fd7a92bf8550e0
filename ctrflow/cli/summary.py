"""Showing the results of flows, and a model's versions, as text for a terminal."""

from __future__ import annotations

import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ctrflow.wording import aligned, log_time, moment, sentence, short_path, titled

if TYPE_CHECKING:
    from ctrflow.evaluation.ab_test.result import AbTest
    from ctrflow.evaluation.gate.verdict import Check
    from ctrflow.registry.entries import Version
    from ctrflow.serving.status.monitor_notes import AbTestNote
    from ctrflow.tasks.monitor_result import MonitorResult
    from ctrflow.tasks.results import Result, RunResult
    from ctrflow.tasks.training_summary import TrainingSummary

WIDTH, MIN_WRAP = 120, 24  # a line's width without a terminal, and a wrapped column's least width
GATE_OUTCOMES = {
    "promoted": "promoted",
    "waiting": "passed, and waiting for approval",
    "unchanged": "unchanged",
    "rejected": "not promoted (rejected)",
    "inconclusive": "not promoted (inconclusive)",
}


def of_result(result: Result) -> str:
    """Returns a flow's result as text: its reason, and the main figures that the reason lacks.

    `--json` and the run's report have the other figures.
    """
    from ctrflow.tasks.monitor_result import MonitorResult
    from ctrflow.tasks.results import RunResult, ScoreResult

    if isinstance(result, RunResult):
        return of_run(result)
    if isinstance(result, MonitorResult) and result.drift_reason:
        return _of_monitor(result)
    text = f"\n{result.name}: {result.headline}. {result.sentence}"
    if isinstance(result, ScoreResult) and result.rows:
        text += f"\nThe mean score is {result.mean_score:.4g}."
    return text


def _of_monitor(result: MonitorResult) -> str:
    """Returns the monitor's verdict, with a titled paragraph for each thing that it checked."""
    lines = [_wrapped(titled([(title, "")]), text) for title, text in result.lines()]
    arms = ["", _of_arms(result.ab_test)] if result.ab_test else []
    return "\n".join(["", f"{result.name}: {result.headline}", *lines, *arms])


def of_run(result: RunResult) -> str:
    """Returns the summary of a run that registered a version, with a titled line for each subject."""
    lines = [
        ("Model", f"{result.name}, version {result.version}, trained on {result.trained_on}"),
        *[("Continues", f"version {result.continues}")] * bool(result.continues),
        *(
            ("" if number else "Tuned", f"{key}: {value}")
            for number, (key, value) in enumerate(result.tuned.items())
        ),
        *result.lines(),
        *_gate(result),
    ]
    return _with_folders(lines, result)


def of_fit(result: TrainingSummary) -> str:
    """Returns the summary of `ctrflow fit`, which is that of a run without the registry's lines."""
    return _with_folders(
        [("Model", f"{result.name}, trained on {result.trained_on}"), *result.lines()], result
    )


def _with_folders(lines: list[tuple[str, str]], result: TrainingSummary) -> str:
    folders = {"Profile": result.profile, "Plots": result.plots, "Bundle": result.bundle}
    return "\n" + titled([*lines, *((title, short_path(path)) for title, path in folders.items())])


def _gate(result: RunResult) -> Iterator[tuple[str, str]]:
    yield "Gate", f"{GATE_OUTCOMES[result.outcome]}: {result.reason}"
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


def next_steps(demo: Path) -> str:
    """Returns the commands to try after the demo, whose files are in the folder `demo`."""
    from ctrflow.cli.demo import CONFIG, REQUEST, SAMPLE

    ctrflow = _program("ctrflow")
    request = short_path(demo / REQUEST)
    steps = [
        f"{ctrflow} predict movielens {short_path(demo / SAMPLE)}",
        f"{ctrflow} serve movielens   # then, in another terminal:",
        f"curl 127.0.0.1:8000/invocations -H 'Content-Type: application/json' -d @{request}",
        f"{ctrflow} run {short_path(demo / CONFIG)}   # after editing it, to send a challenger",
        f"{ctrflow} status movielens",
        f"{ctrflow} up {short_path(demo / CONFIG)}   # the Prefect and MLflow dashboards, and the server",
    ]
    return "\nTry next:" + "".join(f"\n  {step}" for step in steps)


def of_versions(name: str, champion: int | None, challenger: int | None, versions: list[Version]) -> str:
    """Returns the table of `ctrflow status`, in which * marks the champion and + the challenger."""
    trained = {version.version: version.trained_through for version in versions}
    lines = [
        (f"{name}: the champion is version {champion}" if champion else f"{name} has no champion")
        + (f"; the challenger is version {challenger}" if challenger else ""),
        *(
            f"The {role} was trained through {log_time(through)}."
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
    test = note.test
    outcome = _wrapped("", f"{title}, as of {moment(note.time)}: {test.outcome}. {sentence(str(test))}")
    return f"{outcome}\n{_of_arms(test)}"


def _of_arms(test: AbTest) -> str:
    table = [f"  {line}" for line in aligned([test.heads, *test.lines])]
    return "\n".join([*table, _wrapped("", sentence(test.setting))])


def _wrapped(start: str, text: str) -> str:
    """Wraps `text` in a column to the right of `start`. Paths and names stay whole, so they can be copied."""
    room = max(shutil.get_terminal_size((WIDTH, 0)).columns - len(start), MIN_WRAP)
    lines = textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
    return start + f"\n{'':{len(start)}}".join(lines)


def _program(name: str) -> str:
    """Returns how to call a program from this shell, in which the virtual environment may not be active."""
    installed = Path(sys.executable).with_name(name)
    return name if shutil.which(name) == str(installed) or not installed.exists() else short_path(installed)
