"""The files of `monitor.labels`, which give labels to the rows of the request log."""

from collections.abc import Iterable, Sequence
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
MIN_STRAYS = 10  # this many labels just past their request's last row show that rows were counted from 1


@dataclass(frozen=True)
class RequestLabels:
    """The values of one label, found by their `row_keys`."""

    _keys: np.ndarray  # [labelled rows] uint64, sorted
    _values: np.ndarray  # [labelled rows] int8
    _repeats: dict[DataFile, np.ndarray]  # the keys that a file without row numbers has several times
    _without_row_0: DataFile | None  # the newest file, if no file has a label for a first row

    @classmethod
    def read(
        cls, files: Iterable[DataFile], label: Column, others: Sequence[Column] = (), enough: float = np.inf
    ) -> "RequestLabels":
        """Reads `files`, which come newest first, until it has `enough` labels.

        A row with several labels is a click if any of them is, since impressions and clicks are often listed
        apart. A file that lacks `label` is skipped if it has one of the `others`.
        """
        keys, values = [np.empty(0, np.uint64)], [np.empty(0, np.int8)]
        repeats: dict[DataFile, np.ndarray] = {}
        newest, has_row_0, count = None, False, 0
        for file in files:
            raw = RawFile(file, FileFormat(), [ID.name, label.name])
            if not raw.present([label]) and raw.present(others):
                continue
            newest, first = newest or file, len(keys)
            for rows, numbers in raw.read([ID, label, *raw.present([_WRITTEN_ROW])]):
                places, is_known = _places(file, rows, numbers), rows[label.key].is_valid().to_numpy()
                keys.append(row_keys(rows[ID.key], places)[is_known])
                values.append(rows[label.key].drop_null().to_numpy().astype(np.int8))
                has_row_0, count = has_row_0 or not places.all(), count + len(keys[-1])
            if not raw.present([_WRITTEN_ROW]) and keys[first:]:
                own, counts = np.unique(np.concatenate(keys[first:]), return_counts=True)
                repeats |= {file: own[counts > 1]} if (counts > 1).any() else {}
            if count >= enough:
                break
        all_keys = np.concatenate(keys)
        del keys
        distinct = np.unique(all_keys)
        clicked = np.zeros(len(distinct), np.int8)
        clicked[np.searchsorted(distinct, all_keys[np.concatenate(values) == 1])] = 1
        return cls(distinct, clicked, repeats, None if has_row_0 else newest)

    def __len__(self) -> int:
        return len(self._keys)

    def of(self, ids: pa.ChunkedArray, places: np.ndarray) -> np.ndarray:
        """Returns the [rows] labels of logged rows, in the log's order, and NO_LABEL where there is none.

        Labels that would land on the wrong rows raise an InputError, since they would look like drift.
        """
        for file, repeated in self._repeats.items():
            if np.isin(row_keys(ids.filter(places == 1), np.zeros((places == 1).sum())), repeated).any():
                raise InputError(
                    f"{file} has several labels for a request of several rows, but does not say which is for "
                    f"which. Add the column {ROW.name}, with each row's place in its request, from 0."
                )
        if self._without_row_0:
            is_last = np.append(places[1:] == 0, False)[: len(places)]
            past_the_end = self._find(row_keys(ids.filter(is_last), places[is_last] + 1))
            if np.count_nonzero(past_the_end != NO_LABEL) >= MIN_STRAYS:
                raise InputError(
                    f"{self._without_row_0}, column {ROW.name}: the rows seem to be counted from 1, since "
                    "labels lie one past their request's last row. Count them from 0."
                )
        return self._find(row_keys(ids, places))

    def _find(self, keys: np.ndarray) -> np.ndarray:
        if not len(self):
            return np.full(len(keys), NO_LABEL, np.int8)
        order, places = np.argsort(keys), np.empty(len(keys), np.intp)  # searches in order stay in the cache
        places[order] = np.searchsorted(self._keys, keys[order]).clip(max=len(self) - 1)
        return np.where(self._keys[places] == keys, self._values[places], np.int8(NO_LABEL))


def row_keys(ids: pa.ChunkedArray, places: np.ndarray) -> np.ndarray:
    """Returns the uint64 that joins labels to logged rows: a hash of the request's id and the row."""
    hashes = fnv1a(*text_buffers(ids.cast(pa.large_string()).combine_chunks()))
    # The id is mixed alone first, since ids that differ in one character have hashes that differ in few bits.
    return mix(mix(np.zeros(len(hashes), np.uint64), hashes), places.astype(np.uint64))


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
