"""Whether a challenger should replace the champion."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.schema import MIN_IMPORTANCE_ROWS, EvaluationConfig, PromotionConfig
from ctrflow.data.dedup.identity import row_hashes
from ctrflow.data.incremental.ingest_log import Past
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.clocks import show_time
from ctrflow.data.splitting.stage import SplitSummary, split_data
from ctrflow.data.values.columns import Column, fold
from ctrflow.errors import InputError, quote
from ctrflow.evaluation.gate.click_rate import check_click_rate, recent_click_rates
from ctrflow.evaluation.gate.evidence import Evidence, ScoredRows, SliceSums
from ctrflow.evaluation.gate.leaks import check_for_leaks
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

    decay: float = 0.0  # of the verdict that promoted it
    past: Callable[[], Past | None] = lambda: None  # its ledger
    earlier_data: Callable[[], Iterable[SplitSummary]] = tuple  # of the champions before it, newest first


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

    Both models get the challenger's weights.
    """
    model, rival = Bundle(challenger), Bundle(champion) if champion else None
    data, common, unseen = SplitSummary.read(split), split, []
    if champion and rival:
        try:
            common = rows_for_both(rival, source, split)
        except InputError as error:
            return Verdict(outcome="inconclusive", reason=str(error).rstrip("."))
        unseen.append(unseen_rows(champion, rival._features.columns, common, history.past))
    # Columns that only the champion reads may send more rows to quarantine, and so move the cuts.
    if common != split or not data.time:
        unseen.append(unseen_rows(challenger, model._features.columns, common))

    def rows() -> Iterator[pa.Table]:
        masks = (np.logical_and.reduce(some) for some in zip(*(each() for each in unseen), strict=True))
        return counted_rows(common, masks if unseen else None)

    user = columns_by_name(data)[evaluation.user] if evaluation.user else None
    sliced = slice_columns(data, config, evaluation) if rival else []
    evidence = _gather(model, rival, rows, data, user, sliced)
    checks = check_quality(evidence, config, history.decay)
    if checks[0].status == "passed":
        checks += _check_data(evidence, challenger, model, champion, rival, split, config, history)
        sample = _sample(next(rows()))
        checks.append(check_parity(model, sample, config))
        if "request_difference" in checks[-1].figures:  # otherwise it cannot answer requests at all
            checks.append(check_latency([model, *filter(None, [rival])], sample, config))
    added = _added_inputs(model, rival) if rival else []
    verdict = conclude(checks, "manual" if added else config.approval)
    reason = "; ".join([verdict.reason, *_remarks(verdict, rival, data, added), *_wide_margins(config)])
    return verdict.model_copy(update={"reason": reason})


def _check_data(
    evidence: Evidence,
    challenger: Path,
    model: Bundle,
    champion: Path | None,
    rival: Bundle | None,
    split: Path,
    config: PromotionConfig,
    history: History,
) -> Iterator[Check]:
    """The checks that compare the newest rows with earlier ones."""
    if evidence.is_identical:  # whatever is wrong with these scores is being served already
        reason = "the scores are the champion's"
        yield from (Check(name=name, status="skipped", reason=reason) for name in (CLICK_RATE, LEAK))
        return
    if rival:
        its = rival._manifest.data
        yield check_click_rate(
            evidence, config, its, lambda: recent_click_rates(split, its), history.earlier_data()
        )
    else:
        yield Check(name=CLICK_RATE, status="skipped", reason="there is no champion")

    def most_important() -> str:
        importance = measure_importance(model, split, EvaluationConfig(importance_rows=MIN_IMPORTANCE_ROWS))
        assert importance
        return importance.columns[0].column

    yield check_for_leaks(evidence, challenger, champion, most_important)


def _added_inputs(model: Bundle, rival: Bundle) -> list[str]:
    """The columns that the champion's callers need not send. Their requests would fail without them."""
    sent = {fold(column.name) for column in rival._columns}
    return list(dict.fromkeys(column.name for column in model._columns if fold(column.name) not in sent))


def slice_columns(data: SplitSummary, config: PromotionConfig, evaluation: EvaluationConfig) -> list[Column]:
    named = columns_by_name(data)
    names = dict.fromkeys(evaluation.slices if config.slices is None else config.slices)
    for name in names:
        if name not in named or name == data.label.name:
            raise InputError(
                f"promotion.slices: {quote(name)} is not a feature or a column under evaluation. "
                "Check its spelling, or list it under evaluation.slices too."
            )
    return [named[name] for name in names]


