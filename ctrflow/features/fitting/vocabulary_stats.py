"""The counts behind fitted features, which a retrain goes on from. They are no part of a bundle.

| File | Holds |
|---|---|
| `tally-<statistic>.npy` | [2, ids]: the training rows of each id, and their clicks |
| `waiting-<coder>.arrow` | Values that a vocabulary lacks, with their counts so far |
| `seen-<coder>.npy` | For each value that it has, the last retrain in which it occurred |
| `origins-<coder>.npy` | For each id, the id that its value had before this retrain |
| `nulls.npy` | For each raw column, the training rows so far that had no value in it |
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.dictionaries import counts
from ctrflow.data.storage.keyed_table import ABSENT, KEY, KeyedTable
from ctrflow.data.storage.partitions import read_table, write_table
from ctrflow.data.storage.sizes import row_bytes
from ctrflow.features.operators import Vocabulary
from ctrflow.features.state import FittedFeatures, coder_stem
from ctrflow.threads import in_threads

CENSUS = "census"  # the subfolder that holds these files
# The counts of a vocabulary's leading column, and of the others that share it.
LEAD, OTHERS, SEEN = "lead", "others", "seen"
COUNTS = pa.schema({KEY: pa.large_string(), LEAD: pa.int64(), OTHERS: pa.int64()})
MAX_WAITING = 1_000_000  # values of each vocabulary: the latest, and among those the most frequent
MAX_WAITING_BYTES = 128 << 20  # of their text, so that fewer long values wait
FIRST_PARTITIONS = 32  # the last of a training from scratch, whose unknown values are counted
_MIN_UNMERGED_BYTES = 8 << 20


def tally_path(folder: Path, statistic: int) -> Path:
    return folder / f"tally-{statistic}.npy"


def waiting_path(folder: Path, coder: int) -> Path:
    return folder / f"waiting-{coder}.arrow"


def seen_path(folder: Path, coder: int) -> Path:
    return folder / f"seen-{coder}.npy"


def origins_path(folder: Path, coder: int) -> Path:
    return folder / f"origins-{coder}.npy"


def nulls_path(folder: Path) -> Path:
    return folder / "nulls.npy"


def vocabularies(features: FittedFeatures) -> Iterator[tuple[int, Vocabulary]]:
    return ((n, coder) for n, coder in enumerate(features.coders) if isinstance(coder, Vocabulary))


def count_unknown(state: Path, partitions: Sequence[Path], folder: Path) -> None:
    """After a fit from scratch, which keeps only the values that it admits."""
    features = FittedFeatures.read(state)
    for coder, _ in vocabularies(features):
        latest, known = partitions[::-1][:FIRST_PARTITIONS], KeyedTable(coder_stem(state, coder))
        found = count_values(features, coder, latest, known, MAX_WAITING_BYTES)
        write_waiting(found.append_column(SEEN, pa.array(np.zeros(len(found), np.int32))), folder, coder)


def count_values(
    features: FittedFeatures,
    coder: int,
    partitions: Sequence[Path],
    unless_in: KeyedTable | None = None,
    most_bytes: float = math.inf,
) -> pa.Table:
    """COUNTS, by rising value. No further partition is counted once the values take `most_bytes`."""
    tables = [COUNTS.empty_table()]
    for table in in_threads(partial(_count, features, coder, unless_in), partitions):
        tables.append(table)
        merged, *unmerged = (some[KEY].nbytes for some in tables)
        if sum(unmerged) > max(min(merged, most_bytes - merged), _MIN_UNMERGED_BYTES):
            tables = [_merged(tables)]
            if tables[0][KEY].nbytes >= most_bytes:
                break
    return _merged(tables).sort_by(KEY)


def write_waiting(table: pa.Table, folder: Path, coder: int) -> None:
    """`table` has COUNTS, and SEEN."""
    if len(table) > MAX_WAITING or table[KEY].nbytes > MAX_WAITING_BYTES:
        table = table.sort_by([(name, "descending") for name in (SEEN, LEAD, OTHERS)])
        fitting = int(np.searchsorted(row_bytes(table).cumsum(), MAX_WAITING_BYTES, "right"))
        table = table.take(np.arange(min(fitting, MAX_WAITING)))
    write_table(table, waiting_path(folder, coder))


def _count(features: FittedFeatures, coder: int, unless_in: KeyedTable | None, path: Path) -> pa.Table:
    rows, tables = read_table(path), []
    for feature in (feature for feature in features.coded if feature.coder == coder):
        cells = feature.values(rows).cells
        values, found = cells.dictionary.cast(pa.large_string()), counts(cells)
        kept = np.flatnonzero((found > 0) & (unless_in.find(values) == ABSENT if unless_in else True))
        own = [found[kept], np.zeros(len(kept), np.int64)]
        tables.append(pa.table([values.take(kept), *(own if feature.leads else own[::-1])], schema=COUNTS))
    return pa.concat_tables(tables)


def _merged(tables: Sequence[pa.Table]) -> pa.Table:
    sums = pa.concat_tables(tables).group_by(KEY).aggregate([(LEAD, "sum"), (OTHERS, "sum")])
    return pa.table([sums[KEY], sums[f"{LEAD}_sum"], sums[f"{OTHERS}_sum"]], schema=COUNTS)
