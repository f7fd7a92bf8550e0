"""The files of `monitor.labels`, which give labels to the rows of the request log."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.config.data import FileFormat
from ctrflow.data.readers.raw_file import RawFile
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.request_logs import ID
from ctrflow.data.storage.hashing import fnv1a, mix, text_buffers
from ctrflow.data.tasks import NO_LABEL
from ctrflow.data.types.number import parse_number
from ctrflow.data.values.columns import Column
from ctrflow.errors import InputError

ROW = Column(name="ctrflow_row", role="dense")
_WRITTEN_ROW = Column(name=ROW.name, role="group", nulls=())  # as text, as it is read from a label file


@dataclass(frozen=True)
class RequestLabels:
    """The values of one label, found by their `row_keys`."""

    _keys: np.ndarray  # [labelled rows] uint64, sorted
    _values: np.ndarray  # [labelled rows] int8

    @classmethod
    def read(
        cls, files: Iterable[DataFile], label: Column, others: Sequence[Column] = (), enough: float = np.inf
    ) -> "RequestLabels":
        """Reads `files`, which come newest first, until it has `enough` labels. A row's later label wins.

        A file that lacks `label` is skipped if it has one of the `others`.
        """
        keys, values, count = [np.empty(0, np.uint64)], [np.empty(0, np.int8)], 0
        for file in files:
            for some_keys, some_values in reversed(list(_read(file, label, others))):
                keys.append(some_keys[::-1])
                values.append(some_values[::-1])
                count += len(some_keys)
            if count >= enough:
                break
        distinct, latest = np.unique(np.concatenate(keys), return_index=True)
        return cls(distinct, np.concatenate(values)[latest])

    def __len__(self) -> int:
        return len(self._keys)

    def of(self, keys: np.ndarray) -> np.ndarray:
        """Returns the [rows] labels of the rows with these keys, and NO_LABEL for a row that has none."""
        if not len(self):
            return np.full(len(keys), NO_LABEL, np.int8)
        places = np.searchsorted(self._keys, keys).clip(max=len(self) - 1)
        return np.where(self._keys[places] == keys, self._values[places], np.int8(NO_LABEL))


def row_keys(ids: pa.ChunkedArray, places: np.ndarray) -> np.ndarray:
    """Returns the uint64 that joins labels to logged rows: a hash of the request's id and the row."""
    hashes = fnv1a(*text_buffers(ids.cast(pa.large_string()).combine_chunks()))
    # The id is mixed alone first, since ids that differ in one character have hashes that differ in few bits.
    return mix(mix(np.zeros(len(hashes), np.uint64), hashes), places.astype(np.uint64))


def _read(file: DataFile, label: Column, others: Sequence[Column]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the keys and the labels of each batch of a file. An empty label counts as not known yet."""
    raw = RawFile(file, FileFormat(), [ID.name, label.name])
    if not raw.present([label]) and raw.present(others):
        return
    for rows, numbers in raw.read([ID, label, *raw.present([_WRITTEN_ROW])]):
        places = _places(file, rows, numbers)
        is_known = rows[label.key].is_valid().to_numpy()
        values = rows[label.key].drop_null().to_numpy().astype(np.int8)
        yield row_keys(rows[ID.key], places)[is_known], values


def _places(file: DataFile, rows: pa.Table, numbers: np.ndarray) -> np.ndarray:
    """Returns each label's row number within its request.

    A bad id or row number raises an InputError, since its label would otherwise look like that of a request
    that was not logged.
    """
    ids = rows[ID.key].cast(pa.string()).fill_null("")
    places = np.zeros(len(rows))
    if _WRITTEN_ROW.key in rows.column_names:
        texts = rows[_WRITTEN_ROW.key].cast(pa.string()).fill_null("").combine_chunks().dictionary_encode()
        places = np.array(list(map(parse_number, texts.dictionary.to_pylist())), float)[texts.indices]
    for column, is_good, wanted in (
        (ID, pc.not_equal(ids, "").to_numpy(), "the id of the label's request"),
        (ROW, (places >= 0) & (places < 2**31) & (places == places.round()), "a whole number from 0"),
    ):
        if not is_good.all():
            raise InputError(
                f"{file}, row {numbers[is_good.argmin()]}, column {column.name}: this should be {wanted}."
            )
    return places
