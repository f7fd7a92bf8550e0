"""The gate's entry point, which runs every check and decides whether a challenger replaces the champion."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.schema import MIN_IMPORTANCE_ROWS, EvaluationConfig, PromotionConfig
from ctrflow.data.incremental.ingest_log import Past
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.clocks import show_time
from ctrflow.data.splitting.stage import SplitSummary
from ctrflow.data.values.columns import Column, fold
from ctrflow.errors import InputError, quote
from ctrflow.evaluation.gate.click_rate import check_click_rate, rate_without_new_events, recent_click_rates
from ctrflow.evaluation.gate.compatibility import (
    changes_for_callers,
    lacking_constants,
    rows_for_both,
    weight_change,
)
from ctrflow.evaluation.gate.evidence import Evidence, ScoredRows, SliceSums, blocks_of
from ctrflow.evaluation.gate.leaks import TaskRecords, check_for_leaks
from ctrflow.evaluation.gate.quality_checks import check_quality
from ctrflow.evaluation.gate.ranking import RANKING, check_ranking, counts_by
from ctrflow.evaluation.gate.serving_checks import SAMPLE_ROWS, check_latency, check_parity
from ctrflow.evaluation.gate.unseen import unseen_rows
from ctrflow.evaluation.gate.verdict import CLICK_RATE, LEAK, Check, Verdict, conclude
from ctrflow.evaluation.metrics.importance import measure_importance
from ctrflow.evaluation.metrics.slices import Slicer
from ctrflow.evaluation.scores import SplitScorer
from ctrflow.evaluation.stage import columns_by_name, counted_rows
from ctrflow.features.devices.choosing import DeviceChoice

WIDE_MARGIN = 0.1  # a margin of this much log loss gets a warning: few models gain that over a constant

# Each call reads the judged rows anew, as `counted_rows` does with these columns.
Rows = Callable[[Sequence[Column] | None], Iterator[tuple[pa.Table, np.ndarray]]]


@dataclass(frozen=True)
class History:
    """What the registry knows about the champion, beyond its bundle.

    A *decay* is the log loss that promotions have given away since the best champion. Two fields are
    functions, since they may have to download, and are seldom needed.
    """

    decay: float = 0.0  # the main task's decay when the champion was promoted
    past: Callable[[], Past | None] = lambda: None  # returns the champion's ingest log
    # Returns the splits of the champions before this one, newest first.
    earlier_data: Callable[[], Iterable[SplitSummary]] = tuple
    other_decays: Mapping[str, float] = field(default_factory=dict)  # the other tasks' decays, by label


@dataclass(frozen=True)
class _Comparison:
    """The two models, and the data and settings with which they are compared."""

    challenger: Bundle
    champion: Bundle | None
    split: Path
    data: SplitSummary
    config: PromotionConfig
    history: History
    rows: Rows

    def champion_task(self, task: int) -> int | None:
        """Returns the champion's number for one of the challenger's tasks, or None if it lacks that task."""
        return self.champion.manifest.data.number_of(self.data.tasks[task]) if self.champion else None


def judge(
    challenger: Path,
    champion: Path | None,
    source: Source,
    split: Path,
    config: PromotionConfig,
    evaluation: EvaluationConfig = EvaluationConfig(),  # noqa: B008 (records are immutable)
    history: History = History(),
    device: DeviceChoice = "auto",
) -> Verdict:
    """Judges a challenger on those of its test rows that are new to both models.

    `challenger` and `champion` are bundle folders, and `split` is the challenger's. Both models get the
    challenger's sample weights. Every task must pass, and a task that the champion lacks is judged as a first
    model is. If the models cannot be compared, the verdict is inconclusive, and the champion stays.

    `device` is `train.device`. Wherever the rows are scored, a sample is checked on the CPU, as requests.
    """
    model = Bundle(challenger)
    champion_model = Bundle(champion) if champion else None
    data = SplitSummary.read(split)
    common = split  # a split that has the columns of both models
    unseen = []  # for each model that may have seen test rows, the masks of the rows that it has not seen
    if champion and champion_model:
        try:
            common = rows_for_both(champion_model, source, split)
        except InputError as error:
            return Verdict(outcome="inconclusive", reason=str(error).rstrip("."))
        unseen.append(unseen_rows(champion, champion_model.features.columns, common, history.past))
    # Columns that only the champion reads may send more rows to quarantine, and so move the cuts.
    if common != split or not data.time:
        unseen.append(unseen_rows(challenger, model.features.columns, common))

    def rows(columns: Sequence[Column] | None) -> Iterator[tuple[pa.Table, np.ndarray]]:
        masks = (np.logical_and.reduce(some) for some in zip(*(each() for each in unseen), strict=True))
        return counted_rows(common, columns, masks if unseen else None)

    user = columns_by_name(data)[evaluation.user] if evaluation.user else None
    sliced = slice_columns(data, config, evaluation) if champion_model else []
    comparison = _Comparison(model, champion_model, split, data, config, history, rows)
    scores = [
        SplitScorer(own, common, device, lacking_constants(own, model)).test_scores()
        for own in (model, champion_model)
        if own
    ]

    def rank(task: int) -> list[Check]:
        """Returns the ranking check of a task, if a group is named and the champion has that task."""
        if not evaluation.ranked_by or (theirs := comparison.champion_task(task)) is None:
            return []
        if any(own and counts_by(own, evaluation.ranked_by) for own in (model, champion_model)):
            reason = (
                f"live features count by {quote(evaluation.ranked_by)}; set evaluation.group to the request"
            )
            return [Check(name=RANKING, status="skipped", reason=reason)]
        group, both = columns_by_name(data)[evaluation.ranked_by], (scores[0][:, task], scores[1][:, theirs])
        return [check_ranking(rows([group]), both, data.tasks[task], group, config, split.parent)]

    checks = []
    for task, evidence in enumerate(_gather(comparison, scores, rows, user, sliced)):
        checks += _check_task(comparison, task, evidence, partial(rank, task))
    if checks[0].status == "passed":  # the main task has enough rows
        table, _ = next(rows(None))
        sample = table.take(np.random.default_rng(0).permutation(len(table))[:SAMPLE_ROWS])
        checks.append(check_parity(model, sample, config))
        if "request_difference" in checks[-1].figures:  # otherwise the challenger cannot answer requests
            checks.append(check_latency([model, *filter(None, [champion_model])], sample, config))
    breaks = list(changes_for_callers(model, champion_model)) if champion_model else []
    verdict = conclude(checks, "manual" if breaks else config.approval)
    remarks = [*_remarks(verdict, champion_model, data, breaks), *_wide_margins(config)]
    return verdict.model_copy(update={"reason": "; ".join([verdict.reason, *remarks])})


def _check_task(
    comparison: _Comparison, task: int, evidence: Evidence, rank: Callable[[], list[Check]]
) -> list[Check]:
    """Returns the checks of one task. Those of a task after the main one are marked with its label."""
    history, label = comparison.history, comparison.data.tasks[task].name
    other_decays = {fold(name): decay for name, decay in history.other_decays.items()}
    decay = other_decays.get(fold(label), 0.0) if task else history.decay
    checks = check_quality(evidence, comparison.config, decay)
    if checks[0].status == "passed":  # the task has enough rows
        checks += [*rank(), *_check_data(comparison, task, evidence)]
    return [check.about(label) for check in checks] if task else checks


def _check_data(comparison: _Comparison, task: int, evidence: Evidence) -> Iterator[Check]:
    """Yields the click rate check and the leak check, which compare the newest rows with earlier data."""
    if evidence.is_identical:  # whatever is wrong with these scores is being served already
        reason = "the scores are the champion's"
        yield from (Check(name=name, status="skipped", reason=reason) for name in (CLICK_RATE, LEAK))
        return
    challenger, champion = comparison.challenger, comparison.champion
    judged, champion_task = comparison.data.tasks[task], comparison.champion_task(task)
    champion_recorded = None
    if champion and champion_task is not None:
        champion_data = champion.manifest.data
        champion_recorded = TaskRecords.read(champion, champion_task)
        earlier_tasks = (
            data.tasks[number]
            for data in comparison.history.earlier_data()
            if (number := data.number_of(judged)) is not None
        )

        def expected_rate() -> float:
            if not champion.live:
                return evidence.reference_mean_score
            tables = (table for table, _ in comparison.rows(None))
            return rate_without_new_events(champion, champion_task, judged, tables)

        yield check_click_rate(
            evidence,
            comparison.config,
            champion_data.tasks[champion_task],
            expected_rate,
            lambda: recent_click_rates(comparison.split, champion_data, judged),
            earlier_tasks,
        )
    else:
        yield Check(name=CLICK_RATE, status="skipped", reason="there is no champion")

    def most_important() -> str:
        quick = EvaluationConfig(importance_rows=MIN_IMPORTANCE_ROWS)
        importance = measure_importance(challenger, comparison.split, quick, task)
        assert importance
        return importance.columns[0].column

    yield check_for_leaks(evidence, TaskRecords.read(challenger, task), champion_recorded, most_important)


def slice_columns(data: SplitSummary, config: PromotionConfig, evaluation: EvaluationConfig) -> list[Column]:
    """Returns the columns in whose slices the gate compares the models. A wrong name raises an InputError."""
    named = columns_by_name(data)
    names = dict.fromkeys(evaluation.slices if config.slices is None else config.slices)
    for name in names:
        if name not in named or named[name].role == "label":
            raise InputError(
                f"promotion.slices: {quote(name)} is not a feature or a column under evaluation. "
                "Check its spelling, or list it under evaluation.slices too."
            )
    return [named[name] for name in names]


def _gather(
    comparison: _Comparison,
    test_scores: Sequence[np.ndarray],
    rows: Rows,
    user: Column | None,
    sliced: list[Column],
) -> list[Evidence]:
    """Returns the evidence for each of the challenger's tasks. `test_scores` has its scores first."""
    tasks = comparison.data.tasks
    slicers = [Slicer(column, (table for table, _ in rows([column]))) for column in sliced]
    champion_tasks = [comparison.champion_task(task) for task in range(len(tasks))]
    evidence = []
    for task, champion_task in zip(tasks, champion_tasks, strict=True):
        sums = [] if champion_task is None else [SliceSums(one.column.name, one.labels) for one in slicers]
        evidence.append(Evidence(task.click_rates["train"], by_user=user is not None, sliced=sums))
    start = 0
    for table, positions in rows([*sliced, *filter(None, [user])]):
        scores, champion_scores = test_scores[0][positions], test_scores[-1][positions]
        blocks = blocks_of(table, user, start)
        start += len(table)
        members = [slicer.members(table) for slicer in slicers]
        for number, (task, champion_task) in enumerate(zip(tasks, champion_tasks, strict=True)):
            weights = task.weights(table)
            has_label = weights > 0
            if not has_label.any():
                continue
            scored = ScoredRows(
                labels=task.labels(table)[has_label],
                weights=weights[has_label],
                challenger=scores[has_label, number],
                champion=None if champion_task is None else champion_scores[has_label, champion_task],
                blocks=blocks[has_label],
            )
            in_slices = [] if champion_task is None else [member[:, has_label] for member in members]
            evidence[number].add(scored, in_slices)
    return evidence


