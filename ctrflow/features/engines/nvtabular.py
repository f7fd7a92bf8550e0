"""The NVTabular engine. It runs on the CPU, with pandas frames.

NVTabular puts column names into paths and reserves some names, so it is given only d0, d1 and so on for dense
features, and s0, s1 and so on for sparse ones. The ids of a bag feature go through a workflow of their own,
as one flat column, which avoids NVTabular's faults with lists.

Ranking a vocabulary, hashing, buckets, crosses, times, and count and target encoding are ctrflow's own, and
are shared with the other engines. Several of NVTabular's versions are faulty on a CPU: its hash of a value
depends on the row, and its target encoding needs the label to score.
"""

import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.data.storage.dictionaries import positions
from ctrflow.data.storage.keyed_table import KEY, KeyedTable
from ctrflow.data.storage.partitions import read_partition
from ctrflow.features.batches import Batches
from ctrflow.features.devices.base import Device, Values
from ctrflow.features.devices.cpu import host_values
from ctrflow.features.encoder.encoder import Encoder
from ctrflow.features.engines import Summary
from ctrflow.features.engines.nvtabular_patches import (
    Categorify,
    LookUpIds,
    Normalize,
    make_df,
    nvt,
    running_on,
)
from ctrflow.features.operators import Vocabulary
from ctrflow.features.operators.coder import NULL
from ctrflow.features.operators.scaling import DenseFeature
from ctrflow.features.operators.vocabulary import COUNTS, summed
from ctrflow.features.state import FittedFeatures, SparseFeature, coder_stem


@dataclass(frozen=True)
class _Group:
    """Features whose columns are equally long, and so make one frame. The keys are NVTabular's names."""

    dense: dict[str, DenseFeature]
    sparse: dict[str, SparseFeature]

    def read(self, path: str) -> Any:
        """Returns the group's columns of one partition, as a pandas frame."""
        table = read_partition(Path(path))
        dense = {name: table[feature.column.key].to_numpy() for name, feature in self.dense.items()}
        return _frame(dense | {name: _texts(f.values(table).cells) for name, f in self.sparse.items()})

    @property
    def schema(self) -> Any:
        from merlin.schema import ColumnSchema, Schema  # must be imported after the patches

        kinds = dict.fromkeys(self.dense, np.float64) | dict.fromkeys(self.sparse, str)
        return Schema([ColumnSchema(name, dtype=kind) for name, kind in kinds.items()])


def summarise(features: FittedFeatures, train: Batches, scratch: Path) -> Summary:
    """Implements `Engine.summarise`, by fitting one workflow for each group of features."""
    import dask.dataframe  # must be imported after the patches

    moments, partitions, executor = [], train.paths, train.executor
    counts: dict[SparseFeature, pa.Table] = {}
    # NVTabular takes brackets in a path for a glob. So it gets a temporary folder with a plain name, unless
    # Dask workers must share the folder.
    out_folder = (
        nullcontext(str(scratch)) if executor.client else tempfile.TemporaryDirectory(prefix="ctrflow-")
    )
    with out_folder as folder, running_on(executor.client):
        for group in _groups(features):
            thresholds = {name: _threshold(feature, features) for name, feature in group.sparse.items()}
            normalize, categorify = Normalize(), Categorify(freq_threshold=thresholds, out_path=folder)
            branches = [list(group.sparse) >> categorify] if group.sparse else []
            if group.dense:
                branches.append(_applied(group.dense, DenseFeature.prepared) >> normalize)
            meta = group.read(str(partitions[0])).head(0)
            frames = dask.dataframe.from_map(group.read, list(map(str, partitions)), meta=meta)
            nvt.Workflow(reduce(add, branches)).fit(nvt.Dataset(frames, cpu=True, schema=group.schema))
            moments += [normalize.moments[name] for name in group.dense]
            for name, feature in group.sparse.items():
                counts[feature] = _read_counts(categorify.categories[name], name)
    return Summary(moments, _ranked(counts, features))


def load_encoder(folder: Path, device: Device) -> Encoder:
    """Implements `Engine.load_encoder`, with an encoder that runs NVTabular workflows."""
    return _NVTabularEncoder(folder)


