"""The copy of the weights that did best so far, which becomes the train stage's files."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from ctrflow.bundle.format.manifest import DENSE_WEIGHTS
from ctrflow.memory_maps import new_mapped
from ctrflow.training.distributed.process_group import ProcessGroup
from ctrflow.training.planner.plan import Plan
from ctrflow.training.tables.slices import RowRange, write_whole


class BestWeights:
    """A copy of this process's weights, on the device, in host memory or on disk, as the plan says.

    On disk, each table is a memory-mapped file. A table that this process holds whole is mapped to its final
    file in `folder`, so it need not be written again. `slices` has the copy, by the names of
    `Network.weights`.
    """

    def __init__(
        self,
        weights: Mapping[str, RowRange],
        plan: Plan,
        folder: Path,
        device: torch.device,
        group: ProcessGroup,
    ) -> None:
        self._folder, self._group, self._is_on_disk = folder, group, plan.best_weights == "disk"
        self._device = device if plan.best_weights == "device" else torch.device("cpu")
        self._in_place: dict[str, np.memmap] = {}  # the tables that are mapped to their final files
        self.slices = {
            name: part._replace(values=self._allocate(name, part)) for name, part in weights.items()
        }

    def _allocate(self, name: str, part: RowRange) -> Tensor:
        if not (self._is_on_disk and _is_table(name) and part.rows and not part.is_copy):
            return torch.zeros(part.values.shape, dtype=part.values.dtype, device=self._device)
        path = self._folder / (name if part.rows.step == 1 else f"{self._group.rank}-{name}")
        values = new_mapped(path, tuple(part.values.shape), np.float32)
        if part.rows.step == 1:
            self._in_place[name] = values
        else:
            path.unlink()  # the mapping stays usable, and leaves no file behind
        return torch.from_numpy(values)

    def keep(self, weights: Mapping[str, RowRange]) -> None:
        """Overwrite the copy with these weights."""
        for name, part in weights.items():
            self.slices[name].values.copy_(part.values)

    def write(self) -> None:
        """Write the dense weights and one file for each table to the folder. Every process must call this."""
        if self._group.leads:
            dense = {name: part.values for name, part in self.slices.items() if not _is_table(name)}
            save_file(dense, self._folder / DENSE_WEIGHTS)
        for name in filter(_is_table, self.slices):
            if name in self._in_place:
                self._in_place[name].flush()
            else:
                write_whole(self._folder / name, self.slices[name], self._group)


def _is_table(name: str) -> bool:
    return name.endswith(".npy")