def _remarks(
    verdict: Verdict, champion: Bundle | None, data: SplitSummary, breaks: list[str]
) -> Iterator[str]:
    """Yields clauses for the verdict's reason: about weights, test rows that did not count, and `breaks`."""
    if data.weight:
        yield f"figures are weighted by {quote(data.weight.name)}"
    seen = champion.manifest.data if champion else None
    rows = int(verdict.figures["rows"])
    if verdict.outcome == "inconclusive" and not verdict.is_held and rows < data.rows["test"]:
        new = f"only {rows:,} of the {data.rows['test']:,} test rows are new"
        if seen and seen.time:
            since = f"later than {show_time(seen.tuned_until or 0)} in {seen.time.name}"
            yield f"{new} to the champion ({since}), and the others do not count"
        elif not data.time and rows < 0.9 * data.rows["test"]:
            yield f"{new}, since the others equal trained rows. If those are no copies, set data.id"
    if seen is None:
        return
    if verdict.passed:
        yield from breaks
    if change := weight_change(seen, data):
        yield change


def _wide_margins(config: PromotionConfig) -> Iterator[str]:
    """Yields a warning for each margin that looks like a percentage without its sign."""
    for key, margin in (("margin", config.margin), ("slice_margin", config.slice_margin)):
        if not isinstance(margin, str) and margin >= WIDE_MARGIN:
            yield f"promotion.{key} of {margin:g} passes nearly anything: did you mean {margin:g}%?"
