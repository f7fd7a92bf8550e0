"""Whether a challenger should replace the champion."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.schema import MIN_IMPORTANCE_ROWS, EvaluationConfig, PromotionConfig
from ctrflow.data.dedup.identity import row_hashes
from ctrflow.data.incremental.ingest_log import Past
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.clocks import show_time
from ctrflow.data.splitting.stage import SplitSummary
from ctrflow.data.values.columns import Column, fold
from ctrflow.errors import InputError, quote
from ctrflow.evaluation.gate.click_rate import check_click_rate, recent_click_rates
from ctrflow.evaluation.gate.compatibility import changes_for_callers, rows_for_both, weight_change
from ctrflow.evaluation.gate.evidence import Evidence, ScoredRows, SliceSums
from ctrflow.evaluation.gate.leaks import Recorded, check_for_leaks
from ctrflow.evaluation.gate.quality_checks import check_quality
from ctrflow.evaluation.gate.serving_checks import SAMPLE_ROWS, check_latency, check_parity
from ctrflow.evaluation.gate.unseen import unseen_rows
from ctrflow.evaluation.gate.verdict import CLICK_RATE, LEAK, Check, Verdict, conclude
from ctrflow.evaluation.metrics.importance import measure_importance
from ctrflow.evaluation.metrics.resampling import BLOCKS
from ctrflow.evaluation.metrics.slices import Slicer
from ctrflow.evaluation.stage import columns_by_name, counted_rows

WIDE_MARGIN = 0.1  # as a log loss. Few models gain as much over a constant

Rows = Callable[[], Iterator[pa.Table]]


@dataclass(frozen=True)
class History:
    """What the registry knows of the champion beyond its bundle. The functions may have to download."""

    decay: float = 0.0  # in the main task, of the verdict that promoted it
    past: Callable[[], Past | None] = lambda: None  # its ingest log
    earlier_data: Callable[[], Iterable[SplitSummary]] = tuple  # of the champions before it, newest first
    other_decays: Mapping[str, float] = field(default_factory=dict)  # in the other tasks, by label


@dataclass(frozen=True)
class _Contest:
    """Two models, and the data on which they are compared."""

    challenger: Bundle
    champion: Bundle | None
    split: Path
    data: SplitSummary
    config: PromotionConfig
    history: History

    def champions_task(self, task: int) -> int | None:
        """The champion's number for one of the challenger's tasks, or None if it lacks that task."""
        return self.champion.manifest.data.number_of(self.data.tasks[task]) if self.champion else None


def judge(
    challenger: Path,
    champion: Path | None,
    source: Source,
    split: Path,
    config: PromotionConfig,
    evaluation: EvaluationConfig = EvaluationConfig(),  # noqa: B008 (records are immutable)
    history: History = History(),
) -> Verdict:
    """Judge on the challenger's test rows that are new to both. Whatever cannot be judged keeps the champion.

    `challenger` and `champion` are bundles. Both models get the challenger's sample weights. Every task must
    pass, and one that the champion lacks is judged as a first model is.
    """
    model, rival = Bundle(challenger), Bundle(champion) if champion else None
    data, common, unseen = SplitSummary.read(split), split, []
    if champion and rival:
        try:
            common = rows_for_both(rival, source, split)
        except InputError as error:
            return Verdict(outcome="inconclusive", reason=str(error).rstrip("."))
        unseen.append(unseen_rows(champion, rival.features.columns, common, history.past))
    # Columns that only the champion reads may send more rows to quarantine, and so move the cuts.
    if common != split or not data.time:
        unseen.append(unseen_rows(challenger, model.features.columns, common))

    def rows() -> Iterator[pa.Table]:
        masks = (np.logical_and.reduce(some) for some in zip(*(each() for each in unseen), strict=True))
        return counted_rows(common, masks if unseen else None)

    user = columns_by_name(data)[evaluation.user] if evaluation.user else None
    sliced = slice_columns(data, config, evaluation) if rival else []
    contest = _Contest(model, rival, split, data, config, history)
    evidence = _gather(contest, rows, user, sliced)
    checks = [check for task, own in enumerate(evidence) for check in _check_task(contest, task, own)]
    if checks[0].status == "passed":  # there are enough rows
        sample = _sample(next(rows()))
        checks.append(check_parity(model, sample, config))
        if "request_difference" in checks[-1].figures:  # otherwise it cannot answer requests at all
            checks.append(check_latency([model, *filter(None, [rival])], sample, config))
    breaks = list(changes_for_callers(model, rival)) if rival else []
    verdict = conclude(checks, "manual" if breaks else config.approval)
    reason = "; ".join([verdict.reason, *_remarks(verdict, rival, data, breaks), *_wide_margins(config)])
    return verdict.model_copy(update={"reason": reason})


def _check_task(contest: _Contest, task: int, evidence: Evidence) -> list[Check]:
    history, label = contest.history, contest.data.tasks[task].name
    other_decays = {fold(name): decay for name, decay in history.other_decays.items()}
    decay = other_decays.get(fold(label), 0.0) if task else history.decay
    checks = check_quality(evidence, contest.config, decay)
    if checks[0].status == "passed":
        checks += _check_data(contest, task, evidence)
    return [check.about(label) for check in checks] if task else checks


def _check_data(contest: _Contest, task: int, evidence: Evidence) -> Iterator[Check]:
    """The checks that compare the newest rows with earlier ones."""
    if evidence.is_identical:  # whatever is wrong with these scores is being served already
        reason = "the scores are the champion's"
        yield from (Check(name=name, status="skipped", reason=reason) for name in (CLICK_RATE, LEAK))
        return
    model, rival, ours = contest.challenger, contest.champion, contest.data.tasks[task]
    earlier = None
    if rival and (theirs := contest.champions_task(task)) is not None:
        its, earlier = rival.manifest.data, Recorded.read(rival, theirs)
        before = (
            data.tasks[number]
            for data in contest.history.earlier_data()
            if (number := data.number_of(ours)) is not None
        )
        yield check_click_rate(
            evidence,
            contest.config,
            its.tasks[theirs],
            lambda: recent_click_rates(contest.split, its, ours),
            before,
        )
    else:
        yield Check(name=CLICK_RATE, status="skipped", reason="there is no champion")

    def most_important() -> str:
        quick = EvaluationConfig(importance_rows=MIN_IMPORTANCE_ROWS)
        importance = measure_importance(model, contest.split, quick, task)
        assert importance
        return importance.columns[0].column

    yield check_for_leaks(evidence, Recorded.read(model, task), earlier, most_important)


def slice_columns(data: SplitSummary, config: PromotionConfig, evaluation: EvaluationConfig) -> list[Column]:
    """The columns by whose values the gate compares the two models. A wrong name raises an InputError."""
    named = columns_by_name(data)
    names = dict.fromkeys(evaluation.slices if config.slices is None else config.slices)
    for name in names:
        if name not in named or named[name].role == "label":
            raise InputError(
                f"promotion.slices: {quote(name)} is not a feature or a column under evaluation. "
                "Check its spelling, or list it under evaluation.slices too."
            )
    return [named[name] for name in names]


def _gather(contest: _Contest, rows: Rows, user: Column | None, sliced: list[Column]) -> list[Evidence]:
    """Score the rows with both models, and sum up what they say about each task."""
    model, rival, tasks = contest.challenger, contest.champion, contest.data.tasks
    slicers, start = [Slicer(column, rows()) for column in sliced], 0
    rivals = [contest.champions_task(task) for task in range(len(tasks))]
    evidence = [
        Evidence(
            task.click_rates["train"],
            by_user=user is not None,
            sliced=[] if theirs is None else [SliceSums(one.column.name, one.labels) for one in slicers],
        )
        for task, theirs in zip(tasks, rivals, strict=True)
    ]
    for table in rows():
        ours = model.score_table(model.as_requests(table))
        champions = rival.score_table(rival.as_requests(table)) if rival else ours
        units = np.arange(start, start := start + len(table), dtype=np.uint64)
        if user:  # a row without one stands for itself
            units = np.where(table[user.key].is_valid().to_numpy(), row_hashes(table, [user]), units)
        blocks, members = (units % BLOCKS).astype(np.int64), [slicer.members(table) for slicer in slicers]
        for number, (task, theirs) in enumerate(zip(tasks, rivals, strict=True)):
            if (known := (weights := task.weights(table)) > 0).any():
                their_scores = None if theirs is None else champions[known, theirs]
                scored = ScoredRows(
                    task.labels(table)[known],
                    weights[known],
                    ours[known, number],
                    their_scores,
                    blocks[known],
                )
                evidence[number].add(
                    scored, [] if theirs is None else [member[:, known] for member in members]
                )
    return evidence


def _sample(table: pa.Table) -> pa.Table:
    return table.take(np.random.default_rng(0).permutation(len(table))[:SAMPLE_ROWS])


def _remarks(verdict: Verdict, rival: Bundle | None, data: SplitSummary, breaks: list[str]) -> Iterator[str]:
    if data.weight:
        yield f"figures are weighted by {quote(data.weight.name)}"
    seen, rows = rival.manifest.data if rival else None, int(verdict.figures["rows"])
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
    for key, margin in (("margin", config.margin), ("slice_margin", config.slice_margin)):
        if not isinstance(margin, str) and margin >= WIDE_MARGIN:
            yield f"promotion.{key} of {margin:g} passes nearly anything: did you mean {margin:g}%?"
