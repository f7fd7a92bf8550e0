"""Whether a challenger should replace the champion."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.schema import PromotionConfig
from ctrflow.data.columns import Column, fold
from ctrflow.data.parts import show_time
from ctrflow.data.source import Source
from ctrflow.data.split import SplitSummary, split_data
from ctrflow.errors import InputError, quote
from ctrflow.evaluation.metrics import Scoreboard
from ctrflow.evaluation.stage import score_test_rows
from ctrflow.evaluation.unseen import unseen_rows
from ctrflow.records import Record

# A share, since rare clicks make log losses so small that a fixed margin would pass anything.
DEFAULT_MARGIN_SHARE = 0.002


class Verdict(Record):
    promote: bool
    reason: str
    figures: dict[str, float] = {}  # noqa: RUF012 (pydantic copies defaults)


def judge(
    challenger: Path, champion: Path | None, source: Source, split: Path, config: PromotionConfig
) -> Verdict:
    """Judge on the challenger's test rows. Whatever cannot be judged keeps the champion.

    Both models get the challenger's weights, and rows of weight 0 do not count towards `min_rows`.
    """
    model = Bundle(challenger)
    ours, data = score_test_rows(model, split), model._manifest.data
    if (rows := ours.rows) < config.min_rows:
        return _too_few(f"there are only {rows:,} test rows", config)
    loss, constant = ours.log_loss(), ours.constant_log_loss(data.click_rates["train"])
    measure = "weighted log loss" if data.weight else "log loss"
    figures = {"rows": rows, "challenger_logloss": loss, "constant_logloss": constant}
    if loss < constant and (auc := ours.metrics().auc) <= 0.5:  # another constant can be nearer by luck
        return Verdict(promote=False, reason=f"AUC {auc:.4f} is no better than chance", figures=figures)
    if champion is None or not loss < constant:
        outcome = "beats" if loss < constant else "does not beat"
        reason = (
            f"{measure} {loss:#.4g} {outcome} the constant predictor's {constant:#.4g} on {rows:,} test rows"
        )
        return Verdict(promote=loss < constant, reason=reason, figures=figures)

    rival = Bundle(champion)
    try:
        common = rows_for_both(rival, source, split)
    except InputError as error:
        return Verdict(promote=False, reason=str(error).rstrip("."))
    # Columns that only the champion reads may send more rows to quarantine, and so move the cuts.
    judged = [(champion, rival), *([(challenger, model)] if common != split else [])]
    unseen = [unseen_rows(folder, bundle._columns, common) for folder, bundle in judged]

    def masks() -> Iterator[np.ndarray]:
        return (np.logical_and.reduce(some) for some in zip(*(each() for each in unseen), strict=True))

    theirs = score_test_rows(rival, common, masks())
    if theirs.rows < config.min_rows:
        seen = rival._manifest.data
        since = f" (later than {show_time(seen.tuned_until or 0)} in {seen.time.name})" if seen.time else ""
        return _too_few(f"{theirs.rows:,} of {rows:,} test rows are new to the champion{since}", config)
    if common != split or theirs.rows < rows:
        ours = score_test_rows(model, common, masks())
    verdict = _compare(ours, theirs, config.margin, measure)
    if change := weight_change(rival._manifest.data, data):
        return verdict.model_copy(update={"reason": f"{verdict.reason}; {change}"})
    return verdict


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
    if (needed := {*champion._columns, *filter(None, [theirs.time])}) <= set(ours.columns):
        return split
    try:
        return split_data(source, [*ours.columns, *needed])
    except InputError as error:
        raise InputError(f"the champion cannot score these rows. {error}") from error


def _target(label: Column) -> str:
    return quote(label.name) + (f" in {', '.join(map(quote, label.positive))}" if label.positive else "")


def _compare(challenger: Scoreboard, champion: Scoreboard, margin: float | None, measure: str) -> Verdict:
    if not champion.has_both_classes:
        return Verdict(
            promote=False, reason="the test rows that are new to the champion are all of one class"
        )
    ours, theirs = challenger.log_loss(), champion.log_loss()
    margin = DEFAULT_MARGIN_SHARE * theirs if margin is None else margin
    promote = ours <= theirs + margin
    if promote:
        outcome = "beats" if ours < theirs else f"is within {margin:.2g} of"
    else:
        outcome = f"is over {margin:.2g} worse than"
    rows = f"{champion.rows:,} rows that neither has seen"
    return Verdict(
        promote=promote,
        reason=f"{measure} {ours:#.4g} {outcome} the champion's {theirs:#.4g} on {rows}",
        figures={"rows": champion.rows, "challenger_logloss": ours, "champion_logloss": theirs},
    )


def _too_few(shortage: str, config: PromotionConfig) -> Verdict:
    return Verdict(promote=False, reason=f"{shortage}, and promotion.min_rows is {config.min_rows:,}")
