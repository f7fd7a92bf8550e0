"""Scoring raw files, a table at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.bundle.scoring import Bundle
from ctrflow.config.data import FileFormat
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.values.columns import Column
from ctrflow.threads import ahead


class ScoredTable(NamedTuple):
    file: DataFile
    table: pa.Table
    numbers: np.ndarray  # of the rows in their file, from 1
    scores: np.ndarray  # [rows, tasks]


def score_files(
    bundle: Bundle, files: Sequence[DataFile], form: FileFormat, also: Sequence[Column] = ()
) -> Iterator[ScoredTable]:
    """Every row in order, or an error. The tables `also` hold those columns."""
    data, columns = bundle.manifest.data, [*bundle.signature.inputs, *also]
    optional = [column.name for column in (*(task.label for task in data.tasks), data.weight) if column]
    for file in files:
        raw = RawFile(file, form, [column.name for column in columns], *optional)
        for table, numbers in ahead(raw.read([*columns, *raw.present(bundle.signature.optional_inputs)])):
            yield ScoredTable(file, table, numbers, bundle.score_table(table))
