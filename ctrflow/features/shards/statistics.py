"""The statistics that shards leave out, since a reader can look them up by the ids that a shard has.

With the default options, those would be most of a shard's bytes. Each part's folder has their
values. A statistic stays in the shards if its feature has no embedding, and so no stored ids, or if its
values would take too much of a GPU's memory.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ctrflow.features.operators.tally import FOLDS
from ctrflow.features.state import FittedFeatures

STATISTICS = "statistics"  # the subfolder of a part's folder that holds these arrays
MAX_BYTES = 256 << 20  # of the values that are looked up, which training keeps on its device


def looked_up_statistics(features: FittedFeatures) -> list[int]:
    """Returns the indices of the statistics that the shards leave out: those with the fewest ids."""
    rows = [features.coders[statistic.feature.coder].rows for statistic in features.statistics]
    embedded = set(features.sparse)
    numbers = [
        n for n in np.argsort(rows, kind="stable").tolist() if features.statistics[n].feature in embedded
    ]
    sizes = np.cumsum([4 * FOLDS * rows[number] for number in numbers])
    return sorted(numbers[: np.searchsorted(sizes, MAX_BYTES, "right")])


def write_statistics(features: FittedFeatures, values: Mapping[int, np.ndarray], folder: Path) -> None:
    """Writes a part's arrays. `values` has [ids] or [folds, ids] for each statistic that is looked up."""
    id_rows = {feature: number for number, feature in enumerate(features.sparse)}
    columns = [len(features.dense) + number for number in values]
    sizes = np.array([own.size for own in values.values()])
    arrays: dict[str, Any] = {
        "starts": sizes.cumsum() - sizes,  # of each statistic in `values`
        "strides": [own.shape[1] if own.ndim == 2 else 0 for own in values.values()],  # from fold to fold
        "id_rows": [id_rows[features.statistics[number].feature] for number in values],
        # Where each column of the whole `dense` is, among the stored columns followed by these statistics.
        "order": np.argsort([*np.delete(np.arange(features.dense_width), columns), *columns]),
    }
    stored = {name: np.array(numbers, np.int32) for name, numbers in arrays.items()}
    stored["values"] = np.concatenate([own.ravel() for own in values.values()])
    (folder / STATISTICS).mkdir()
    for name, array in stored.items():
        np.save(folder / STATISTICS / f"{name}.npy", array)


def read_statistics(folder: Path) -> dict[str, np.ndarray]:
    """Maps the arrays of a part's folder. There are none if its shards leave nothing out."""
    return {
        path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in (folder / STATISTICS).glob("*.npy")
    }


def with_statistics(dense: Any, ids: Any, folds: Any, statistics: Mapping[str, Any], xp: Any) -> Any:
    """Returns the whole [rows, dense width] array, from a shard's stored columns and its part's arrays.

    `ids` is [one-hot features, rows], and `folds` is [rows]. `xp` is their library: NumPy or torch.
    """
    by_fold = statistics["starts"][:, None] + statistics["strides"][:, None] * folds
    found = statistics["values"][ids[statistics["id_rows"]] + by_fold]  # a row of these reads one statistic
    return xp.concatenate([dense.T, found])[statistics["order"]].T
