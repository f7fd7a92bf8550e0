"""Drafting a commented config from a sample of the data, for `ctrflow init` and `ctrflow.fit`."""

import json
import logging
import math
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pyarrow as pa
from ruamel.yaml import YAML

from ctrflow.config.data import NULLS, FileFormat
from ctrflow.config.features import RoleName
from ctrflow.config.location import Location
from ctrflow.config.schema import Config
from ctrflow.data.inference.dates import Dates, fitness, follows_time, why_unfit
from ctrflow.data.inference.groups import find_group, find_positions
from ctrflow.data.inference.label import LabelGuess, guess_label
from ctrflow.data.inference.live import HISTORY_LENGTH, draft_live
from ctrflow.data.inference.roles import Guess, guess_role, words_of
from ctrflow.data.inference.sample import MAX_BAD_SHARE, Sample, draw_sample
from ctrflow.data.sources.config_paths import moved_path
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.locations import find_data
from ctrflow.data.sources.merlin import SCHEMA, read_roles, schema_beside
from ctrflow.data.sources.source import Source, preview
from ctrflow.data.sources.tables.part import TablePart
from ctrflow.data.sources.urls import is_url
from ctrflow.data.values.columns import find_columns, require_columns, run_columns
from ctrflow.errors import InputError, MissingColumn, quote
from ctrflow.wording import counted, unused_name

log = logging.getLogger(__name__)

_CLICK_FILES = (
    "If the clicks lie in files of their own, write the config by hand, with data.events and data.id."
)
GENERIC_NAMES = ("config", "ctrflow", "pipeline")  # file names that make poor names for a model


@dataclass
class Draft:
    """A config that is being drafted, with the comments that explain it."""

    name: str
    heading: str
    data: dict[str, tuple[Any, str]]  # each key of the `data` section, with its value and a comment
    guesses: dict[str, Guess] = field(default_factory=dict)
    bad_rows: dict[str, float] = field(default_factory=dict)  # the estimated number, by cause
    # Settings that are written commented out, each with a comment.
    hints: list[tuple[str, str]] = field(default_factory=list)
    live: list[str] = field(default_factory=list)  # the lines of `features.live`
    group: str | None = None  # for `evaluation.group`

    def fields(self) -> dict[str, Any]:
        """Returns the config as the dict that its text stands for."""
        return dict(YAML(typ="safe", pure=True).load(self.text()))

    def text(self) -> str:
        """Returns the config as YAML, with a comment on each guess."""
        lines = [f"# {self.heading}", _line(f"name: {_yaml(self.name)}", "of the model"), "data:"]
        lines += [_line(f"  {key}: {_yaml(value)}", why) for key, (value, why) in self.data.items()]
        lines += [_line(f"  # {setting}", why) for setting, why in self.hints]
        lines.append("features:")
        for role in get_args(RoleName):
            columns = {name: guess for name, guess in self.guesses.items() if guess.role == role}
            lines += [f"  {role}:"] * bool(columns)
            for name, guess in columns.items():
                lines.append(
                    _line(f"    {_yaml(name)}: {_yaml(guess.options) if guess.options else ''}", guess.why)
                )
        lines += self.live
        lines += ["  # Left out:"] * bool(self.left_out()) + [f"  #   {reason}" for reason in self.left_out()]
        lines.append(_line("model: {type: dcn_v2}", "or dcn, deepfm, din, dlrm, ple, wide_deep"))
        if self.group:
            why = "its rows were shown together, so rankings are measured within it"
            lines.append(_line(f"evaluation: {_yaml({'group': self.group})}", why))
        return "\n".join(lines) + "\n"

    def left_out(self) -> list[str]:
        """Returns a line for each column that got no role, with the reason."""
        time = self.data.get("time", [None])[0]
        return [f"{quote(name)}: {g.why}" for name, g in self.guesses.items() if not g.role and name != time]

    def try_out(self, folder: Path) -> None:
        """Checks the first rows as a run would, and raises the InputError that the run would stop with."""
        config = Config.model_validate(self.fields())
        preview(Source.open(config.data, folder), run_columns(config))


