"""Whether a challenger can be compared with the champion, and whether it can serve the champion's callers."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ctrflow.bundle.format.signature import BLEND
from ctrflow.bundle.scoring import Bundle
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.stage import SplitSummary, split_data
from ctrflow.data.types import type_of
from ctrflow.data.values.cells import BadValue
from ctrflow.data.values.columns import Column, fold
from ctrflow.errors import InputError, quote
from ctrflow.features.live.features import LiveFeatures
from ctrflow.features.live.stage import replay_with
from ctrflow.features.state import Constant


def rows_for_both(champion: Bundle, source: Source, split: Path) -> Path:
    """Returns `split` if it has the champion's columns, and otherwise a new split of the same files that has.

    Each model's live features are replayed by that model's own definitions. This raises an InputError if the
    champion predicts another main label, or cannot score those rows.
    """
    data, champion_data = SplitSummary.read(split), champion.manifest.data
    if not data.main_task.has_target_of(champion_data.main_task):
        raise InputError(
            f"the champion predicts {champion_data.main_task.target}, not {data.main_task.target}, "
            "so the two cannot be compared."
        )
    needed = needed_columns(champion)
    ours, theirs = (live.definitions if live else None for live in (LiveFeatures.of(split), champion.live))
    has_columns = needed <= set(data.columns)
    is_shared = not theirs or (ours is not None and ours.digest == theirs.digest)
    if has_columns and is_shared:
        return split
    if data.continues and (ours or theirs):  # a retrain's split lacks the earlier rows that a replay needs
        raise InputError("the champion has changed since this retrain began, and needs other live features.")
    try:
        if not has_columns:
            split = split_data(source, [*data.columns, *needed])
            split = replay_with(ours, split) if ours else split
        return replay_with(theirs, split) if theirs and not is_shared else split
    except InputError as error:
        raise InputError(f"the champion cannot score these rows. {error}") from error


def needed_columns(model: Bundle) -> set[Column]:
    """Returns the raw columns that `model` needs to score a split's rows, and to recognise seen ones."""
    data = model.manifest.data
    needed = {
        *model.signature.inputs,
        *data.identity(model.features.columns).needed,
        *filter(None, [data.time]),
    }
    if model.live:
        needed |= {*model.live.definitions.event_columns, *model.live.definitions.labels}
    return needed


def changes_for_callers(challenger: Bundle, champion: Bundle) -> Iterator[str]:
    """Yields a clause for each way in which the challenger would break the champion's callers.

    A challenger with any such change needs a person's approval.
    """
    sent = {(fold(column.name), column.length) for column in champion.signature.inputs}
    inputs = challenger.signature.inputs
    if added := list(dict.fromkeys(c.name for c in inputs if (fold(c.name), c.length) not in sent)):
        yield (
            f"it needs the column{'s' * (len(added) > 1)} {', '.join(map(quote, added))}, which callers "
            "of the champion need not send, so update them first"
        )
    if resized := _resized_side_columns(challenger, champion):
        yield (
            f"it takes {', '.join(map(quote, resized))} with another length than the champion does, "
            "so update the callers that send it first"
        )
    data, outputs = challenger.manifest.data, challenger.signature.output_tasks
    lost = [
        output.name
        for output, task in zip(champion.signature.outputs, champion.manifest.data.tasks, strict=True)
        if output.name not in outputs or data.number_of(task) is None
    ]
    lost += [BLEND] * bool(champion.signature.blend and not challenger.signature.blend)
    if lost:
        yield (
            f"it lacks the champion's output{'s' * (len(lost) > 1)} {', '.join(map(quote, lost))}, or counts "
            "other values as clicks there, so update the callers first"
        )


def _resized_side_columns(challenger: Bundle, champion: Bundle) -> list[str]:
    """Returns the challenger's optional inputs that the champion takes with another vector length.

    A request may send a side table's column, as for a new item. The challenger would refuse that request.
    """
    before = [*champion.signature.inputs, *champion.signature.optional_inputs]
    lengths = {fold(column.name): column.length for column in before}
    return [
        column.name
        for column in challenger.signature.optional_inputs
        if lengths.get(fold(column.name), column.length) != column.length
    ]


def weight_change(champion: SplitSummary, now: SplitSummary) -> str | None:
    """Returns a remark if the champion was trained with other sample weights than today's.

    Both models are judged with today's weights, which favours the model that was trained with them.
    """
    before, after = (data.weight and fold(data.weight.name) for data in (champion, now))
    if before == after:
        return None
    weights = f"with the weights in {quote(champion.weight.name)}" if champion.weight else "without weights"
    return f"the champion was trained {weights}"


def lacking_constants(model: Bundle, challenger: Bundle) -> list[Constant]:
    """Returns the challenger's `serve_as` values, for the columns that `model` still takes from its rows.

    Requests cannot know such a column. With its logged values, a champion would look better than it serves.
    """
    values = {fold(constant.column.name): constant.value for constant in challenger.features.constants}
    constants = []
    for column in (column for column in model.features.variable_columns if fold(column.name) in values):
        with suppress(BadValue):  # the column has another role here, which takes no such value
            type_of(column).read_one(column, value := values[fold(column.name)])
            constants.append(Constant(column=column, value=value))
    return constants
