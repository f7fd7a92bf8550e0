"""What the Open Inference Protocol says of the server and its model, in the shape of its JSON."""

from typing import Any

from ctrflow import __version__
from ctrflow.bundle.scoring import Bundle
from ctrflow.serving.protocol.tensors import OUTPUT
from ctrflow.serving.runtime.loaded_models import LoadedModels, ServedModel

CONFIG_TYPES = {"FP64": "TYPE_FP64", "BYTES": "TYPE_STRING"}


def datatypes(bundle: Bundle, optional: bool = False) -> dict[str, str]:
    """For each column that a request must hold, or may hold, one that loses nothing."""
    found: dict[str, str] = {}
    for column in bundle._optional if optional else bundle._columns:
        is_number = column.role == "dense" and found.get(column.name) != "BYTES"
        found[column.name] = "FP64" if is_number else "BYTES"
    return found


def of_server() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "model_configuration", "parameters"]
    return {"name": "ctrflow", "version": __version__, "extensions": extensions}


def of_model(loaded: LoadedModels, name: str, version: str | None) -> dict[str, Any]:
    types = datatypes(loaded.find(name, version).bundle)
    return {
        "name": name,
        "versions": [model.version for model in loaded.models],
        "platform": "ctrflow",
        "inputs": [{"name": column, "datatype": kind, "shape": [-1]} for column, kind in types.items()],
        "outputs": [{"name": OUTPUT, "datatype": "FP32", "shape": [-1]}],
    }


def config(model: ServedModel) -> dict[str, Any]:
    """Triton's extension, which its performance tools read."""
    types = datatypes(model.bundle).items()
    return {
        "name": model.name,
        "platform": "ctrflow",
        "max_batch_size": 0,
        "input": [{"name": name, "data_type": CONFIG_TYPES[kind], "dims": [-1]} for name, kind in types],
        "output": [{"name": OUTPUT, "data_type": "TYPE_FP32", "dims": [-1]}],
    }


def index(loaded: LoadedModels) -> list[dict[str, str]]:
    return [{"name": model.name, "version": model.version, "state": "READY"} for model in loaded.models]