def draft_config(
    data: Location, labels: list[str], positive: list[str] | None, form: FileFormat, output: Path | None
) -> str:
    """Returns the text of a config for `data`. It warns if a run would stop on that config.

    `labels` has the main label first, and `positive` belongs to that label. `output` is where the caller will
    write the config, which decides the model's name and the relative path of the data.
    """
    draft = make_draft(data, labels, positive, form, output)
    if "max_bad_rows" in draft.data:
        log.warning("Warning: %s.", draft.data["max_bad_rows"][1])
    try:
        draft.try_out(output.parent if output else Path())
    except InputError as error:
        log.warning("Warning: this config will not run until this is fixed: %s", error)
    return draft.text()


def make_draft(
    data: Location,
    labels: list[str],
    positive: list[str] | None,
    form: FileFormat,
    output: Path | None = None,
    times: Collection[str] | None = None,
    reserved: Collection[str] = (),
) -> Draft:
    """Guesses a config from a sample of `data`. The first arguments are those of `draft_config`.

    `times` holds the column that the user has chosen for `data.time`, or is empty if the user wants none. If
    it is None, the draft chooses. The `reserved` columns, such as the weight, get no role.
    """
    files, folder = find_data(data, Path()), output.parent if output else Path()
    form = _with_layout(form, files[0])
    try:
        sample = draw_sample(files, form, labels[0])
    except MissingColumn as error:
        raise InputError(error, _CLICK_FILES) from None
    extent = f"{'all' if sample.is_all else 'the first'} {sample.rows_read:,} rows"
    drawn = f"{sample.rows:,} of {extent}" if sample.rows < sample.rows_read else extent
    heading = f"Drafted from {drawn}. The roles are guesses, so read them."
    draft = Draft(
        _name(output, data),
        heading,
        {
            key: (value, "")
            for key, value in _seen_from(folder, data).model_dump(exclude_defaults=True).items()
        },
    )
    draft.data |= {key: (value, "") for key, value in form.model_dump(exclude_defaults=True).items()}

    present = list(sample.columns)
    others = [present[at] for at in require_columns(labels[1:], present, str(files[0]), labels).values()]
    read = {sample.label: guess_label(sample, sample.label, positive)}
    read |= {name: guess_label(sample, name, None) for name in others if name != sample.label}
    _describe_labels(read, sample, draft)
    if form.format == "nvtabular":
        roles = read_roles(schema_beside(files[0]), set(read))
        draft.guesses = {
            n: Guess(role, "by the schema", o) for role, some in roles.items() for n, o in some.items()
        }
    else:
        taken = find_columns(reserved, present, str(files[0])).values()
        columns = {n: own for place, (n, own) in enumerate(sample.columns.items()) if place not in taken}
        if times:
            times = [present[place] for place in require_columns([*times], present, str(files[0])).values()]
        _pick_roles(replace(sample, columns=columns), read, form, draft, times)
    if not any(guess.role for guess in draft.guesses.values()):
        raise InputError(
            f"{files[0]} has no column to learn from. {'; '.join(draft.left_out()[:10])}".strip()
        )
    for reason in draft.left_out():
        log.info("%-9s %s", "left out", reason)
    if bad_rows := {cause: math.ceil(rows) for cause, rows in draft.bad_rows.items() if rows}:
        why = "rows go to a quarantine file: " + ", ".join(
            f"about {n:,} {why}" for why, n in bad_rows.items()
        )
        draft.data["max_bad_rows"] = 2 * sum(bad_rows.values()), why
    return draft


def _seen_from(folder: Path, data: Location) -> Location:
    """Returns the location as a config in `folder` gives it, since relative paths start from there."""

    def moved(path: str) -> str:
        return moved_path(path, lambda relative: os.path.relpath(Path.cwd() / relative, folder.resolve()))

    if data.sql:
        return Location(sql=data.sql.model_copy(update={"url": moved(data.sql.url)}))
    return data.with_path(moved)


def _name(output: Path | None, data: Location) -> str:
    """Returns the model's name: that of the config file, or that of the data if the file's is generic."""
    is_named = output and output.stem.lower() not in GENERIC_NAMES
    own = data.path or (data.iceberg.table.split(".")[-1] if data.iceberg else "")
    stem = Path(str(output if is_named else DataFile(own))).name.split(".")[0]
    return re.sub(r"[^A-Za-z0-9_-]+", "-", stem).strip("-_")[:60] or "model"


