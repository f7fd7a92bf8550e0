"""Scoring raw files, a table at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.data import FileFormat
from ctrflow.data.notices import tell_once
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.values.columns import Column
from ctrflow.features.live.features import LiveFeatures
from ctrflow.threads import ahead


class ScoredTable(NamedTuple):
    """One batch of a file's checked rows, with their scores."""

    file: DataFile
    table: pa.Table
    numbers: np.ndarray  # [rows]: each row's number in the file, from 1
    scores: np.ndarray  # [rows, tasks] float32 probabilities


def score_files(
    bundle: Bundle, files: Sequence[DataFile], form: FileFormat, also: Sequence[Column] = ()
) -> Iterator[ScoredTable]:
    """Yields every row of the files with its scores, in order. The first bad row raises InputError.

    `form` says how to read the files. The tables hold the bundle's inputs, and the columns in `also`.
    """
    data, columns = bundle.manifest.data, [*bundle.signature.inputs, *also]
    optional = [column.name for column in (*(task.label for task in data.tasks), data.weight) if column]
    for file in files:
        raw = RawFile(file, form, [column.name for column in columns], *optional)
        for table, numbers in ahead(raw.read([*columns, *raw.present(bundle.signature.optional_inputs)])):
            if (
                bundle.live
                and bundle.signature.time
                and (key := bundle.signature.time.key) in table.column_names
            ):
                _note_old_rows(bundle.live, table[key])
            yield ScoredTable(file, table, numbers, bundle.score_table(table))


def _note_old_rows(live: LiveFeatures, times: pa.ChunkedArray) -> None:
    if (times.to_numpy() - live.definitions.config.lag.seconds <= live.state.horizon / 1000).any():
        tell_once(
            "some rows are older than the bundle's recent events, so only --replay gives them live features"
        )
