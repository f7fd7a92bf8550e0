"""Describing raw columns, and finding them among a file's names."""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Literal

from ctrflow.config.data import NULLS, DataConfig
from ctrflow.config.features import FeaturesConfig, ListOptions
from ctrflow.config.item_details import AGE_STEPS, details_name, item_labels
from ctrflow.config.live import CounterConfig
from ctrflow.config.schema import Config
from ctrflow.errors import InputError, MissingColumn, quote, suggest
from ctrflow.records import Record
from ctrflow.stages import digest, settings_digest

NAMED_COLUMNS = 5  # how many missing columns a message names
MAX_COLUMNS = 20_000
FEED_AGE = "feed age"  # the live feature that says how long ago the newest event of any key was

Role = Literal["label", "time", "weight", "dense", "vector", "categorical", "multi_hot", "calendar", "group"]

# The roles that describe the logged event itself, and so never come from a side table.
OF_EVERY_ROW: tuple[Role, ...] = ("label", "time", "weight")
SINGLE_IDS: tuple[Role, ...] = ("categorical", "group")  # the roles that hold one id in each row


class Column(Record):
    """A raw column, and how to read it. Bundles store this, so that requests are read as the logs were.

    The role's type in `ctrflow.data.types` gives its checked form. A group is read as a categorical column
    is, but is no feature: it breaks metrics down, or identifies a row.
    """

    name: str
    role: Role
    nulls: tuple[str, ...] = NULLS  # the texts that mean null
    separator: str = "|"  # between the ids of a bag that is written as text
    positive: tuple[str, ...] | None = None  # for a label: the values or tests that mean a click
    time_format: str | None = None  # a unit such as ms, or a strptime pattern
    codes: int | None = None  # ids must be whole numbers under this
    length: int | None = None  # of a vector
    nullable: bool = False  # for a label after the main one: a null leaves the row out of its task
    # For a live feature, which is computed and is in no file: the digest of the definitions that give it.
    live: str | None = None

    @property
    def is_required(self) -> bool:
        """Whether every row of every log file must have a value."""
        return self.role in OF_EVERY_ROW and not self.nullable

    @property
    def holds_details(self) -> bool:
        """Whether the column holds the ages and labels of a live history's items. See `item_details`."""
        return bool(self.live and self.codes)

    @property
    @lru_cache(1 << 16)  # noqa: B019 (columns are small, and requests ask for this often)
    def key(self) -> str:
        """The column's name in a checked table.

        The key includes the role and the options, since two models, or two roles, can read one raw column in
        two ways.
        """
        options = self.model_dump(exclude={"name", "role"}, exclude_defaults=True)
        return f"{self.role}:{self.name}" + (f":{digest(options)[:8]}" if options else "")


def label_columns(data: DataConfig) -> list[Column]:
    """Returns the columns of `data.label`, with the main label first."""
    return [
        Column(name=name, role="label", nulls=data.nulls, positive=data.positive_of(name), nullable=task > 0)
        for task, name in enumerate(data.labels)
    ]


def label_column(data: DataConfig) -> Column:
    """Returns the column of the main label."""
    return label_columns(data)[0]


def time_column(data: DataConfig) -> Column | None:
    """Returns the column of `data.time`, if that is set."""
    return Column(name=data.time, role="time", time_format=data.time_format) if data.time else None


def weight_column(data: DataConfig) -> Column | None:
    """Returns the column of `data.weight`, if that is set."""
    return Column(name=data.weight, role="weight", nulls=data.nulls) if data.weight else None


def click_time_column(data: DataConfig, label: str) -> Column | None:
    """Returns the column of a label's click times, if `data.events` names one. It is null without a click."""
    if not ((events := data.events.get(label)) and events.time):
        return None
    return Column(name=events.time, role="calendar", time_format=events.time_format or data.time_format)


def click_time_key(label: str) -> str:
    """Returns the name under which a checked table holds a label's click times, as float64 seconds or null.

    Two labels' files may well use one name for their times, so the key names the label.
    """
    return f"click time:{label}"


def id_columns(data: DataConfig) -> list[Column]:
    """Returns the columns of `data.id`. The time among them is read as a time, whatever its spelling."""
    time = time_column(data)
    return [
        time if time and name == time.name else Column(name=name, role="group", nulls=data.nulls)
        for name in dict.fromkeys(data.id)
    ]


def run_columns(config: Config) -> list[Column]:
    """Returns the raw columns that the features read, and the groups that evaluation needs besides."""
    data = config.data
    read = {data.time, data.weight, *config.features.names}
    groups = [
        Column(name=n, role="group", nulls=data.nulls) for n in config.evaluation.names if n not in read
    ]
    features = [column for column in feature_columns(config.features, data) if not column.live]
    return list(dict.fromkeys([*features, *live_inputs(config.features, data), *groups]))


