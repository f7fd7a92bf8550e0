"""Scoring files whose rows are also events, so that each row gets its live features as in training."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.bundle.files import ScoredTable, open_to_score
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.data import FileFormat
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
from ctrflow.data.values.columns import Column, click_time_key
from ctrflow.environment import home
from ctrflow.errors import InputError
from ctrflow.features.executors import Executor
from ctrflow.features.live.events import Channel, milliseconds
from ctrflow.features.live.replay import Partition, Replay
from ctrflow.progress import progress

_ROW = "row number"


def replay_files(
    bundle: Bundle, files: Sequence[DataFile], form: FileFormat, also: Sequence[Column] = ()
) -> Iterator[ScoredTable]:
    """Yields what `score_files` does, after replaying the files, which must have times and labels.

    The replay goes on from the bundle's state, in which a row that it has already counts once. If the files
    reach back further than that state is exact, it starts from nothing instead, as training did.
    """
    if not (live := bundle.live):
        raise InputError(
            "This model has no live features, so there is nothing to replay. Leave out --replay."
        )
    home().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home(), prefix=".scores-") as scratch:
        origins, partitions, earliest = list[DataFile](), list[Partition](), np.inf
        estimate = RowEstimate(file_sizes(files))
        with progress("replay: reading", None) as advance:
            for file in files:
                for table in regroup(_events(bundle, file, form, also)):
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


def _events(bundle: Bundle, file: DataFile, form: FileFormat, also: Sequence[Column]) -> Iterator[pa.Table]:
    """Yields a file's checked and joined rows, with the columns that the model reads or counts."""
    assert bundle.live
    definitions, signature = bundle.live.definitions, bundle.signature
    counted = own_columns(definitions.event_columns, bundle.manifest.data.carried_tables)
    columns = list(dict.fromkeys([*signature.inputs, *counted, definitions.labels[0], *also]))
    times = {label: clicks.time for label, clicks in definitions.separate_clicks.items() if clicks.time}
    optional = [
        *(c for c in signature.optional_inputs if c != signature.time),
        *definitions.labels[1:],
        *times.values(),
    ]
    raw = open_to_score(bundle, file, form, columns)
    for table, numbers in raw.read(list(dict.fromkeys([*columns, *raw.present(optional)]))):
        for label, time in times.items():
            if time.key in table.column_names:
                table = table.append_column(click_time_key(label), table[time.key])
        yield bundle.with_side_columns(table).append_column(_ROW, pa.array(numbers))
