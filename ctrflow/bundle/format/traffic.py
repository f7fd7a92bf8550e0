"""What a bundle remembers of its traffic, so that a server can place its rows and time its caches."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from ctrflow.bundle.format.manifest import TRAFFIC
from ctrflow.features.encoder.inputs import Bags


class Traffic:
    def __init__(self, folder: Path) -> None:
        self._path = folder / TRAFFIC

    def write(
        self, plain: Mapping[int, np.ndarray], cached: Mapping[int, np.ndarray], held_out: Mapping[int, Bags]
    ) -> None:
        """The first two are by coder, and the last by feature."""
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
        """How often the last training rows read each row, and with the cache each sum too."""
        return self._array(f"{'cached' if is_cached else 'plain'}-{coder}")

    def held_out(self, feature: int) -> Bags:
        """Of the same validation rows, for every sparse feature. A model without bags has none."""
        return Bags.from_lengths(self._array(f"indices-{feature}"), self._array(f"lengths-{feature}"))

    def _array(self, name: str) -> np.ndarray:
        with safe_open(self._path, "numpy") as file:
            return np.asarray(file.get_tensor(name))
