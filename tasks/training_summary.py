"""What a training has found, which a flow's result and that of `ctrflow.fit` both hold."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from ctrflow.bundle.format.manifest import Manifest
from ctrflow.data.clicks.report import ClickCounts
from ctrflow.data.splitting.stage import SplitSummary
from ctrflow.data.values.quarantine import QUARANTINE
from ctrflow.errors import MAX_NAME, quote
from ctrflow.evaluation.metrics.groups import RankingMetrics, UserAuc
from ctrflow.evaluation.metrics.importance import Importance
from ctrflow.evaluation.metrics.slices import ColumnSlices
from ctrflow.evaluation.reports.evaluation import PLOTS, Evaluation, FullMetrics
from ctrflow.export.cache_report import CacheReport, CacheSummary, HostReads
from ctrflow.records import Record
from ctrflow.training.report import ComputePath, TrainingReport
from ctrflow.wording import counted, log_time, short_path

MIN_CLASS_ROWS = 30  # a slice with fewer rows of a class is too noisy to be named the weakest


class Rows(Record):
    """The number of rows in each part of a split."""

    train: int
    validation: int
    test: int


class TrainingSummary(Record):
    """The rows that a model was trained on, and how good it is on its test rows."""

    name: str  # the model's name
    bundle: Path
    profile: Path  # the folder of the data's profile and its plots
    plots: Path  # the folder of the evaluation's plots
    rows: Rows
    trained_through: float | datetime | None  # the time of the newest row that the model has learnt
    bad_rows: int
    quarantine: Path | None  # the file that lists the bad rows
    withheld_rows: int  # the rows that were left out, since their clicks may still come
    events: dict[str, ClickCounts] = {}  # noqa: RUF012 (pydantic copies defaults). By label of data.events
    weight: str | None  # the column that the figures below are weighted by
    metrics: FullMetrics  # of the main task, on the test rows
    tasks: dict[str, FullMetrics]  # the same for each label, if there are several
    users: UserAuc | None
    ranking: RankingMetrics | None
    slices: tuple[ColumnSlices, ...]
    importance: Importance | None
    trained_on: ComputePath
    cache: tuple[CacheSummary, ...]
    host_reads: tuple[HostReads, ...] = ()  # for each of cache.gpu_percents

    @staticmethod
    def read(
        split: Path,
        profile: Path,
        caches: Path | None,
        bundle: Path,
        evaluation: Path,
        training: TrainingReport,
    ) -> "TrainingSummary":
        """Gathers the summary from the stages' folders. `caches` is None if nothing was trained."""
        data, manifest = SplitSummary.read(split), Manifest.read(bundle)
        cache_report = CacheReport.read(caches) if caches else None
        return TrainingSummary(
            **dict(Evaluation.read(evaluation)),
            name=manifest.name,
            bundle=bundle,
            profile=profile,
            plots=evaluation / PLOTS,
            rows=Rows(**data.rows),
            trained_through=manifest.data.trained_through,
            bad_rows=data.bad_rows,
            quarantine=split / QUARANTINE if data.bad_rows else None,
            withheld_rows=data.withheld_rows,
            events=data.events,
            trained_on=training.path,
            cache=cache_report.caches if cache_report else (),
            host_reads=cache_report.host_reads if cache_report else (),
        )

    def lines(self) -> Iterator[tuple[str, str]]:
        """Yields the main figures as lines of a title and a text. An empty title continues the one above."""
        rows = self.rows
        yield "Rows", f"{rows.train:,} train, {rows.validation:,} validation, {rows.test:,} test"
        if self.trained_through is not None:
            yield "", f"trained through {log_time(self.trained_through)}"
        if self.withheld_rows:
            yield "Withheld", f"{counted(self.withheld_rows, 'row')}, whose clicks may still come"
        for number, (label, counts) in enumerate(self.events.items()):
            yield "" if number else "Clicks", f"{quote(label)}: {counts}"
        if self.quarantine:
            yield "Bad rows", f"{self.bad_rows:,}, listed in {short_path(self.quarantine)}"
        yield from _quality_lines(self)
        yield from (("Cache", f"{cache.name} is {cache.verdict}") for cache in self.cache)
        yield from (("Cache", reads.verdict) for reads in self.host_reads)


def _quality_lines(result: TrainingSummary) -> Iterator[tuple[str, str]]:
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
        yield "" if number else "Slices", _weakest(column)
    if result.importance:
        first = (f"{quote(e.column, MAX_NAME)} {e.logloss_rise:+.2g}" for e in result.importance.columns[:3])
        yield "Relies on", f"{', '.join(first)} (log loss when shuffled)"


def _weakest(column: ColumnSlices) -> str:
    """Says how many slices a column has, and which has the lowest AUC of those that are large enough."""
    text = f"{quote(column.column)} has {counted(len(column.slices), 'slice')}"
    large = [
        p for p in column.slices if p.auc is not None and min(p.clicks, p.rows - p.clicks) >= MIN_CLASS_ROWS
    ]
    if not large:
        return f"{text}, with too few clicks or non-clicks to compare"
    low = min(large, key=lambda piece: piece.auc or 0)
    text += f". The weakest is {low.label}, with AUC {low.auc:.4f} on {low.rows:,} rows"
    small = len(column.slices) - len(large)
    return text + f". {counted(small, 'has', 'have')} too few clicks or non-clicks to compare" * bool(small)
