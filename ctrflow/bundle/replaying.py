"""Scoring files whose rows are also events, so that each row gets its live features as in training."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.bundle.files import ScoredTable, open_to_score
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.data import FileFormat
from ctrflow.data.clicks.files import ClickFiles
from ctrflow.data.clicks.matching import Clicks
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.side_tables import own_columns
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.row_estimate import RowEstimate, file_sizes
from ctrflow.data.storage.dictionaries import compact
from ctrflow.data.storage.partitions import (
    added_columns_path,
    partition_sizes,
    read_partition,
    regroup,
    write_partition,
)
from ctrflow.data.values.columns import Column, id_columns
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.environment import home
from ctrflow.errors import InputError, quote
from ctrflow.features.executors import Executor
from ctrflow.features.live.events import Channel, milliseconds, with_clicks
from ctrflow.features.live.replay import Partition, Replay
from ctrflow.progress import progress

_ROW = "row number"


def replay_files(
    bundle: Bundle,
    files: Sequence[DataFile],
    form: FileFormat,
    also: Sequence[Column] = (),
    click_files: Sequence[ClickFiles] = (),
) -> Iterator[ScoredTable]:
    """Yields what `score_files` does, after replaying the files, which must have times and labels.

    The replay goes on from the bundle's state, in which a row that it has already counts once. If the files
    reach back further than that state is exact, it starts from nothing instead, as training did.

    A label that none of the files has is joined from its `click_files`.
    """
    if not (live := bundle.live):
        raise InputError(
            "This model has no live features, so there is nothing to replay. Leave out --replay."
        )
    joined = _clicks_to_join(bundle, files, form, click_files)
    home().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home(), prefix=".scores-") as scratch:
        origins, partitions, earliest = list[DataFile](), list[Partition](), np.inf
        estimate = RowEstimate(file_sizes(files))
        with progress("replay: reading", None) as advance:
            for file in files:
                for table in regroup(_events(bundle, file, form, also, joined)):
                    write_partition(compact(table), path := Path(scratch, f"{len(partitions)}.arrow"))
                    origins.append(file)
                    partitions.append(Partition(path, added_columns_path(path, live.definitions.digest)))
                    earliest = min(earliest, table[live.definitions.time.key].to_numpy().min())
                    advance(len(table), total=estimate.add(file, len(table)))
        if not partitions:
            return
        cutoff = milliseconds(earliest - live.definitions.config.lag.seconds)
        start = live.state_file if cutoff > live.limits.horizon else None
        Replay(live.definitions, Path(scratch), Channel.FILES, start).run(partitions, Executor())
        paths = [partition.path for partition in partitions]
        with progress("scores", int(partition_sizes(paths).sum())) as advance:
            for file, table in zip(origins, map(read_partition, paths), strict=True):
                scores = bundle.score(bundle.encoder.encode(bundle.features.as_served(table)))
                yield ScoredTable(file, table, table[_ROW].to_numpy(), scores)
                advance(len(table))


def _clicks_to_join(
    bundle: Bundle, files: Sequence[DataFile], form: FileFormat, click_files: Sequence[ClickFiles]
) -> dict[Column, Clicks]:
    """Reads the clicks of each label that the live features count, and that no file has.

    Raises InputError if such a label has no click files either, since all its rows would count as non-clicks.
    """
    assert bundle.live
    definitions = bundle.live.definitions
    lacking, times = definitions.counted_labels, definitions.own_click_times
    for file in files:
        raw = _open(bundle, file, form, ())
        lacking = [label for label in lacking if not raw.present([label, times.get(label.name, label)])]
        if not lacking:
            break
    sources = {source.label: source for source in click_files if source.files}
    for label in (label for label in lacking if label.name not in sources):
        remedy = "Add it, or leave out --replay."
        if label.name in definitions.separate_clicks:
            remedy = "Add it, or use `ctrflow score CONFIG --replay`, which joins the clicks of data.events."
        raise InputError(f"{files[0]} has no column {quote(label.name)}, which a replay counts.", remedy)
    wanted = {label: sources[label.name] for label in lacking}
    return {label: Clicks.read(own, Quarantine(own.data.max_bad_rows)) for label, own in wanted.items()}


def _needed(bundle: Bundle, also: Sequence[Column]) -> list[Column]:
    """Returns the columns that every file must have, apart from the labels."""
    assert bundle.live
    counted = own_columns(bundle.live.definitions.event_columns, bundle.manifest.data.carried_tables)
    return list(dict.fromkeys([*bundle.signature.inputs, *counted, *also]))


def _open(bundle: Bundle, file: DataFile, form: FileFormat, also: Sequence[Column]) -> RawFile:
    """Opens a file, which may lack its labels."""
    assert bundle.live
    labels = [label.name for label in bundle.live.definitions.labels]
    return open_to_score(bundle, file, form, _needed(bundle, also), *labels)


def _events(
    bundle: Bundle, file: DataFile, form: FileFormat, also: Sequence[Column], joined: Mapping[Column, Clicks]
) -> Iterator[pa.Table]:
    """Yields a file's checked rows with their side tables' columns, and with the `joined` labels."""
    assert bundle.live
    definitions, signature = bundle.live.definitions, bundle.signature
    # The config's clicks are matched by the config's own id and time, which an older version may not share.
    matched = [c for own in joined.values() for c in (*id_columns(own.source.data), own.row_time)]
    columns, main_label = _needed(bundle, [*also, *matched]), definitions.labels[0]
    if main_label.name not in definitions.separate_clicks and main_label in definitions.counted_labels:
        columns.append(main_label)
    times = {label: clicks.time for label, clicks in definitions.separate_clicks.items() if clicks.time}
    optional = [*(c for c in signature.optional_inputs if c != signature.time), *definitions.labels]
    raw = _open(bundle, file, form, also)
    # A time column that other labels or the log use too says when, but not what was clicked.
    given = {label.name for label in raw.present(definitions.labels)} | definitions.own_click_times.keys()
    times = {label: time for label, time in times.items() if label in given}
    columns += raw.present([*optional, *times.values()])
    for table, numbers in raw.read(list(dict.fromkeys(columns))):
        table = with_clicks(table, definitions, times)
        for label, clicks in joined.items():
            table = clicks.add_label(table)
            if label.key not in table.column_names:  # the config reads the label in another way by now
                table = table.append_column(label.key, table[clicks.label.key])
        yield bundle.with_side_columns(table).append_column(_ROW, pa.array(numbers))
