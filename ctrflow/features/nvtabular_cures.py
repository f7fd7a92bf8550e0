"""NVTabular 23.8, with cures for the faults of its CPU path. Import NVTabular only through this module."""

import warnings
from pathlib import Path
from typing import Any

import dask.utils
import numpy as np
import pandas as pd

from ctrflow.features.state import FIRST_KNOWN, NULL, UNKNOWN

__all__ = ["Categorify", "Normalize", "nvt"]

_get_named_args = dask.utils.get_named_args


def _named_args(function: Any) -> list[str]:
    """On later Python 3.11 releases, such as 3.11.17, this raises TypeError where Dask expects ValueError."""
    try:
        return list(_get_named_args(function))
    except TypeError as error:
        raise ValueError(str(error)) from error


dask.utils.get_named_args = _named_args
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about TensorFlow, Triton Server and a GPU, none of which is needed
    import nvtabular as nvt
    from merlin.core.dispatch import list_val_dtype
    from merlin.dag import executors


def _item_type(bags: pd.Series) -> Any:
    """Merlin infers this from the first item, and fails on a partition whose bags are all empty."""
    return list_val_dtype(bags) or np.dtype(object)


executors.list_val_dtype = _item_type


class Normalize(nvt.ops.Normalize):
    """Stock, it takes the variance from a sum of squares, which is only rounding error for a constant or
    narrow column, and it gives a null column a mean of NaN.
    """

    def fit(self, selector: Any, frames: Any) -> Any:
        columns = frames[selector.names]
        return dask.delayed(pd.DataFrame)({"mean": columns.mean(), "std": columns.std()})

    def fit_finalize(self, statistics: pd.DataFrame) -> None:
        statistics = statistics.fillna(0.0)
        is_constant = statistics["std"] <= 1e-12 * statistics["mean"].abs()
        super().fit_finalize(statistics.assign(std=statistics["std"].mask(is_constant, 1.0)))


class Categorify(nvt.ops.Categorify):
    """Stock, it refuses a threshold together with a cap, and breaks ties by an unstable sort. It misplaces
    nulls unless a frame's index is 0..n-1, and crashes on a column with no value or no known value.
    """

    def __init__(self, min_counts: dict[str, int], max_sizes: dict[str, int], folder: Path) -> None:
        # Its default cache would keep every vocabulary in memory until the next fit, and so through training.
        super().__init__(freq_threshold=min_counts, out_path=str(folder), dtype=np.int32, cat_cache=None)
        self._max_sizes = max_sizes
        self._sizes: dict[str, int] = {}

    def fit_finalize(self, paths: dict[str, str]) -> None:
        for name, path in paths.items():
            counts = pd.read_parquet(path) if Path(path).exists() else pd.DataFrame()
            counts = counts.reindex(columns=[name, f"{name}_size"]).dropna()
            counts = counts.sort_values([f"{name}_size", name], ascending=[False, True])[
                : self._max_sizes[name]
            ]
            counts.index = pd.RangeIndex(FIRST_KNOWN, FIRST_KNOWN + len(counts))
            counts.astype({name: object, f"{name}_size": np.int64}).to_parquet(path)
            self._sizes[name] = len(counts)
        super().fit_finalize(paths)

    def transform(self, selector: Any, frame: pd.DataFrame) -> pd.DataFrame:
        frame = frame.reset_index(drop=True)
        for name in selector.names:
            cells = frame[name]
            is_bag = len(cells) > 0 and isinstance(cells[0], np.ndarray)
            if self._sizes[name] and (any(map(len, cells)) if is_bag else cells.notna().any()):
                frame[name] = super().transform(nvt.ColumnSelector([name]), frame[[name]])[name]
            elif is_bag:
                frame[name] = pd.Series([np.full(len(bag), UNKNOWN, np.int32) for bag in cells])
            else:
                frame[name] = np.where(cells.isna(), NULL, UNKNOWN).astype(np.int32)
        return frame