def feature_columns(features: FeaturesConfig, data: DataConfig) -> list[Column]:
    """Returns the columns that the features are fitted on: raw columns, and then the live features."""

    def codes(name: str) -> int | None:
        return features.id_columns[features.id_columns[name].vocabulary or name].codes

    return [
        *(Column(name=name, role="dense", nulls=data.nulls) for name in features.dense),
        *(
            Column(name=name, role="categorical", nulls=data.nulls, codes=codes(name))
            for name in features.categorical
        ),
        *(bag_column(name, bag, data.nulls, codes(name)) for name, bag in features.lists.items()),
        *(
            Column(
                name=name,
                role="calendar",
                nulls=data.nulls,
                time_format=options.time_format or (data.time_format if name == data.time else None),
            )
            for name, options in features.times.items()
        ),
        *(
            Column(name=name, role="vector", nulls=data.nulls, length=options.length)
            for name, options in features.vectors.items()
        ),
        *live_columns(features, data),
    ]


def bag_column(name: str, bag: ListOptions, nulls: tuple[str, ...], codes: int | None = None) -> Column:
    """Returns the column of a bag or a sequence. Its padding counts as a null, which in a bag is no id."""
    nulls = nulls if bag.padding is None else (*nulls, str(bag.padding))
    return Column(name=name, role="multi_hot", nulls=nulls, codes=codes, separator=bag.separator)


def live_inputs(features: FeaturesConfig, data: DataConfig) -> list[Column]:
    """Returns the raw columns that counters and histories read, in the order of `LiveConfig.names`.

    A multi-hot column makes a key as a whole. Any other is read as ids, whatever its role as a feature.
    """
    bags = features.lists
    return [
        bag_column(name, bags[name], data.nulls)
        if name in bags
        else Column(name=name, role="categorical", nulls=data.nulls)
        for name in (features.live.names if features.live else ())
    ]


def since_names(counter: CounterConfig) -> list[str]:
    """Returns the names of a counter's seconds since its key's first and last event."""
    return [f"since first({counter.name})", f"since last({counter.name})"]


def live_columns(features: FeaturesConfig, data: DataConfig) -> list[Column]:
    """Returns the live features: the feed's age, each counter's numbers, the histories and their details."""
    if not (live := features.live):
        return []
    numbers = [FEED_AGE]
    for counter in live.counters:
        for window in counter.windows:
            counted = ["rows", *(f"{label} rate" for label in data.labels)]
            numbers += [f"{what}({counter.name}, {window})" for what in counted]
        numbers += since_names(counter)
    clicks = [[label, click_time_column(data, label), events.window] for label, events in data.events.items()]
    read = [live_inputs(features, data), time_column(data), id_columns(data), label_columns(data), clicks]
    definitions = settings_digest([live, read])[:16]
    return [
        *(Column(name=name, role="dense", live=definitions) for name in numbers),
        *(Column(name=name, role="multi_hot", live=definitions) for name in live.histories),
        *(
            Column(
                name=details_name(name),
                role="multi_hot",
                codes=AGE_STEPS << item_labels(history, len(data.labels)),
                live=definitions,
            )
            for name, history in live.histories.items()
        ),
    ]


def fold(name: str) -> str:
    """Returns a name as names are compared: trimmed, case-folded and with composed accents."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


def find_columns(wanted: Iterable[str], present: Sequence[str], source: str) -> dict[str, int]:
    """Returns the index in `present` of each wanted name that is there.

    Names are compared by `fold`, but an exact match wins. `source` names the file in messages.
    """
    if len(present) > MAX_COLUMNS:
        raise InputError(f"{source} has {len(present):,} columns, and the limit is {MAX_COLUMNS:,}.")
    alike: dict[str, list[int]] = {}
    for position, name in enumerate(present):
        alike.setdefault(fold(name), []).append(position)
    names, found = dict.fromkeys(wanted), {}
    for name in names:
        matches = alike.get(fold(name), [])
        exact = [position for position in matches if present[position] == name]
        matches = exact or [position for position in matches if present[position] not in names]
        if len(matches) > 1:
            raise InputError(f"{source} has more than one column named {quote(name)}. Rename one.")
        if matches:
            found[name] = matches[0]
    return found


def require_columns(
    wanted: Sequence[str], present: Sequence[str], source: str, known: Iterable[str] = ()
) -> dict[str, int]:
    """Like `find_columns`, but raises MissingColumn if a wanted name is missing.

    `known` names the columns that have another use, which the message never offers in a missing one's place.
    """
    found = find_columns(wanted, present, source)
    if missing := [name for name in dict.fromkeys(wanted) if name not in found]:
        taken, more = set(found.values()), len(missing) - NAMED_COLUMNS
        used = set(map(fold, known))
        spare = [name for place, name in enumerate(present) if place not in taken and fold(name) not in used]
        named = ", nor ".join(map(quote, missing[:NAMED_COLUMNS])) + f", nor {more:,} more" * (more > 0)
        hint = suggest(missing[0], spare, "Its unused columns are") if spare else ""
        raise MissingColumn(f"{source} has no column {named}. {hint}".rstrip(), missing[0])
    return found
