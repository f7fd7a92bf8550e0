"""Regrouping more rows than fit in memory, by way of files."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.dictionaries import compact
from ctrflow.data.storage.sorting import stable_order


class GroupedFile(NamedTuple):
    """A file with an Arrow stream for each group that has rows, so that one read fetches a group."""

    path: Path
    schema: pa.Schema
    rows: np.ndarray  # [groups + 1]: how many rows come before each group
    places: np.ndarray  # [groups + 1]: the byte at which each group's stream begins


def write_grouped(table: pa.Table, keys: np.ndarray, edges: np.ndarray, path: Path) -> GroupedFile:
    """Writes rows in order of their integer `keys`.

    Each of the rising `edges` is the first key of a new group.
    """
    if (keys[1:] < keys[:-1]).any():
        order = stable_order(keys)
        table, keys = table.take(order), keys[order]
    rows, places = np.concatenate([[0], np.searchsorted(keys, edges), [len(keys)]]), [0]
    has_ids = any(pa.types.is_dictionary(kind) or pa.types.is_list(kind) for kind in table.schema.types)
    with pa.output_stream(path, compression=None, buffer_size=1 << 20) as file:
        for start, stop in pairwise(rows.tolist()):
            if start < stop:
                with pa.ipc.new_stream(file, table.schema) as writer:
                    writer.write_table(compact(table[start:stop]) if has_ids else table[start:stop])
            places.append(file.tell())
    return GroupedFile(path, table.schema, rows, np.array(places))


def read_group(files: Sequence[GroupedFile], group: int) -> pa.Table:
    """Returns one group's rows from all the files as one chunk, in the order of the files.

    There may be none.
    """
    pieces = [files[0].schema.empty_table()]
    for path, _, _, places in files:
        if size := places[group + 1] - places[group]:
            with pa.OSFile(str(path)) as file:
                file.seek(places[group])
                pieces.append(pa.ipc.open_stream(file.read_buffer(size)).read_all())
    return pa.concat_tables(pieces).unify_dictionaries().combine_chunks()
