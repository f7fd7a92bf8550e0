"""Encoded rows with their labels, on disk: `<part>/<n>.safetensors`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from ctrflow.data.parts import Part
from ctrflow.features.inputs import Bags, Inputs


class Shard(NamedTuple):
    inputs: Inputs
    labels: np.ndarray  # int8
    weights: np.ndarray | None = None  # float32, if the data has sample weights


def shard_paths(folder: Path, part: Part) -> list[Path]:
    return sorted((folder / part).glob("*.safetensors"))


def shard_path(folder: Path, part: Part, number: int) -> Path:
    return folder / part / f"{number:06}.safetensors"


def named_arrays(shard: Shard) -> dict[str, np.ndarray]:
    arrays = {"labels": shard.labels, "dense": shard.inputs.dense, "ids": shard.inputs.ids}
    if shard.weights is not None:
        arrays["weights"] = shard.weights
    for feature, bags in enumerate(shard.inputs.bags):
        arrays |= {f"indices.{feature}": bags.indices, f"offsets.{feature}": bags.offsets}
    return arrays


def write_shard(shard: Shard, path: Path) -> None:
    save_file(named_arrays(shard), path)


def read_shard(path: Path) -> Shard:
    arrays = load_file(path)
    count = sum(name.startswith("offsets.") for name in arrays)
    bags = tuple(Bags(arrays[f"indices.{n}"], arrays[f"offsets.{n}"]) for n in range(count))
    return Shard(Inputs(arrays["dense"], arrays["ids"], bags), arrays["labels"], arrays.get("weights"))


def count_rows(path: Path) -> int:
    return int(safe_open(path, "numpy").get_slice("labels").get_shape()[0])


def total_weight(path: Path) -> float:
    with safe_open(path, "numpy") as file:
        names = file.keys()
        return (
            float(file.get_tensor("weights").sum(dtype=np.float64))
            if "weights" in names
            else count_rows(path)
        )
