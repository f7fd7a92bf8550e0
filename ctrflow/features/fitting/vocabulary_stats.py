"""Vocabulary statistics: the counts behind fitted features, which a retrain continues.

These files are kept with a version's handover, and are not part of a bundle.

| File | Holds |
|---|---|
| `tally-<statistic>.npy` | [2, ids]: the training rows of each id, and their clicks |
| `waiting-<coder>.arrow` | The waiting values, which a vocabulary lacks, with their counts so far |
| `seen-<coder>.npy` | For each value in a vocabulary, the last retrain in which the value occurred |
| `origins-<coder>.npy` | For each id, the id that its value had before this retrain |
| `nulls.npy` | For each raw column, how many training rows so far had no value in it |
"""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.arrow_files import write_table
from ctrflow.data.storage.dictionaries import counts
from ctrflow.data.storage.keyed_table import ABSENT, KEY, KeyedTable
from ctrflow.data.storage.partitions import read_narrowed
from ctrflow.data.storage.sizes import row_bytes
from ctrflow.features.operators.vocabulary import COUNTS, LEAD, OTHERS, summed
from ctrflow.features.state import FittedFeatures, coder_stem
from ctrflow.threads import in_threads
from ctrflow.workers import Workers

VOCABULARY_STATS = "census"  # the subfolder that holds these files
SEEN = "seen"  # the name of the column with the last retrain in which a value occurred
# The most waiting values for each vocabulary. The latest are kept, and among those the most frequent.
MAX_WAITING = 1_000_000
MAX_WAITING_BYTES = 128 << 20  # a limit on their text too, so that fewer long values wait
# A training from scratch counts the unknown values of only this many partitions, the newest ones.
COUNTED_PARTITIONS = 32
_MIN_UNMERGED_BYTES = 8 << 20


def tally_path(folder: Path, statistic: int) -> Path:
    """Returns the path of a statistic's rows and clicks by id."""
    return folder / f"tally-{statistic}.npy"


def waiting_path(folder: Path, coder: int) -> Path:
    """Returns the path of a vocabulary's waiting values."""
    return folder / f"waiting-{coder}.arrow"


def seen_path(folder: Path, coder: int) -> Path:
    """Returns the path of the last retrain in which each of a vocabulary's values occurred."""
    return folder / f"seen-{coder}.npy"


def origins_path(folder: Path, coder: int) -> Path:
    """Returns the path of the ids that a vocabulary's values had before this retrain."""
    return folder / f"origins-{coder}.npy"


def nulls_path(folder: Path) -> Path:
    """Returns the path of each raw column's count of nulls."""
    return folder / "nulls.npy"


def count_unknown(state: Path, partitions: Sequence[Path], folder: Path, workers: Workers) -> None:
    """Writes each vocabulary's waiting values to `folder`, after a fit from scratch.

    Such a fit keeps only the counts of the values that it admits, so the others are counted here. `state` is
    the folder of the fitted features, and `partitions` are the training rows.
    """
    features, latest = FittedFeatures.read(state), partitions[::-1][:COUNTED_PARTITIONS]
    largest_first = [coder for coder, _ in sorted(features.vocabularies, key=lambda item: -item[1].size)]
    list(workers.map(partial(_count_unknown_of, features, state, latest, folder), largest_first))


def _count_unknown_of(
    features: FittedFeatures, state: Path, partitions: Sequence[Path], folder: Path, coder: int
) -> None:
    known = KeyedTable(coder_stem(state, coder))
    found = count_values(features, coder, partitions, known, MAX_WAITING_BYTES)
    write_waiting(found.append_column(SEEN, pa.array(np.zeros(len(found), np.int32))), folder, coder)


def count_values(
    features: FittedFeatures,
    coder: int,
    partitions: Sequence[Path],
    unless_in: KeyedTable | None = None,
    most_bytes: float = math.inf,
) -> pa.Table:
    """Returns the counts of a coder's values in `partitions`, with the schema COUNTS, sorted by value.

    Values that are in `unless_in` are left out. No further partition is counted once the values' text takes
    `most_bytes`.
    """
    tables = [COUNTS.empty_table()]
    for table in in_threads(partial(_count, features, coder, unless_in), partitions):
        tables.append(table)
        merged, *unmerged = (some[KEY].nbytes for some in tables)
        if sum(unmerged) > max(min(merged, most_bytes - merged), _MIN_UNMERGED_BYTES):
            tables = [summed(tables)]
            if tables[0][KEY].nbytes >= most_bytes:
                break
    return summed(tables).sort_by(KEY)


def write_waiting(table: pa.Table, folder: Path, coder: int) -> None:
    """Writes a vocabulary's waiting values, cut to the limits.

    `table` has the columns of COUNTS, and SEEN.
    """
    if len(table) > MAX_WAITING or table[KEY].nbytes > MAX_WAITING_BYTES:
        table = table.sort_by([(name, "descending") for name in (SEEN, LEAD, OTHERS)])
        fitting = int(np.searchsorted(row_bytes(table).cumsum(), MAX_WAITING_BYTES, "right"))
        table = table.take(np.arange(min(fitting, MAX_WAITING)))
    write_table(table, waiting_path(folder, coder))


def _count(features: FittedFeatures, coder: int, unless_in: KeyedTable | None, path: Path) -> pa.Table:
    """Returns the counts of one partition. A value has a row for each feature in which it occurs."""
    rows, tables = read_narrowed(path), []
    for feature in (feature for feature in features.coded if feature.coder == coder):
        cells = feature.values(rows).cells
        values, found = cells.dictionary.cast(pa.large_string()), counts(cells)
        kept = np.flatnonzero((found > 0) & (unless_in.find(values) == ABSENT if unless_in else True))
        columns = [found[kept], np.zeros(len(kept), np.int64)]
        tables.append(
            pa.table([values.take(kept), *(columns if feature.leads else columns[::-1])], schema=COUNTS)
        )
    return pa.concat_tables(tables)
