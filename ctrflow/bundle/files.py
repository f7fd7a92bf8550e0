"""Scoring raw files, a table at a time."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.data import FileFormat
from ctrflow.data.notices import tell_once
from ctrflow.data.readers.delimited import DelimitedFile
from ctrflow.data.readers.raw_file import RawFile, read_files
from ctrflow.data.readers.text import read_lines
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.row_estimate import RowEstimate, file_sizes
from ctrflow.data.sources.tables.part import TablePart
from ctrflow.data.values.checking import CheckedRows
from ctrflow.data.values.columns import Column
from ctrflow.data.values.quarantine import Quarantine
from ctrflow.errors import InputError
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.live.features import LiveFeatures
from ctrflow.progress import progress
from ctrflow.records import with_defaults
from ctrflow.threads import in_threads

_LAYOUT = ("format", "columns", "separator", "skip_rows")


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

    `form` is as in `open_to_score`. The tables hold the bundle's inputs, and the columns in `also`.
    """
    data, columns = bundle.manifest.data, [*bundle.signature.inputs, *also]
    optional = [column.name for column in (*(task.label for task in data.tasks), data.weight) if column]
    estimate, time = RowEstimate(file_sizes(files)), bundle.signature.time

    def opened() -> Iterator[tuple[RawFile, list[Column]]]:
        for file in files:
            raw = open_to_score(bundle, file, form, columns, *optional)
            yield raw, [*columns, *raw.present(bundle.signature.optional_inputs)]

    def encoded(batch: tuple[RawFile, CheckedRows]) -> tuple[RawFile, CheckedRows, Inputs]:
        return *batch, bundle.encode_table(batch[1].table)

    with progress("scores", None) as advance:
        for raw, (table, numbers), inputs in in_threads(encoded, read_files(opened(), Quarantine()), most=8):
            if bundle.live and time and time.key in table.column_names:
                _note_old_rows(bundle.live, table[time.key])
            yield ScoredTable(raw.file, table, numbers, bundle.score(inputs))
            advance(len(table), total=estimate.add(raw.file, len(table)))


def open_to_score(
    bundle: Bundle, file: DataFile, form: FileFormat, columns: Sequence[Column], *optional: str
) -> RawFile:
    """Opens a file with the keys that are set in `form`, and otherwise as the model's logs were read.

    The file may come from another program than the logs did, so three of the logs' settings give way. Their
    encoding is dropped if the file is valid UTF-8. Their layout is dropped if the file has a plain header
    with the `columns`. Their decimal comma is dropped if commas separate the file's cells.
    """
    logs, given = bundle.manifest.data.file_format, form.model_dump(exclude_unset=True)

    def opened(defaults: FileFormat) -> RawFile:
        raw = RawFile(file, defaults.model_copy(update=given), [column.name for column in columns], *optional)
        if defaults.decimal == "," and isinstance(raw.reader, DelimitedFile) and raw.reader.separator == ",":
            return opened(with_defaults(defaults, "decimal"))
        return raw

    if logs.encoding and not (form.encoding or isinstance(file, TablePart)):
        with suppress(InputError):
            for _ in read_lines(file, None):  # which raises unless all of the file is UTF-8
                pass
            logs = with_defaults(logs, "encoding")
    if (plain := with_defaults(logs, *_LAYOUT)) != logs:
        with suppress(InputError):
            (raw := opened(plain)).require(columns)
            return raw
    return opened(logs)


def _note_old_rows(live: LiveFeatures, times: pa.ChunkedArray) -> None:
    if (times.to_numpy() - live.definitions.config.lag.seconds <= live.state.horizon / 1000).any():
        tell_once(
            "some rows are older than the bundle's recent events, so only --replay gives them live features"
        )
