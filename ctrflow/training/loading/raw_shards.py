"""Reading a shard's bytes straight to the training device.

The safetensors library would copy them once more, and would hold the GIL meanwhile.
"""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctrflow.errors import CtrflowError
from ctrflow.features.shards.files import DTYPES, unpacked

_DTYPES = {code: getattr(torch, name) for code, name in DTYPES.items()}


class RawShard(NamedTuple):
    """A shard's file on the device, with its ids still packed."""

    content: Tensor  # [bytes] uint8: the file after its header
    header: dict[str, Any]  # each array's type, shape and place in `content`, as safetensors wrote them
    metadata: dict[str, str]

    @classmethod
    def read(cls, path: Path, device: torch.device) -> "RawShard":
        """Read a shard's file, and start its copy to `device` on the current stream."""
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            metadata = header.pop("__metadata__")
            size = max(entry["data_offsets"][1] for entry in header.values())
            content = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
            if file.readinto(content.numpy().data) != size:
                raise CtrflowError(f"{path} is cut short. Delete {path.parents[1]}, and run again.")
        return cls(content.to(device, non_blocking=True), header, metadata)

    def arrays(self, statistics: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Unpack the shard on its device, into the tensors that `shards.files.named_arrays` describes.

        `statistics` are those of the shard's part, on the same device.
        """
        stored = {
            name: self.content[slice(*at["data_offsets"])].view(_DTYPES[at["dtype"]]).view(at["shape"])
            for name, at in self.header.items()
        }
        return unpacked(
            stored, self.metadata, partial(self.content.new_zeros, dtype=torch.int32), statistics, torch
        )
