"""What a bundle knows of its traffic, with which a server chooses hot rows and times its caches."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from ctrflow.bundle.format.manifest import TRAFFIC
from ctrflow.cache.clusters import Clusters
from ctrflow.features.encoder.inputs import Bags


class Traffic:
    """The traffic file in `folder`: how often each table row is read, and some validation rows' ids.

    For each of the config's `cache.gpu_percents`, it also has the clusters that were fitted to the reads that
    such a GPU leaves to the host, with their own counts.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / TRAFFIC

    def write(
        self, plain: Mapping[int, np.ndarray], cached: Mapping[int, np.ndarray], held_out: Mapping[int, Bags]
    ) -> None:
        """Writes the file. Counts are capped to fit uint16.

        `plain` has the reads of each row, by coder. `cached` has the reads of each row and then each sum, for
        the coders with a cache. `held_out` has the validation rows' ids, by sparse feature.
        """
        arrays = {
            _name(kind, coder): _capped(counts)
            for kind, by_coder in (("plain", plain), ("cached", cached))
            for coder, counts in by_coder.items()
        }
        for feature, bags in held_out.items():
            arrays |= {
                f"indices-{feature}": np.ascontiguousarray(bags.indices),
                f"lengths-{feature}": bags.lengths.astype(np.int32),
            }
        save_file(arrays, self._path)

    def add_clusters(
        self, percent: float, clusters: Mapping[int, Clusters], cached: Mapping[int, np.ndarray]
    ) -> None:
        """Adds the clusters for one GPU percentage, and the reads of each row and then each sum, by coder."""
        arrays = load_file(self._path)
        for coder, one in clusters.items():
            arrays[_name("members", coder, percent)] = one.members
            arrays[_name("sizes", coder, percent)] = one.sizes.astype(np.int8)
            arrays[_name("cached", coder, percent)] = _capped(cached[coder])
        save_file(arrays, self._path)

    def gpu_percents(self) -> list[float]:
        """Returns the GPU percentages for which the file has clusters, in ascending order."""
        with safe_open(self._path, "numpy") as file:
            names = file.keys()
        return sorted({float(name.partition("@")[2]) for name in names if "@" in name})

    def clusters(self, coder: int, rows: int, percent: float) -> Clusters:
        """Returns the clusters of a coder of `rows` rows that were fitted for one of `gpu_percents`."""
        return Clusters(rows, *(self._array(_name(kind, coder, percent)) for kind in ("members", "sizes")))

    def reads(self, coder: int, is_cached: bool, percent: float | None = None) -> np.ndarray:
        """Returns how often the last training rows read each of a coder's rows, as [rows] uint16.

        With `is_cached`, the counts are those with the cache on, and are [rows + sums]. They are for the
        general set of clusters, or else for the set of `percent`.
        """
        return self._array(_name("cached", coder, percent) if is_cached else _name("plain", coder))

    def held_out(self, feature: int) -> Bags:
        """Returns a sparse feature's ids in some validation rows, which are the same rows for every feature.

        A model without bag features stores no such rows.
        """
        return Bags.from_lengths(self._array(f"indices-{feature}"), self._array(f"lengths-{feature}"))

    def _array(self, name: str) -> np.ndarray:
        with safe_open(self._path, "numpy") as file:
            return np.asarray(file.get_tensor(name))


def _name(kind: str, coder: int, percent: float | None = None) -> str:
    return f"{kind}-{coder}@{float(percent)}" if percent else f"{kind}-{coder}"


def _capped(counts: np.ndarray) -> np.ndarray:
    return np.minimum(counts, np.iinfo(np.uint16).max).astype(np.uint16)
