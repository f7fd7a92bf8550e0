"""The gate's checks on one task's scores, which apply the config's thresholds to the evidence.

docs/gate.md explains each check.
"""

import math
from statistics import NormalDist

from ctrflow.config.promotion import PromotionConfig, in_log_loss
from ctrflow.errors import quote
from ctrflow.evaluation.gate.evidence import CONFIDENCE, STRICT_CONFIDENCE, Evidence, SliceDifference
from ctrflow.evaluation.gate.verdict import Check, SliceCheck, Status

POWER = 0.8  # the chance of a decision, with as many rows as an inconclusive verdict asks for
MIN_SLICE_BLOCKS = 20  # a slice with fewer users, or rows, is not judged

_normal = NormalDist().inv_cdf


def check_quality(evidence: Evidence, config: PromotionConfig, decay: float = 0.0) -> list[Check]:
    """Returns the checks `rows`, `log loss`, `decay`, `slices`, `signal` and `calibration`, in that order.

    With too few rows, it returns only the first. `decay` is the log loss that promotions have given away
    since the best champion.
    """
    rows = _rows(evidence, config)
    if rows.status != "passed":
        return [rows]
    if evidence.has_champion:
        loss = _log_loss(evidence, config)
        compared = [loss, _decay(evidence, config, decay, loss), _slices(evidence, config)]
    else:
        compared = [_skip(name, "there is no champion") for name in ("log loss", "decay", "slices")]
    alone = [_signal(evidence, config), _calibration(evidence, config)]
    if evidence.is_identical:  # whatever is wrong with these scores is being served already
        alone = [_skip(check.name, "the scores are the champion's", **check.figures) for check in alone]
    return [rows, *compared, *alone]


def _rows(evidence: Evidence, config: PromotionConfig) -> Check:
    """Checks that there are enough rows, clicks, non-clicks and users to judge on."""
    rows, clicks = evidence.challenger.rows, evidence.challenger.clicks
    counts = [
        (rows, config.min_rows, "rows", "min_rows"),
        (clicks, config.min_clicks, "clicks", "min_clicks"),
        (rows - clicks, config.min_clicks, "non-clicks", "min_clicks"),
        *[(evidence.blocks, config.min_users, "users", "min_users")] * evidence.by_user,
    ]
    figures: dict[str, float] = {"rows": rows, "clicks": clicks}
    if not (short := [count for count in counts if count[0] < count[1]]):
        reason = f"{rows:,} rows with {clicks:,} clicks, resampled by {'user' if evidence.by_user else 'row'}"
        return Check(name="rows", status="passed", reason=reason, figures=figures)
    have, need, what, key = short[0]
    needed = max(config.min_rows, *(math.ceil(rows * need / max(have, 1)) for have, need, _, _ in short))
    reason = f"too few rows: there are {have:,} {what} to judge on, and promotion.{key} is {need:,}"
    return _inconclusive("rows", reason, needed, figures)


def _log_loss(evidence: Evidence, config: PromotionConfig) -> Check:
    """Checks that the challenger's log loss is at most the margin above the champion's."""
    found, champion_loss, rows = evidence.difference, evidence.champion_loss, evidence.challenger.rows
    margin = in_log_loss(config.margin, champion_loss)
    figures = {
        "champion_logloss": champion_loss,
        "difference": found.estimate,
        "lower_bound": found.low,
        "upper_bound": found.high,
        "margin": margin,
    }
    reason = (
        f"log loss {evidence.challenger.log_loss():#.4g} against the champion's {champion_loss:#.4g} "
        f"on {rows:,} rows that neither has seen: at worst the difference is {found.high:+.2g} (95% bound), "
        f"{'within' if found.high <= margin else 'over'} the margin of {margin:.2g}"
    )
    return _within("log loss", evidence, margin, reason, figures)


def _decay(evidence: Evidence, config: PromotionConfig, before: float, loss: Check) -> Check:
    """Checks the difference against what earlier promotions have left of the margin.

    Otherwise the losses of challengers that are each just within the margin would add up.
    """
    after = max(before + evidence.difference.estimate, 0)
    figures = {"decay_before": before, "decay": after}
    if loss.status != "passed":
        return _skip("decay", "the log loss did not pass", **figures)
    left = max(in_log_loss(config.margin, evidence.champion_loss) - before, 0)
    reason = (
        f"promotions since the best champion gave away {before:.2g} of log loss, which leaves {left:.2g} of "
        f"the margin for this one's bound of {evidence.difference.high:+.2g}"
    )
    return _within("decay", evidence, left, reason, figures)


def _within(name: str, evidence: Evidence, margin: float, reason: str, figures: dict[str, float]) -> Check:
    """Passes a difference shown to be within `margin`, and otherwise fails one shown to be over 0."""
    found = evidence.difference
    if found.high <= margin:
        return Check(name=name, status="passed", reason=reason, figures=figures)
    if found.low > 0:
        return Check(
            name=name,
            status="failed",
            reason=f"{reason}, and the gap is too large to be chance",
            figures=figures,
        )
    # To estimate the rows needed, a challenger that looks worse is taken to be equal, since its estimate is
    # mostly noise. With no margin an equal challenger never passes, so the rows must show that it is worse.
    gap = margin - min(found.estimate, 0) or found.estimate
    reach = found.high - found.estimate
    return _inconclusive(name, reason, _rows_to_settle(evidence, gap, reach, CONFIDENCE), figures)


