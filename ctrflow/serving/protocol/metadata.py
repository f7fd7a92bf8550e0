"""The Open Inference Protocol's metadata, as dicts in the shape of its JSON and of its gRPC messages."""

from typing import Any

from ctrflow import __version__
from ctrflow.bundle.scoring import Bundle
from ctrflow.serving.protocol.tensors import OUTPUT
from ctrflow.serving.runtime.loaded_models import LoadedModels, ServedModel

CONFIG_TYPES = {"FP64": "TYPE_FP64", "BYTES": "TYPE_STRING"}  # Triton's name for each datatype


def datatypes(bundle: Bundle, optional: bool = False) -> dict[str, str]:
    """Give each required column, or else each optional one, a datatype that loses none of its values.

    That is FP64 for a column that is read only as a number, and BYTES for any other.
    """
    found: dict[str, str] = {}
    for column in bundle._optional if optional else bundle._columns:
        is_number = column.role == "dense" and found.get(column.name) != "BYTES"
        found[column.name] = "FP64" if is_number else "BYTES"
    return found


def server_metadata() -> dict[str, Any]:
    """The server's name and version, and the extensions of the protocol that it has."""
    extensions = ["binary_tensor_data", "model_configuration", "parameters"]
    return {"name": "ctrflow", "version": __version__, "extensions": extensions}


def model_metadata(loaded: LoadedModels, name: str, version: str | None) -> dict[str, Any]:
    """The loaded versions, and the tensors of `version`, which is the champion's by default."""
    types = datatypes(loaded.find(name, version).bundle)
    return {
        "name": name,
        "versions": [model.version for model in loaded.models],
        "platform": "ctrflow",
        "inputs": [{"name": column, "datatype": kind, "shape": [-1]} for column, kind in types.items()],
        "outputs": [{"name": OUTPUT, "datatype": "FP32", "shape": [-1]}],
    }


def model_config(model: ServedModel) -> dict[str, Any]:
    """The model's tensors as a Triton model configuration, which Triton's performance tools read."""
    types = datatypes(model.bundle).items()
    return {
        "name": model.name,
        "platform": "ctrflow",
        "max_batch_size": 0,
        "input": [{"name": name, "data_type": CONFIG_TYPES[kind], "dims": [-1]} for name, kind in types],
        "output": [{"name": OUTPUT, "data_type": "TYPE_FP32", "dims": [-1]}],
    }


def repository_index(loaded: LoadedModels) -> list[dict[str, str]]:
    """An entry for each loaded version, as Triton's model repository extension lists them."""
    return [{"name": model.name, "version": model.version, "state": "READY"} for model in loaded.models]
