"""A bundle's sample of its traffic, with which a server chooses hot rows and times its caches."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from ctrflow.bundle.format.manifest import TRAFFIC
from ctrflow.features.encoder.inputs import Bags


class Traffic:
    """The traffic file in `folder`: how often each table row is read, and some validation rows' ids."""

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
            f"{kind}-{coder}": np.minimum(counts, np.iinfo(np.uint16).max).astype(np.uint16)
            for kind, by_coder in (("plain", plain), ("cached", cached))
            for coder, counts in by_coder.items()
        }
        for feature, bags in held_out.items():
            arrays |= {
                f"indices-{feature}": np.ascontiguousarray(bags.indices),
                f"lengths-{feature}": bags.lengths.astype(np.int32),
            }
        save_file(arrays, self._path)

    def reads(self, coder: int, is_cached: bool) -> np.ndarray:
        """Returns how often the last training rows read each of a coder's rows, as [rows] uint16.

        With `is_cached`, the counts are those with the cache on, and are [rows + sums].
        """
        return self._array(f"{'cached' if is_cached else 'plain'}-{coder}")

    def held_out(self, feature: int) -> Bags:
        """Returns a sparse feature's ids in some validation rows, which are the same rows for every feature.

        A model without bag features stores no such rows.
        """
        return Bags.from_lengths(self._array(f"indices-{feature}"), self._array(f"lengths-{feature}"))

    def _array(self, name: str) -> np.ndarray:
        with safe_open(self._path, "numpy") as file:
            return np.asarray(file.get_tensor(name))