def _with_layout(form: FileFormat, file: DataFile) -> FileFormat:
    """Returns `form` with its format set, if the file has Criteo's or NVTabular's layout."""
    if form.format != "auto" or form.columns or isinstance(file, TablePart):
        return form
    if not is_url(file.url) and (Path(file.url).parent / SCHEMA).is_file():
        return form.model_copy(update={"format": "nvtabular"})
    with file.stream() as stream:
        first = stream.readline(4096)
    if re.match(rb"[01](\t-?\d*){13}(\t([0-9a-f]{8})?){26}\s*$", first):
        return form.model_copy(update={"format": "criteo"})
    return form


def _describe_labels(labels: dict[str, LabelGuess], sample: Sample, draft: Draft) -> None:
    """Adds `label` and `positive` to the draft, and estimates the malformed and badly labelled rows."""
    rates = ", ".join(f"{np.nanmean(label.clicks):.1%}" for label in labels.values())
    draft.data["label"] = list(labels) if len(labels) > 1 else sample.label, f"{rates} of the rows are clicks"
    positive = {
        name: label.positive[0] if len(label.positive) == 1 else label.positive
        for name, label in labels.items()
        if label.positive
    }
    if positive:
        doubts = "; ".join(dict.fromkeys(label.doubt for label in labels.values() if label.doubt))
        draft.data["positive"] = positive if len(labels) > 1 else positive[sample.label], doubts
    if sample.malformed.rows > MAX_BAD_SHARE * sample.rows_read:
        raise InputError(
            f"{counted(sample.malformed.rows, 'row is', 'rows are')} malformed. "
            f"The first is {sample.malformed.first}"
        )
    draft.bad_rows["malformed"] = sample.malformed.rows
    for label in labels.values():
        cause = f"with a label of {label.unread}"
        draft.bad_rows[cause] = draft.bad_rows.get(cause, 0) + label.bad_share * sample.rows_read


def _labelled(sample: Sample, label: LabelGuess) -> tuple[Sample, np.ndarray]:
    """Returns the sampled rows that have this label, and the label's values in those rows."""
    has_label = ~np.isnan(label.clicks)
    columns = {name: list(compress(values, has_label)) for name, values in sample.columns.items()}
    return replace(sample, columns=columns), label.clicks[has_label].astype(np.int8)


def _pick_roles(
    sample: Sample,
    labels: dict[str, LabelGuess],
    form: FileFormat,
    draft: Draft,
    times: Collection[str] | None,
) -> None:
    """Guesses each column's role from the main label. A column that gives away any label is left out."""
    by_label = {name: _labelled(sample, label) for name, label in labels.items()}
    sample, clicks = by_label.pop(sample.label)
    guesses = draft.guesses = {
        name: guess_role(name, values, clicks, sample, form.decimal)
        for name, values in sample.columns.items()
        if name not in labels
        and not any(isinstance(value, dict) for value in values)  # a struct's fields are columns instead
    }
    for label, (rows, clicks) in by_label.items():
        for name in [name for name, guess in guesses.items() if guess.role]:
            if (guess := guess_role(name, rows.columns[name], clicks, rows, form.decimal)).is_leak:
                guesses[name] = replace(guess, why=f"for {quote(label)}, {guess.why}")
    guesses |= {name: Guess(None, why) for name, why in sample.left_out.items()}
    dates = _pick_time(sample, draft, times)
    seconds = dates.seconds if dates and dates.is_real else None
    if group := find_group(sample.columns, guesses, seconds):
        draft.group = group
        guesses[group] = Guess(None, "it identifies the rows that were shown together, and never comes again")
        for name, top in find_positions(sample.columns, guesses, group).items():
            why = "the row's place in its ranking; remove serve_as if requests know it"
            guesses[name] = replace(guesses[name], why=why, options=guesses[name].options | {"serve_as": top})
    if dates and dates.is_real:
        _pick_live(sample, dates, labels[sample.label].clicks, draft)
    if nulls := sorted(frozenset[str]().union(*(guess.nulls for guess in guesses.values()))):
        draft.data["nulls"] = [*NULLS, *nulls], f"the usual, and {', '.join(map(quote, nulls))} among numbers"
    for name, bag in guesses.items():
        # A bag shares the vocabulary of a column with mostly the same ids. Whole numbers overlap by chance.
        if bag.role == "multi_hot" and not all(item.isdigit() for item in bag.ids):
            for other, guess in guesses.items():
                if guess.role == "categorical" and 2 * len(bag.ids & guess.ids) > max(
                    len(bag.ids), len(guess.ids)
                ):
                    why = f"{bag.why}, which are those of {quote(other)}"
                    guesses[name] = replace(bag, why=why, options=bag.options | {"vocabulary": other})


