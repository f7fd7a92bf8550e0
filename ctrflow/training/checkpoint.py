"""A run's whole state in one safetensors file, which is replaced whole or not at all."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ctrflow.errors import InputError
from ctrflow.evaluation.calibration import Calibration
from ctrflow.training.report import Validation

log = logging.getLogger(__name__)

FORMAT = 1
_FILE = "checkpoint.safetensors"


class Progress(BaseModel):
    """The state that is not in tensors."""

    step: int = 0  # how many are done
    plateaus: int = 0
    stale: int = 0  # validations since the best
    history: list[Validation] = []
    calibration: Calibration = Calibration()  # of the best weights
    id_capacity: int = 0
    timed_steps: int = 0
    seconds: float = 0.0  # that those took


def save_checkpoint(
    folder: Path, tensors: Mapping[str, Tensor], progress: Progress, device: torch.device
) -> None:
    folder.mkdir(exist_ok=True)
    for unfinished in set(folder.iterdir()) - {folder / _FILE}:
        unfinished.unlink()
    random = {f"random.{device.type}": _generator(device).get_state()}
    draft, metadata = folder / "draft", {"format": str(FORMAT), "progress": progress.model_dump_json()}
    save_file({**tensors, **random}, draft, metadata)
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    draft.replace(folder / _FILE)


def load_checkpoint(folder: Path, tensors: Mapping[str, Tensor], device: torch.device) -> Progress | None:
    """Fills `tensors`, one at a time. If there is no usable checkpoint, it leaves them as they are."""
    if not (path := folder / _FILE).exists():
        return None
    try:
        file = safe_open(path, "pt")
        version = int(file.metadata()["format"])
        if version > FORMAT:
            raise InputError(
                f"{path} has format {version}, but this ctrflow reads up to {FORMAT}. Upgrade ctrflow."
            )
        progress = Progress.model_validate_json(file.metadata()["progress"])
        fits = all(file.get_slice(name).get_shape() == list(tensor.shape) for name, tensor in tensors.items())
    except (SafetensorError, ValidationError, KeyError, TypeError):
        fits = False
    if not fits:
        log.warning("Warning: %s is damaged, so training starts again.", path)
        return None
    for name, tensor in tensors.items():
        tensor.copy_(file.get_tensor(name))
    if (name := f"random.{device.type}") in set(file.keys()):
        _generator(device).set_state(file.get_tensor(name))
    return progress


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
