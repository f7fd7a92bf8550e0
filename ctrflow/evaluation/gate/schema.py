"""The schema check, which compares the newest rows with the champion's test rows before any training."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ctrflow.bundle.scoring import Bundle
from ctrflow.data.profiling.stage import ColumnProfile, PartProfile, Profile, sample
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import SplitSummary
from ctrflow.errors import MAX_NAME, InputError, quote
from ctrflow.evaluation.gate.compatibility import rows_for_both, weight_change
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.state import FittedFeatures

MIN_ROWS = 50  # profiles of fewer rows are not compared
SHARE_RISE = 0.3  # the rise in the share of nulls, or of unknown ids, that counts as a change
UNIT_RATIO = 30  # the factor by which a column's quartiles must move to count as a change of unit
CLICK_RATIO, MIN_CLICKS = 2, 30  # the factor in the click rate that counts, and the clicks needed to see it


class Change(NamedTuple):
    """One difference between the newest rows and the champion's test rows."""

    text: str  # whole sentences for the user
    # Whether the data looks broken; drift never stops a run, since it calls for retraining.
    stops: bool = False


def find_changes(champion: Path, source: Source, split: Path, profile: Path) -> list[Change]:
    """Returns how a split's test rows differ from the champion's. The paths are the stages' folders."""
    bundle = Bundle(champion)
    try:
        common = rows_for_both(bundle, source, split)
    except InputError as error:
        return [Change(str(error), stops=True)]
    changes = list(_weight_changes(bundle.manifest.data, SplitSummary.read(split)))
    before, now = Profile.read(champion).test, Profile.read(profile).test
    if min(before.sampled_rows, now.sampled_rows) < MIN_ROWS:
        return changes
    earlier = {(entry.column.role, entry.column.name): entry for entry in before.columns}
    changes += _click_changes(before, now)
    for entry in (entry for entry in now.columns if not entry.column.live):  # counts grow by their nature
        if match := earlier.get((entry.column.role, entry.column.name)):
            changes += _column_changes(match, entry)
    inputs = bundle.encode_table(bundle.as_requests(sample(common, "test")))
    for name, share in unknown_shares(bundle.features, inputs).items():
        usual = bundle.manifest.unknown_shares.get(name, 1)
        if share > usual + SHARE_RISE:
            text = f"the champion does not know {share:.0%} of the newest ids of {quote(name)}"
            changes.append(Change(f"{text}, up from {usual:.0%}."))
    return changes


def unknown_shares(features: FittedFeatures, inputs: Inputs) -> dict[str, float]:
    """Returns the share of unknown ids in `inputs` for each feature with a vocabulary, by its name."""
    shares = {}
    for number, feature in enumerate(features.sparse):
        unknown, ids = features.coders[feature.coder].unknown, inputs.sparse(number).indices
        if unknown.stop and len(ids):
            shares[feature.name] = float(((unknown.start <= ids) & (ids < unknown.stop)).mean())
    return shares


def _weight_changes(before: SplitSummary, now: SplitSummary) -> Iterator[Change]:
    if change := weight_change(before, now):
        weights = f"with those in {quote(now.weight.name)}" if now.weight else "without any"
        yield Change(f"{change}, and will be judged {weights}. Check data.weight.")


def _click_changes(before: PartProfile, now: PartProfile) -> Iterator[Change]:
    low, high = sorted([before.click_rate, now.click_rate])
    if high > CLICK_RATIO * low and high * min(before.rows, now.rows) >= MIN_CLICKS:
        yield Change(
            f"the click rate of the newest rows is {now.click_rate:.3g}, and was {before.click_rate:.3g}. "
            "If clicks arrive late, set data.label_delay."
        )


def _column_changes(before: ColumnProfile, now: ColumnProfile) -> Iterator[Change]:
    name = f"column {quote(now.column.name, MAX_NAME)}"
    if now.null_share > before.null_share + SHARE_RISE:
        text = f"{name} is empty in {now.null_share:.0%} of the newest rows, up from {before.null_share:.0%}."
        yield Change(text, stops=now.null_share >= 0.99 and before.null_share <= 0.5)
    elif now.column.role == "dense" and before.quantiles and now.quantiles:
        # If all three quartiles move by about one large factor, the unit has changed, as from euros to cents.
        ratios = [
            new / old for old, new in zip(before.quantiles[1:4], now.quantiles[1:4], strict=True) if old
        ]
        is_large = len(ratios) > 1 and (min(ratios) > UNIT_RATIO or 0 < max(ratios) < 1 / UNIT_RATIO)
        if is_large and max(ratios) < 3 * min(ratios):
            text = f"{name} seems to have another unit: its median is {now.quantiles[2]:.4g}, and was "
            yield Change(f"{text}{before.quantiles[2]:.4g}.", stops=True)
