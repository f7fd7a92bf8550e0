"""Whether a challenger should replace the champion."""

from pathlib import Path

import numpy as np

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.schema import PromotionConfig
from ctrflow.data.split import Source, split_data
from ctrflow.errors import InputError, quote
from ctrflow.evaluation.metrics import log_loss
from ctrflow.evaluation.stage import held_out_labels, held_out_scores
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
    """Judge on the challenger's test rows. Whatever cannot be judged keeps the champion."""
    model = Bundle(challenger)
    labels, scores = held_out_labels(split), held_out_scores(model, split)
    if len(labels) < config.min_rows:
        return _too_few(f"there are only {len(labels):,} test rows", config)
    data = model._manifest.data
    ours, constant = log_loss(labels, scores), log_loss(labels, data.clicks["train"] / data.rows["train"])
    figures = {"rows": len(labels), "challenger_logloss": ours, "constant_logloss": constant}
    if champion is None or not ours < constant:
        outcome = "beats" if ours < constant else "does not beat"
        baseline = f"the constant predictor's {constant:#.4g}"
        reason = f"log loss {ours:#.4g} {outcome} {baseline} on {len(labels):,} test rows"
        return Verdict(promote=ours < constant, reason=reason, figures=figures)

    rival = Bundle(champion)
    rival_data = rival._manifest.data
    if rival_data.label != data.label:
        reason = f"the champion predicts {quote(rival_data.label.name)}, not {quote(data.label.name)}"
        return Verdict(promote=False, reason=f"{reason}, so the two cannot be compared")
    if not (needed := {*rival._columns, *filter(None, [rival_data.time])}) <= {*model._columns, data.time}:
        try:
            split = split_data(source, list(needed))  # the same rows, in the champion's columns
        except InputError as error:
            return Verdict(promote=False, reason=f"the champion cannot score these rows. {error}".rstrip("."))
    unseen = unseen_rows(champion, rival._columns, split)
    if unseen.sum() < config.min_rows:
        since = (
            f" (later than {rival_data.tuned_until:.0f} in {rival_data.time.name})" if rival_data.time else ""
        )
        return _too_few(
            f"{unseen.sum():,} of {len(labels):,} test rows are new to the champion{since}", config
        )
    return _compare(labels[unseen], scores[unseen], held_out_scores(rival, split)[unseen], config.margin)


def _compare(
    labels: np.ndarray, challenger: np.ndarray, champion: np.ndarray, margin: float | None
) -> Verdict:
    if labels.min() == labels.max():
        return Verdict(
            promote=False, reason="the test rows that are new to the champion are all of one class"
        )
    ours, theirs = log_loss(labels, challenger), log_loss(labels, champion)
    margin = DEFAULT_MARGIN_SHARE * theirs if margin is None else margin
    promote = ours <= theirs + margin
    if promote:
        outcome = "beats" if ours < theirs else f"is within {margin:.2g} of"
    else:
        outcome = f"is over {margin:.2g} worse than"
    rows = f"{len(labels):,} rows that neither has seen"
    return Verdict(
        promote=promote,
        reason=f"log loss {ours:#.4g} {outcome} the champion's {theirs:#.4g} on {rows}",
        figures={"rows": len(labels), "challenger_logloss": ours, "champion_logloss": theirs},
    )


def _too_few(shortage: str, config: PromotionConfig) -> Verdict:
    return Verdict(promote=False, reason=f"{shortage}, and promotion.min_rows is {config.min_rows:,}")
