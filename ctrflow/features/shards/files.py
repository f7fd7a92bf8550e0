"""Reading and writing shards, which hold encoded rows and their labels as `<part>/<n>.safetensors`.

Ids are stored feature by feature, and are packed by `packing`. The file's metadata has each array's
unpacked shape. It also has the shape of any dense columns that the shard leaves out: see `statistics`.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import safe_open

from ctrflow.data.splitting.assignment import Part
from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.shards.packing import Packed, pack, unpack
from ctrflow.features.shards.statistics import read_statistics, with_statistics

FORMAT = 3  # a part of the stage's key, so shards of another format are made anew
_PACKED = ("ids", "lengths", "indices")
_LOOKED_UP = "statistics"
DTYPES = {
    "I64": "int64",
    "F32": "float32",
    "I8": "int8",
    "U8": "uint8",
}  # by safetensors' names, widest first

PackedIds = Mapping[
    str, tuple[Sequence[int], Packed]
]  # for ids, lengths and indices: its shape, and its packed form


class Shard(NamedTuple):
    """The encoded rows of one partition."""

    inputs: Inputs
    labels: np.ndarray  # [rows, tasks] int8 of 0, 1 and NO_LABEL
    weights: np.ndarray | None = None  # [rows, tasks] float32, or [rows, 1] if all tasks share them


class ShardSize(NamedTuple):
    """The size of a shard, by which the loader plans its batches and its memory."""

    rows: int
    weight: float  # the sum of all rows' weights in the main task
    unpacked_bytes: int  # of the inputs in memory, and one label for each row


def shard_paths(folder: Path, part: Part) -> list[Path]:
    """Returns the shards of one part, in order. `folder` is the features stage's folder."""
    return sorted((folder / part).glob("*.safetensors"))


def shard_path(folder: Path, part: Part, number: int) -> Path:
    """Returns the path of one shard under the features stage's `folder`."""
    return folder / part / f"{number:06}.safetensors"


def named_arrays(shard: Shard) -> dict[str, np.ndarray]:
    """Returns a shard's arrays by the names that they are stored under, before packing.

    `lengths` is [bag features, rows], and `indices` has the ids of one bag feature after another.
    """
    inputs, bags = shard.inputs, shard.inputs.bags
    return {
        "labels": shard.labels,
        "dense": inputs.dense,
        "ids": inputs.ids.T,  # [one-hot features, rows]
        "lengths": np.array([one.lengths for one in bags], np.int32).reshape(len(bags), len(inputs)),
        "indices": np.concatenate([np.empty(0, np.int32), *(one.indices for one in bags)]),
    } | ({} if shard.weights is None else {"weights": shard.weights})


def write_shard(shard: Shard, path: Path) -> None:
    """Packs a shard's ids, and writes the shard to `path`."""
    arrays = named_arrays(shard)
    packed = {name: (arrays[name].shape, pack([arrays.pop(name).ravel()])) for name in _PACKED}
    write_packed(arrays, packed, 0, path)


def write_packed(
    arrays: Mapping[str, np.ndarray],
    packed: PackedIds,
    looked_up: int,
    path: Path,
) -> None:
    """Writes a shard, whose ids are `packed` with their shapes. Its `dense` lacks `looked_up` statistics."""
    stored = dict(arrays)
    for name, (_, own) in packed.items():
        stored[f"{name}.planes"], stored[f"{name}.places"] = own
    shapes = {name: shape for name, (shape, _) in packed.items()}
    metadata = {"shapes": json.dumps(shapes | {_LOOKED_UP: [len(arrays["labels"]), looked_up]})}
    _save(stored, metadata, path)


def _save(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str], path: Path) -> None:
    """Writes a safetensors file. That library would copy the arrays, and hold the GIL meanwhile."""
    header: dict[str, object] = {"__metadata__": metadata}
    in_order, size = [], 0
    for code, kind in DTYPES.items():
        for name, array in ((name, array) for name, array in sorted(arrays.items()) if array.dtype == kind):
            header[name] = {"dtype": code, "shape": array.shape, "data_offsets": [size, size + array.nbytes]}
            in_order.append(np.ascontiguousarray(array).reshape(-1).data)
            size += array.nbytes
    assert len(in_order) == len(arrays)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, *in_order])


def unpacked(
    stored: Mapping[str, Any],
    metadata: Mapping[str, str],
    zeros: Callable[[int], Any],
    statistics: Mapping[str, Any],
    xp: Any,
) -> dict[str, Any]:
    """Returns what `named_arrays` gave, from a file's stored arrays or tensors and its metadata.

    `zeros` is passed on to `packing.unpack`. `statistics` is the result of `read_statistics`, and `xp` is the
    library of all these arrays: NumPy or torch.
    """
    arrays, shapes = dict(stored), json.loads(metadata["shapes"])
    for name in _PACKED:
        arrays[name] = unpack(
            Packed(arrays.pop(f"{name}.planes"), arrays.pop(f"{name}.places")), shapes[name], zeros
        )
    if "folds" in arrays:
        arrays["dense"] = with_statistics(arrays["dense"], arrays["ids"], arrays.pop("folds"), statistics, xp)
    return arrays


def read_shard(path: Path, with_dense: bool = True) -> Shard:
    """Reads a shard into NumPy arrays. Without `with_dense`, its `dense` has no columns, which is faster."""
    with safe_open(path, "numpy") as file:
        names = file.keys()
        stored = {name: file.get_tensor(name) for name in names}
        if not with_dense:
            stored["dense"] = stored["dense"][:, :0]
            stored.pop("folds", None)
        arrays = unpacked(
            stored, file.metadata(), partial(np.zeros, dtype=np.int32), read_statistics(path.parent), np
        )
    indices = np.split(arrays["indices"], arrays["lengths"].sum(axis=1).cumsum())[:-1]
    inputs = Inputs(
        arrays["dense"], arrays["ids"].T.copy(), tuple(map(Bags.from_lengths, indices, arrays["lengths"]))
    )
    return Shard(inputs, arrays["labels"], arrays.get("weights"))


def read_labels(path: Path) -> np.ndarray:
    """Returns a shard's labels as flat [rows * tasks] int8, row after row, without reading its inputs."""
    with safe_open(path, "numpy") as file:
        return np.ravel(file.get_tensor("labels"))


def count_tasks(folder: Path) -> int:
    """Returns how many labels each row has in the features stage's `folder`."""
    with safe_open(shard_paths(folder, "train")[0], "numpy") as file:
        return int(file.get_slice("labels").get_shape()[1])


def count_rows(folder: Path, part: Part) -> int:
    """Returns how many rows a part has. Only the files' headers are read."""
    labels = (safe_open(path, "numpy").get_slice("labels") for path in shard_paths(folder, part))
    return sum(int(some.get_shape()[0]) for some in labels)


def shard_size(path: Path) -> ShardSize:
    """Returns a shard's size, from its header and its weights."""
    with safe_open(path, "numpy") as file:
        names = file.keys()
        rows, dense = file.get_slice("dense").get_shape()
        weight = file.get_tensor("weights")[:, 0].sum(dtype=np.float64) if "weights" in names else rows
        others = sum(map(prod, json.loads(file.metadata()["shapes"]).values()))
    return ShardSize(rows, float(weight), rows + 4 * (rows * dense + others))
