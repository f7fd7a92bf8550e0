"""Which of the config's columns feed which slot of which sparse input."""

from collections.abc import Collection, Mapping, Sequence

from ctrflow.errors import quote, suggest
from ctrflow.hugectr.model_file.graph import Feature, Slots
from ctrflow.hugectr.model_file.sections import Notes
from ctrflow.hugectr.options import SparseInputs


def assign_slots(
    inputs: Mapping[str, int],
    written: SparseInputs,
    features: Sequence[Feature],
    crosses: Collection[Feature],
    notes: Notes,
) -> dict[str, Slots]:
    """Choose the features of every slot, and return the slots of each sparse input by the input's name.

    `inputs` has each sparse input's number of slots. `written` is the config's `model.inputs`, and the inputs
    that it leaves out are filled from `features` in order. Raises a ValueError if a feature is left over.
    """
    slots: dict[str, Slots] = {}
    for name, entries in written.items():
        if name not in inputs:
            raise ValueError(f"model.inputs: the model reads no input {quote(name)}. {suggest(name, inputs)}")
        slots[name] = _as_written(name, inputs[name], entries, features)
    open_inputs = {name: count for name, count in inputs.items() if name not in slots}

    # As in HugeCTR's Wide & Deep model, the crosses go to the input that has a single slot.
    single = next((name for name, count in open_inputs.items() if count == 1), None)
    if single and len(open_inputs) > 1 and (wide := [f for f in _left(features, slots) if f in crosses]):
        slots[single] = _spread(single, open_inputs.pop(single), wide)

    left = _left(features, slots)
    in_turn = sum(open_inputs.values()) == len(left)  # as HugeCTR's own data files are laid out
    for name, count in open_inputs.items():
        if in_turn:
            slots[name], left = _spread(name, count, left[:count]), left[count:]
        else:
            slots[name] = _spread(name, count, left if count == len(left) else features)

    if unused := _left(features, slots):
        raise ValueError(
            f"no sparse input takes {quote(unused[0].name)}. Add it to model.inputs, or drop the column"
        )
    for name in inputs:
        if name not in written and slots[name] != tuple((feature,) for feature in features):
            layout = ", ".join(" + ".join(feature.name for feature in slot) for slot in slots[name])
            notes.add(f"The slots of {quote(name)} are: {layout}. Set model.inputs to choose others.")
    return slots


def _left(features: Sequence[Feature], slots: Mapping[str, Slots]) -> list[Feature]:
    """The features that are in no slot yet."""
    taken = {feature for some in slots.values() for slot in some for feature in slot}
    return [feature for feature in features if feature not in taken]


def _as_written(
    name: str, count: int, entries: Sequence[str | Sequence[str]], features: Sequence[Feature]
) -> Slots:
    """The slots of one input from its `model.inputs` entry: a list of columns, or an item for each slot."""

    def find(columns: Sequence[str]) -> tuple[Feature, ...]:
        names = [feature.name for feature in features]
        for column in columns:
            if column not in names:
                raise ValueError(
                    f"model.inputs: {quote(column)} is not a sparse feature. {suggest(column, names)}"
                )
        return tuple(feature for column in columns for feature in features if feature.name == column)

    columns = [entry for entry in entries if isinstance(entry, str)]
    if len(columns) == len(entries):
        return _spread(name, count, find(columns))
    if len(entries) != count:
        raise ValueError(
            f"{quote(name)} has slot_num {count}, but model.inputs gives it {len(entries)} slots"
        )
    return tuple(find([entry] if isinstance(entry, str) else entry) for entry in entries)


def _spread(name: str, count: int, features: Sequence[Feature]) -> Slots:
    """Divide the features, in order and as evenly as possible, among an input's `count` slots."""
    if len(features) < count:
        raise ValueError(
            f"{quote(name)} has slot_num {count}, but the config gives it only {len(features)} sparse "
            "features. List more columns, or change slot_num and the widths that follow from it"
        )
    starts = [-(-slot * len(features) // count) for slot in range(count + 1)]
    return tuple(tuple(features[starts[slot] : starts[slot + 1]]) for slot in range(count))