def _pick_time(sample: Sample, draft: Draft, chosen: Collection[str] | None) -> Dates | None:
    """Chooses the column to split by, and returns its times.

    `chosen` is `times` of `make_draft`. Columns that only follow the time are left out.
    """
    times = {name: guess.dates for name, guess in draft.guesses.items() if guess.dates}
    if chosen is None:
        unfit = {name: why for name, dates in times.items() if (why := why_unfit(name, dates))}
    else:
        draft.guesses |= {
            name: Guess(None, "it only orders the rows") for name in chosen if name not in times
        }
        times, unfit = {name: times[name] for name in chosen if name in times}, {}
    if not (fit := [name for name in times if name not in unfit]):
        reasons = "".join(f"; {quote(name)} {why}" for name, why in unfit.items())
        draft.hints.append(("time:", f"none, so rows are split in file order{reasons}"))
        if unfit:
            log.warning("Warning: rows will be split in file order%s.", reasons)
        return None
    time = max(fit, key=lambda name: fitness(name, words_of(name), times[name]))
    dates = times[time]
    draft.data["time"] = time, "the earliest rows train, and the latest test"
    draft.bad_rows["with no time"] = np.isnan(dates.seconds).mean() * sample.rows_read
    if dates.time_format:
        draft.data["time_format"] = dates.time_format, dates.doubt
    if dates.is_real:
        draft.hints.append(
            ("split: {validation: 1d, test: 1d}", "the default is at most a tenth of the rows each")
        )
        draft.hints.append(("label_delay: 1h", "withholds rows whose clicks may still come"))
    for name, guess in draft.guesses.items():
        if guess.role == "categorical" and follows_time(sample.columns[name], dates):
            draft.guesses[name] = Guess(
                None, "it follows the time, so new rows will have values that training lacks"
            )
    return dates


def _pick_live(sample: Sample, dates: Dates, clicks: np.ndarray, draft: Draft) -> None:
    """Drafts the counters and the history.

    `clicks` is the main label, with NaN in the rows that `sample` lacks.
    """
    ids, bags = {}, [name for name, guess in draft.guesses.items() if guess.role == "multi_hot"]
    for name, guess in draft.guesses.items():
        if guess.role in ("categorical", "multi_hot") and "serve_as" not in guess.options:
            texts = [None if value is None else str(value) for value in sample.columns[name]]
            texts = [None if text in ("", *NULLS) else text for text in texts]
            ids[name] = np.asarray(pa.array(texts, pa.string()).dictionary_encode().indices.fill_null(-1))
    labels, share = clicks[~np.isnan(clicks)], sample.rows / sample.rows_read
    if not (live := draft_live(ids, bags, dates.seconds, labels, share)):
        return
    lines = draft.live = [
        _line("  live:", "from earlier rows; the server needs a feed of events to stay fresh")
    ]
    lines.append(_line("    lag: 5min", "how long an event may take to reach the server"))
    lines += [
        _line(f"    expiry: {live.expiry}", "a key is forgotten after this long without an event")
    ] * bool(live.expiry)
    lines.append(
        _line("    counters:", "rows and click rates, and the time since the first and the last row")
    )
    for by, windows in live.counters:
        lines.append(
            f"      - {{by: {_yaml(by if len(by) > 1 else by[0])}, windows: [{', '.join(windows)}]}}"
        )
    if live.history:
        item, user = live.history
        name = unused_name(f"past_{item}", sample.columns)
        options = {"of": item, "by": user, "last": HISTORY_LENGTH}
        lines += [
            _line("    histories:", "the last values, with their labels and ages"),
            f"      {_yaml(name)}: {_yaml(options)}",
        ]


def _line(setting: str, comment: str) -> str:
    return f"{setting:<38}  # {comment}" if comment else setting


def _yaml(value: Any) -> str:
    """Returns a value as YAML on one line, with quotes only where they are needed."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_yaml(key)}: {_yaml(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_yaml, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"[A-Za-z_][\w./-]*", value) and value.lower() not in ("true", "false", "null"):
        return value
    return '"' + "".join(c if c.isprintable() and c not in '"\\' else _escaped(c) for c in value) + '"'


def _escaped(character: str) -> str:
    return json.dumps(character)[1:-1] if character in '"\\\t\n' else f"\\U{ord(character):08x}"