def _signal(evidence: Evidence, config: PromotionConfig) -> Check:
    """Checks that the challenger has learnt something.

    This applies with a champion too, since on broken labels a model that learnt nothing has the better log
    loss.
    """
    board, auc, covariance = evidence.challenger, evidence.auc, evidence.covariance
    # The constant is these rows' own click rate. Against the training rows' rate, any constant
    # could win by luck.
    loss, constant = board.log_loss(), board.constant_log_loss(board.click_rate())
    figures = {
        "challenger_logloss": loss,
        "constant_logloss": constant,
        "auc": auc,
        "covariance_lower_bound": covariance.low,
    }
    reason = (
        f"log loss {loss:#.4g} {'beats' if loss < constant else 'does not beat'} the constant predictor's "
        f"{constant:#.4g} on {board.rows:,} test rows, with AUC {auc:.4f}"
    )
    if auc < config.min_auc:
        reason = f"AUC {auc:.4f}, under promotion.min_auc of {config.min_auc:g}, on {board.rows:,} test rows"
        reason += "; its log loss does not beat the constant predictor's either" * (loss >= constant)
    # A change in the click rate can put both models behind the constant. The better model should still serve.
    if auc < config.min_auc or not (loss < constant or evidence.has_champion):
        return Check(name="signal", status="failed", reason=reason, figures=figures)
    if covariance.low > 0:
        return Check(name="signal", status="passed", reason=reason, figures=figures)
    reach = covariance.estimate - covariance.low
    needed = _rows_to_settle(evidence, covariance.estimate, reach, STRICT_CONFIDENCE)
    return _inconclusive("signal", f"{reason}, but that could be luck", needed, figures)


def _calibration(evidence: Evidence, config: PromotionConfig) -> Check:
    """Checks that the challenger predicts about as many clicks as there are.

    A change in the click rate miscalibrates every model, so the challenger may be as far off as the champion.
    """
    board, found = evidence.challenger, evidence.observed_over_predicted
    reference_ratio = max(evidence.reference_mean_score, 1e-7) / board.click_rate()
    limit = max(reference_ratio, 1 / reference_ratio) * (1 + config.calibration_margin)
    least = max(found.low, 1 / found.high, 1)
    figures = {
        "predicted_over_observed": 1 / found.estimate,
        "rival_predicted_over_observed": reference_ratio,
        "calibration_factor_shown": least,
        "calibration_factor_allowed": limit,
        "calibration_error": board.calibration_error(),
    }
    reference = "the champion" if evidence.has_champion else "the training rows' click rate"
    reason = (
        f"it predicts {1 / found.estimate:.3f} times the clicks observed, "
        f"and {reference} {reference_ratio:.3f} times"
    )
    if least > limit:
        reason += f": it is off by a factor of at least {least:.3f}, where {limit:.3f} is allowed"
    return Check(name="calibration", status=_status(least <= limit), reason=reason, figures=figures)


def _slices(evidence: Evidence, config: PromotionConfig) -> Check:
    """Checks that no slice is shown to be worse by more than the slice margin."""
    if not evidence.slices:
        return _skip("slices", "none is named")
    count = sum(piece.blocks >= MIN_SLICE_BLOCKS for piece in evidence.slices)
    pieces = tuple(_slice(piece, count, config) for piece in evidence.slices)
    failed = [piece for piece in pieces if piece.status == "failed"]
    reason = f"{len(failed) or 'none'} of {count} slices {'are' if failed[1:] else 'is'} shown to be worse"
    if failed:
        worst = max(failed, key=lambda piece: (piece.lower_bound or 0) - piece.margin)
        reason += (
            f": where {quote(worst.column)} is {worst.label}, log loss rises by {worst.difference:.2g} "
            f"from {worst.champion_logloss:#.4g} on {worst.rows:,} rows"
        )
    if count < len(pieces):
        reason += f" ({len(pieces) - count} more have too few {'users' if evidence.by_user else 'rows'})"
    return Check(
        name="slices",
        status=_status(not failed) if count else "skipped",
        reason=reason,
        figures={"slices_judged": count, "slices_failed": len(failed)},
        slices=pieces,
    )


def _slice(piece: SliceDifference, count: int, config: PromotionConfig) -> SliceCheck:
    """Judges one slice. All `count` slices share one 5% risk of a false alarm (Bonferroni).

    The bound uses Student's t, since the bootstrap cannot estimate tails that thin.
    """
    margin = in_log_loss(config.slice_margin, piece.champion_loss)
    low = None
    if piece.blocks >= MIN_SLICE_BLOCKS:
        z = _normal(1 - (1 - CONFIDENCE) / count)
        student = z * (1 + (z * z + 1) / (4 * (piece.blocks - 1)))  # Student's t, to first order
        low = piece.difference - student * piece.error
    return SliceCheck(
        column=piece.column,
        label=piece.label,
        status="skipped" if low is None else _status(low <= margin),
        rows=piece.rows,
        champion_logloss=piece.champion_loss,
        difference=piece.difference,
        lower_bound=low,
        margin=margin,
    )


def _rows_to_settle(evidence: Evidence, gap: float, reach: float, confidence: float) -> int:
    """Estimates the rows that would decide a check, to two significant digits.

    The bound now lies `reach` from its estimate, and must come within `gap` of it. That distance shrinks with
    the square root of the rows.
    """
    ratio = min(max(reach / gap, 1), 1000) if gap > 0 else 1000
    rows = math.ceil(evidence.challenger.rows * (ratio * (1 + _normal(POWER) / _normal(confidence))) ** 2)
    return round(rows, 2 - len(str(rows)))


def _inconclusive(name: str, reason: str, needed: int, figures: dict[str, float]) -> Check:
    reason = f"{reason}; about {needed:,} test rows are needed"
    return Check(name=name, status="inconclusive", reason=reason, figures={**figures, "rows_needed": needed})


def _skip(name: str, reason: str, **figures: float) -> Check:
    return Check(name=name, status="skipped", reason=reason, figures=figures)


def _status(passes: bool) -> Status:
    return "passed" if passes else "failed"