def _gather(
    model: Bundle,
    rival: Bundle | None,
    rows: Rows,
    data: SplitSummary,
    user: Column | None,
    sliced: list[Column],
) -> Evidence:
    slicers, start = [Slicer(column, rows()) for column in sliced], 0
    sums = [SliceSums(slicer.column.name, slicer.labels) for slicer in slicers]
    evidence = Evidence(data.click_rates["train"], by_user=user is not None, sliced=sums)
    for table in rows():
        ours = model._score_table(model._as_requests(table))
        theirs = rival._score_table(rival._as_requests(table)) if rival else None
        units = np.arange(start, start := start + len(table), dtype=np.uint64)
        if user:  # a row without one stands for itself
            units = np.where(table[user.key].is_valid().to_numpy(), row_hashes(table, [user]), units)
        scored = ScoredRows(
            data.labels(table), data.weights(table), ours, theirs, (units % BLOCKS).astype(np.int64)
        )
        evidence.add(scored, [slicer.members(table) for slicer in slicers])
    return evidence


def _sample(table: pa.Table) -> pa.Table:
    return table.take(np.random.default_rng(0).permutation(len(table))[:SAMPLE_ROWS])


def _remarks(verdict: Verdict, rival: Bundle | None, data: SplitSummary, added: list[str]) -> Iterator[str]:
    if data.weight:
        yield f"figures are weighted by {quote(data.weight.name)}"
    seen, rows = rival._manifest.data if rival else None, int(verdict.figures["rows"])
    if verdict.outcome == "inconclusive" and not verdict.is_held and rows < data.rows["test"]:
        new = f"only {rows:,} of the {data.rows['test']:,} test rows are new"
        if seen and seen.time:
            since = f"later than {show_time(seen.tuned_until or 0)} in {seen.time.name}"
            yield f"{new} to the champion ({since}), and the others do not count"
        elif not data.time and rows < 0.9 * data.rows["test"]:
            yield f"{new}, since the others equal trained rows. If those are no copies, set data.id"
    if seen is None:
        return
    if added and verdict.passed:
        yield (
            f"it needs the column{'s' * (len(added) > 1)} {', '.join(map(quote, added))}, which callers "
            "of the champion need not send, so update them first"
        )
    if change := weight_change(seen, data):
        yield change


def _wide_margins(config: PromotionConfig) -> Iterator[str]:
    for key, margin in (("margin", config.margin), ("slice_margin", config.slice_margin)):
        if not isinstance(margin, str) and margin >= WIDE_MARGIN:
            yield f"promotion.{key} of {margin:g} passes nearly anything: did you mean {margin:g}%?"


def weight_change(champion: SplitSummary, now: SplitSummary) -> str | None:
    """Both models are judged with today's weights, which favours the one that was trained with them."""
    before, after = (data.weight and fold(data.weight.name) for data in (champion, now))
    if before == after:
        return None
    weights = f"with the weights in {quote(champion.weight.name)}" if champion.weight else "without weights"
    return f"the champion was trained {weights}"


def rows_for_both(champion: Bundle, source: Source, split: Path) -> Path:
    """`split`, or the same rows with the champion's columns too. Raises if it cannot be judged on them."""
    ours, theirs = SplitSummary.read(split), champion._manifest.data
    meanings = {(fold(label.name), frozenset(label.positive or ())) for label in (ours.label, theirs.label)}
    if len(meanings) > 1:
        raise InputError(
            f"the champion predicts {_target(theirs.label)}, not {_target(ours.label)}, "
            "so the two cannot be compared."
        )
    needed = {
        *champion._columns,
        *theirs.identity(champion._features.columns).needed,
        *filter(None, [theirs.time]),
    }
    if needed <= set(ours.columns):
        return split
    try:
        return split_data(source, [*ours.columns, *needed])
    except InputError as error:
        raise InputError(f"the champion cannot score these rows. {error}") from error


def _target(label: Column) -> str:
    return quote(label.name) + (f" in {', '.join(map(quote, label.positive))}" if label.positive else "")
