"""The monitor's task, and the reading of recent traffic, which the cache refresh shares."""

import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from ctrflow.bundle.format.signature import SCORE
from ctrflow.bundle.scoring import Bundle
from ctrflow.data.incremental.arrivals import increment
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.joining import joined_rows
from ctrflow.data.sources.source import Source
from ctrflow.data.sources.urls import without_secrets
from ctrflow.data.values.columns import fold, label_columns
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.errors import InputError, quote, suggest
from ctrflow.evaluation.drift import window
from ctrflow.evaluation.drift.baseline import Auc, Baseline, ScoredTable, measure_auc, read_signals
from ctrflow.evaluation.drift.detection import MIN_ROWS, Drift, find_drift
from ctrflow.evaluation.drift.window import Window
from ctrflow.features.live.events import Channel, Events
from ctrflow.features.live.features import LiveFeatures
from ctrflow.registry.versions import open_model
from ctrflow.serving.status.monitor_notes import AucPoint, LiveAuc, MonitorNote
from ctrflow.stages import digest
from ctrflow.tasks.ab_testing import judge_canary
from ctrflow.tasks.links import flow_run_url
from ctrflow.tasks.monitor_result import MonitorResult
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.tasks.reporting import announce, not_fatal
from ctrflow.tasks.retraining import Champion, champion_of
from ctrflow.tasks.serving_errors import check_errors
from ctrflow.tasks.task import stage
from ctrflow.wording import counted, period


class RequestLogFiles(NamedTuple):
    """The part of the request log that can hold the champion's answers."""

    versions: list[int]  # the versions that have the champion's weights
    files: list[DataFile]  # written since the first of those versions was registered, newest first
    is_empty: bool  # whether the log has no file at all, not even an older one


class _Compared(NamedTuple):
    drift: Drift | None  # None if there are too few rows
    dates: tuple[datetime, datetime] | None  # as in `Window`
    reason: str


@stage
def look_for_drift(pipeline: Pipeline) -> MonitorResult:
    """Checks the servers' errors, the champion's drift and any A/B test, and announces what it finds."""
    name = pipeline.name
    if not (champion := champion_of(name)):
        return MonitorResult(name=name, reason="there is no champion to compare with")
    logged = request_log(pipeline, champion)
    # Errors are announced first, since a bad label file or a damaged log would end the run.
    errors = check_errors(pipeline, champion.version, expects_traffic=bool(logged and logged.files))
    drift, window_dates, drift_reason = _compare_with_baseline(pipeline, champion, logged)
    if drift and drift.drifted:
        announce("drift", name, champion.version, drift_reason)
    _note(name, champion.version, drift, drift_reason)
    canary = judge_canary(pipeline, champion.version, logged.files) if logged else None
    reasons = [drift_reason, errors.reason] if not errors.are_too_many else [errors.reason, drift_reason]
    first, *others = filter(None, [*reasons, canary and canary.reason])
    return MonitorResult(
        name=name,
        version=champion.version,
        reason=". ".join([first, *(other[0].upper() + other[1:] for other in others)]),
        drifted=bool(drift and drift.drifted),
        drift=drift,
        window_start=window_dates and window_dates[0],
        window_end=window_dates and window_dates[1],
        has_errors=errors.are_too_many,
        traffic=errors.traffic,
        ab_test=canary and canary.test,
        promoted=bool(canary and canary.is_promoted),
        drift_reason=drift_reason,
        traffic_reason=errors.reason,
        ab_test_reason=canary and canary.reason,
    )


def _compare_with_baseline(
    pipeline: Pipeline, champion: Champion, logged: RequestLogFiles | None
) -> _Compared:
    config = pipeline.written.monitor
    bundle, baseline = Bundle(champion.bundle), Baseline.read(champion.bundle)
    known = dict.fromkeys([SCORE, *(signal.column for signal in baseline.signals)])
    for column in (column for column in config.ignore if column not in known):
        raise InputError(f"monitor.ignore: the champion has no {quote(column)}. {suggest(column, known)}")
    rows, labels, dates = recent_traffic(pipeline, champion, bundle, logged, config.rows, only_new=True)
    where = "the request log" if config.request_log else "new data"
    if rows is None or len(rows) < MIN_ROWS:
        reason = (
            f"{where} has {counted(len(rows or ()), 'row')} since the champion, and {MIN_ROWS} are needed"
        )
        if logged and logged.is_empty:
            folder = without_secrets(str(config.request_log))
            reason = f"there is no file in {folder} yet. A server that logs there writes one each minute"
        return _Compared(None, None, reason)
    scored = ScoredTable.of(bundle, rows)
    auc, *others = _measure_aucs(pipeline, bundle, scored, labels, logged)
    other_labels = [output.label for output in bundle.signature.outputs[1:]]
    other_aucs = {label: other for label, other in zip(other_labels, others, strict=True) if other}
    drift = find_drift(baseline, read_signals(bundle, scored), auc, config, other_aucs)
    when = f" {period(*dates)}" if dates else ""
    reason = f"in {len(rows):,} rows of {where}{when}, {drift.summary(config)}"
    if config.labels and not auc:
        reason += (
            f". AUC is not checked: {without_secrets(config.labels)} has too few labels of logged requests. "
            "It needs both clicks and non-clicks, with the ids that the server logged"
        )
    return _Compared(drift, dates, reason)


