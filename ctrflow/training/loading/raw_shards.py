"""A shard's bytes on the device that trains. safetensors would copy them once more, and hold the GIL."""

import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctrflow.errors import CtrflowError
from ctrflow.features.shards.files import unpacked

_DTYPES = {"F32": torch.float32, "I8": torch.int8, "U8": torch.uint8, "I64": torch.int64}


class RawShard(NamedTuple):
    content: Tensor  # uint8
    header: dict[str, Any]  # as safetensors wrote it
    metadata: dict[str, str]

    @classmethod
    def read(cls, path: Path, device: torch.device) -> "RawShard":
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            metadata = header.pop("__metadata__")
            size = max(entry["data_offsets"][1] for entry in header.values())
            content = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
            if file.readinto(content.numpy().data) != size:
                raise CtrflowError(f"{path} is cut short. Delete {path.parents[1]}, and run again.")
        return cls(content.to(device, non_blocking=True), header, metadata)

    def arrays(self) -> dict[str, Tensor]:
        stored = {
            name: self.content[slice(*at["data_offsets"])].view(_DTYPES[at["dtype"]]).view(at["shape"])
            for name, at in self.header.items()
        }
        return unpacked(stored, self.metadata, partial(self.content.new_zeros, dtype=torch.int32))
