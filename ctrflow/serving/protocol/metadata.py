"""The Open Inference Protocol's metadata, as dicts in the shape of its JSON and of its gRPC messages."""

from collections.abc import Sequence
from typing import Any

from ctrflow import __version__
from ctrflow.data.types import type_of
from ctrflow.data.types.base import WireType
from ctrflow.data.values.columns import Column
from ctrflow.serving.runtime.loaded_models import LoadedModels, ServedModel

CONFIG_TYPES = {"FP32": "TYPE_FP32", "FP64": "TYPE_FP64", "BYTES": "TYPE_STRING"}  # Triton's names


def wire_types(columns: Sequence[Column]) -> dict[str, WireType]:
    """The wire type of each column, by name.

    One that is read in two ways travels as text, which loses nothing.
    """
    found: dict[str, WireType] = {}
    for column in columns:
        if column.name not in found or found[column.name].datatype != "BYTES":
            found[column.name] = type_of(column).wire_type(column)
    return found


def _shape(wire: WireType) -> list[int]:
    return [-1, wire.width] if wire.width else [-1]


def server_metadata() -> dict[str, Any]:
    """The server's name and version, and the extensions of the protocol that it has."""
    extensions = ["binary_tensor_data", "model_configuration", "parameters"]
    return {"name": "ctrflow", "version": __version__, "extensions": extensions}


def model_metadata(loaded: LoadedModels, name: str, version: str | None) -> dict[str, Any]:
    """The loaded versions, and the tensors of `version`, which is the champion's by default."""
    signature = loaded.find(name, version).bundle.signature
    types = wire_types(signature.inputs)
    return {
        "name": name,
        "versions": [model.version for model in loaded.models],
        "platform": "ctrflow",
        "inputs": [
            {"name": column, "datatype": wire.datatype, "shape": _shape(wire)}
            for column, wire in types.items()
        ],
        "outputs": [{"name": output, "datatype": "FP32", "shape": [-1]} for output in signature.output_names],
    }


def model_config(model: ServedModel) -> dict[str, Any]:
    """The model's tensors as a Triton model configuration, which Triton's performance tools read."""
    types = wire_types(model.bundle.signature.inputs).items()
    return {
        "name": model.name,
        "platform": "ctrflow",
        "max_batch_size": 0,
        "input": [
            {"name": name, "data_type": CONFIG_TYPES[wire.datatype], "dims": _shape(wire)}
            for name, wire in types
        ],
        "output": [{"name": name, "data_type": "TYPE_FP32", "dims": [-1]} for name in model.outputs],
    }


def repository_index(loaded: LoadedModels) -> list[dict[str, str]]:
    """An entry for each loaded version, as Triton's model repository extension lists them."""
    return [{"name": model.name, "version": model.version, "state": "READY"} for model in loaded.models]