def _note(name: str, version: int, drift: Drift | None, reason: str) -> None:
    """Leaves the drift and the AUC on the registered model, for the status page. A failure only warns."""
    now, found = datetime.now(UTC), reason if drift and drift.drifted else None
    with not_fatal("the monitor's findings", "the registry"), open_model(name) as model:
        MonitorNote(time=now, version=version, drift=found, link=flow_run_url()).write(model)
        if not (drift and (auc := drift.auc)):
            return
        series, measured = LiveAuc.read(model) or LiveAuc(), digest([version, auc])[:16]
        if measured != series.window:
            point = AucPoint(int(now.timestamp()), version, round(auc.value, 4))
            test_auc = drift.baseline_auc.value if drift.baseline_auc else None
            series.with_point(point, test_auc, measured).write(model)


def _measure_aucs(
    pipeline: Pipeline,
    bundle: Bundle,
    scored: ScoredTable,
    labels: Mapping[str, np.ndarray],
    logged: RequestLogFiles | None,
) -> Iterator[Auc | None]:
    """Yields the recent AUC of each of the champion's tasks, or None where its labels are not known."""
    config, columns = pipeline.written.monitor, label_columns(pipeline.written.data)
    outputs = bundle.signature.outputs
    # Labels are matched by name, since the config may have reordered them since the champion was trained.
    by_name = {fold(column.name): column for column in columns}
    if len(outputs) == len(columns) == 1:  # a single label may also have been renamed
        by_name = {fold(outputs[0].label): columns[0]}
    for task, output in enumerate(outputs):
        if not (label := by_name.get(fold(output.label))):
            yield None
        elif logged and config.labels:
            label_files = window.files_so_far(config.labels, pipeline.base)
            others = [column for column in columns if column != label]
            sent = window.labelled_scores(
                logged.versions, logged.files, label_files, label, config.rows, output.name, others
            )
            yield measure_auc(*sent)
        else:
            yield measure_auc(labels[label.name], scored.scores[:, task]) if labels else None


def recent_traffic(
    pipeline: Pipeline,
    champion: Champion,
    bundle: Bundle,
    logged: RequestLogFiles | None,
    rows: int,
    only_new: bool,
) -> Window:
    """Returns up to `rows` of the newest rows: from the request log if there is one, or else from the data.

    `bundle` is the champion's. With `only_new`, data that the champion was trained on is left out.
    """
    if logged:
        return window.from_request_log(bundle, logged.versions, logged.files, rows)
    arrivals = champion.arrivals(pipeline.config, pipeline.base)
    source = arrivals.source
    if only_new:
        past = increment(arrivals, champion.parent.past).past
        source = source.only(arrivals.new, past)
        if bundle.live:
            _count_new_rows(bundle.live, source)
    return window.from_data_files(bundle, source, rows)


def _count_new_rows(live: LiveFeatures, source: Source) -> None:
    """Adds a source's rows and clicks to a bundle's live state, as the feed of a server has.

    Scored from the state at training, new rows would show a fall in AUC that no served request has had.
    """
    definitions, state, quarantine = live.definitions, live.state, Quarantine(source.config.max_bad_rows)
    for _, (rows, _) in joined_rows(source, [*definitions.event_columns, *definitions.labels], quarantine):
        state.add(Events.of_rows(rows, definitions), Channel.FILES)
    for clicks in source.clicks if definitions.separate_clicks else ():
        for file in clicks.files:
            for rows in clicks.read_labelled(file, quarantine):
                state.add(Events.of_clicks(rows, definitions), Channel.FILES)


def request_log(pipeline: Pipeline, champion: Champion) -> RequestLogFiles | None:
    """Finds the champion's files in the request log. Returns None if `monitor.request_log` is unset."""
    if not (folder := pipeline.written.monitor.request_log):
        return None
    with open_model(pipeline.name) as model:
        twins = model.twins(champion.version)
        age = time.time() - model.version(min(twins)).created.timestamp()
    files = window.files_so_far(folder, pipeline.base)
    return RequestLogFiles(twins, window.written_within(age, files), not files)
