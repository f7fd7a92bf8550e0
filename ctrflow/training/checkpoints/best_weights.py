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
    """Where memory has no room for them, tables are kept in mapped files: if whole, in their final ones."""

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
        self._in_place: dict[str, np.memmap] = {}
        self.slices = {name: own._replace(values=self._room(name, own)) for name, own in weights.items()}

    def _room(self, name: str, own: RowRange) -> Tensor:
        if not (self._is_on_disk and _is_table(name) and own.rows and not own.is_copy):
            return torch.zeros(own.values.shape, dtype=own.values.dtype, device=self._device)
        path = self._folder / (name if own.rows.step == 1 else f"{self._group.rank}-{name}")
        values = new_mapped(path, tuple(own.values.shape), np.float32)
        if own.rows.step == 1:
            self._in_place[name] = values
        else:
            path.unlink()
        return torch.from_numpy(values)

    def keep(self, weights: Mapping[str, RowRange]) -> None:
        for name, own in weights.items():
            self.slices[name].values.copy_(own.values)

    def write(self) -> None:
        if self._group.leads:
            dense = {name: own.values for name, own in self.slices.items() if not _is_table(name)}
            save_file(dense, self._folder / DENSE_WEIGHTS)
        for name in filter(_is_table, self.slices):
            if name in self._in_place:
                self._in_place[name].flush()
            else:
                write_whole(self._folder / name, self.slices[name], self._group)


def _is_table(name: str) -> bool:
    return name.endswith(".npy")
