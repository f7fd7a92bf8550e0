"""Fitting and applying features with an NVTabular workflow, a partition at a time."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from operator import add
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.features.inputs import Bags, Inputs
from ctrflow.features.nvtabular_cures import Categorify, Normalize, nvt
from ctrflow.features.state import DENSE_LIMIT, FIRST_KNOWN, FittedFeatures, signed_log, vocabulary_path


class NVTabularEngine:
    """NVTabular puts column names into paths and reserves some, so it sees only d0, d1, s0, s1 and so on."""

    def __init__(self, features: FittedFeatures, scratch: Path) -> None:
        """`features` says what to fit; its statistics are not yet set."""
        self._features = features
        self._dense = {f"d{n}": feature for n, feature in enumerate(features.dense)}
        self._sparse = {f"s{n}": feature for n, feature in enumerate(features.sparse)}
        self._normalize = Normalize()
        self._categorify = Categorify(
            {name: feature.min_count for name, feature in self._sparse.items()},
            {name: feature.max_size for name, feature in self._sparse.items()},
            scratch,
        )
        self._workflow = nvt.Workflow(self._graph())

    def fit(self, partitions: Sequence[Path], folder: Path) -> None:
        """Fit on these partitions of checked rows, and write the state as plain files into `folder`."""
        with _quiet():
            self._workflow.fit(self._dataset(partitions))
        means, stds = self._normalize.means, self._normalize.stds
        dense = [
            f.model_copy(update={"mean": means[name], "std": stds[name]}) for name, f in self._dense.items()
        ]
        sparse = []
        for number, (name, feature) in enumerate(self._sparse.items()):
            counts = pq.ParquetFile(self._categorify.categories[name]).read()
            vocabulary = pa.table({"value": counts[name].cast(pa.string()), "count": counts[f"{name}_size"]})
            pq.write_table(vocabulary, vocabulary_path(folder, number))
            sparse.append(feature.model_copy(update={"rows": FIRST_KNOWN + len(vocabulary)}))
        FittedFeatures(dense=tuple(dense), sparse=tuple(sparse)).write(folder)

    def transform(self, table: pa.Table) -> Inputs:
        with _quiet():
            frame = self._workflow.transform(_frame(self._features, table))
        ids = [frame[name].to_numpy() for name, feature in self._sparse.items() if not feature.is_bag]
        bags = [
            Bags.from_lengths(np.concatenate(frame[name].tolist()), frame[name].map(len).to_numpy())
            for name, feature in self._sparse.items()
            if feature.is_bag
        ]
        return Inputs.stack(len(frame), [frame[name].to_numpy() for name in self._dense], ids, bags)

    def _graph(self) -> Any:
        branches = []
        if self._dense:
            groups: dict[tuple[float | None, bool], list[str]] = {}
            for name, feature in self._dense.items():
                groups.setdefault((feature.fill, feature.log), []).append(name)
            dense = reduce(add, (_fill_and_log(names, *options) for options, names in groups.items()))
            # Normalize skips nulls, so filling with 0 after it fills with the mean.
            dense = dense >> self._normalize >> nvt.ops.FillMissing(0.0)
            branches.append(dense >> nvt.ops.Clip(-DENSE_LIMIT, DENSE_LIMIT))
        if self._sparse:
            branches.append(list(self._sparse) >> self._categorify)
        return reduce(add, branches)

    def _dataset(self, partitions: Sequence[Path]) -> Any:
        # Only after the cures: importing these first is what fails on newer Pythons.
        import dask.dataframe
        from merlin.schema import ColumnSchema, Schema

        dense = [ColumnSchema(name, dtype=np.float64) for name in self._dense]
        sparse = [
            ColumnSchema(name, dtype=str, is_list=f.is_bag, is_ragged=f.is_bag)
            for name, f in self._sparse.items()
        ]
        meta = dict.fromkeys(self._dense, "float64") | dict.fromkeys(self._sparse, "object")
        frames = dask.dataframe.from_map(
            partial(_read_frame, self._features), list(map(str, partitions)), meta=meta
        )
        return nvt.Dataset(frames, cpu=True, schema=Schema(dense + sparse))


def _fill_and_log(names: list[str], fill: float | None, log: bool) -> Any:
    node = nvt.WorkflowNode.construct_from(names)
    if fill is not None:
        node >>= nvt.ops.FillMissing(fill)
    return node >> nvt.ops.LambdaOp(signed_log, dtype=np.float64) if log else node


def _frame(features: FittedFeatures, table: pa.Table) -> pd.DataFrame:
    dense = {f"d{n}": table[feature.column.key] for n, feature in enumerate(features.dense)}
    sparse = {f"s{n}": feature.values(table) for n, feature in enumerate(features.sparse)}
    return pa.table(dense | sparse).to_pandas()


def _read_frame(features: FittedFeatures, path: str) -> pd.DataFrame:
    return _frame(features, pq.ParquetFile(path).read())


@contextmanager
def _quiet() -> Iterator[None]:
    """NVTabular trips deprecation warnings in pandas that a user can do nothing about."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