class _NVTabularEncoder(Encoder):
    """An encoder that scales dense columns and looks up vocabularies in NVTabular workflows."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._lock = threading.Lock()  # pandas builds an index's hash table on first use, with no lock
        self._lookups = []
        indexes = {
            number: _frame({KEY: KeyedTable(coder_stem(folder, number)).table[KEY].to_numpy()})
            .set_index(KEY)
            .index
            for number, coder in enumerate(self.features.coders)
            if isinstance(coder, Vocabulary)
        }
        for group in _groups(self.features):
            if group.dense:
                self._scaling = _workflow(_applied(group.dense, DenseFeature.many), _Group(group.dense, {}))
            if group.sparse:
                lookup = LookUpIds({name: indexes[feature.coder] for name, feature in group.sparse.items()})
                self._lookups.append(
                    (group, _workflow(list(group.sparse) >> lookup, _Group({}, group.sparse)))
                )

    def scaled(self, table: pa.Table) -> list[np.ndarray]:
        dense = {
            f"d{n}": host_values(table[feature.column.key]).cells
            for n, feature in enumerate(self.features.dense)
        }
        frame = self._transform(self._scaling, dense) if dense else {}
        return [frame[name].to_numpy() for name in dense]

    def _code(self, values: Sequence[Values]) -> list[np.ndarray]:
        cells = {f"s{number}": some.cells for number, some in enumerate(values)}
        rows: dict[str, np.ndarray] = {}
        for group, workflow in self._lookups:
            frame = self._transform(workflow, {name: _texts(cells[name]) for name in group.sparse})
            rows |= {name: frame[name].to_numpy()[: len(cells[name])] for name in group.sparse}
        ids = []
        for (name, some), feature in zip(cells.items(), self._coded, strict=True):
            if isinstance(coder := self.features.coders[feature.coder], Vocabulary):
                texts = some.dictionary_decode().fill_null("") if coder.unknown_buckets > 1 else some
                is_null = some.is_null().to_numpy(zero_copy_only=False)
                ids.append(np.where(is_null, np.int32(NULL), coder.ids(rows[name], texts).astype(np.int32)))
            else:
                ids.append(self._codings[feature.coder].of_cells(some))
        return ids

    def _transform(self, workflow: Any, columns: dict[str, np.ndarray]) -> Any:
        with self._lock, running_on(None):
            return workflow.transform(_frame(columns))


def _groups(features: FittedFeatures) -> list[_Group]:
    """Returns one group for all features with one value in each row, and one group for each bag feature.

    Of the sparse features, only those with a vocabulary go through NVTabular.
    """
    sparse = {
        f"s{number}": feature
        for number, feature in enumerate(features.coded)
        if isinstance(features.coders[feature.coder], Vocabulary)
    }
    dense = {f"d{number}": feature for number, feature in enumerate(features.dense)}
    rows = _Group(dense, {name: feature for name, feature in sparse.items() if not feature.is_bag})
    bags = [_Group({}, {name: feature}) for name, feature in sparse.items() if feature.is_bag]
    return [rows, *bags] if rows.dense or rows.sparse else bags


def _texts(cells: pa.DictionaryArray) -> np.ndarray:
    """Returns ids as an array of Python strings, with None for a null.

    Equal ids are one object, so each hash is computed once. An empty column gives a single None, since
    NVTabular cannot take an empty frame.
    """
    distinct = np.append(cells.dictionary.to_numpy(zero_copy_only=False), np.array(None))
    return distinct.take(positions(cells)) if len(cells) else distinct[-1:]


def _frame(columns: dict[str, np.ndarray]) -> Any:
    return make_df(columns, device="cpu")


def _workflow(graph: Any, group: _Group) -> Any:
    return nvt.Workflow(graph).fit_schema(group.schema)


def _applied(dense: dict[str, DenseFeature], method: Callable[[DenseFeature, np.ndarray], np.ndarray]) -> Any:
    """Returns a workflow node that runs one of DenseFeature's methods on each column.

    NVTabular's own LogOp is not used, since it gives NaN for negative values and rounds to float32.
    """

    def apply(values: Any) -> np.ndarray:
        return method(dense[values.name], values.to_numpy())

    return list(dense) >> nvt.ops.LambdaOp(apply, dtype=np.float64)


def _threshold(feature: SparseFeature, features: FittedFeatures) -> int:
    """Returns the count under which Categorify may drop a value.

    That is 0 for a shared vocabulary, which `_ranked` builds from all the counts of all its columns.
    """
    vocabulary = features.coders[feature.coder]
    assert isinstance(vocabulary, Vocabulary)
    return vocabulary.min_count if sum(other.coder == feature.coder for other in features.coded) == 1 else 0


def _read_counts(path: str, name: str) -> pa.Table:
    """Returns `value` and `count` from the file that Categorify wrote for one column."""
    schema = pa.schema({KEY: pa.large_string(), "count": pa.int64()})
    table = pq.ParquetFile(path).read() if Path(path).exists() else pa.table({})
    if f"{name}_size" not in table.column_names:  # the column held only nulls
        return schema.empty_table()
    return pa.table([table[name], table[f"{name}_size"]], schema.names).cast(schema).drop_null()


def _ranked(
    counts: dict[SparseFeature, pa.Table], features: FittedFeatures
) -> Iterator[tuple[int, pa.Table]]:
    """Yields each vocabulary's coder and its kept values, in the order of their ids."""
    for number, vocabulary in features.vocabularies:
        tables = []
        for feature in (feature for feature in counts if feature.coder == number):
            found = counts[feature]["count"].to_numpy()
            columns = [counts[feature][KEY], found * feature.leads, found * (not feature.leads)]
            tables.append(pa.table(columns, schema=COUNTS))
        yield number, vocabulary.chosen(summed(tables) if tables[1:] else tables[0])
