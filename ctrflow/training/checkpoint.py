"""A run's whole state in one safetensors file, which is replaced whole or not at all."""

import logging
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ctrflow.errors import InputError
from ctrflow.evaluation.calibration import Calibration
from ctrflow.training.report import Validation

log = logging.getLogger(__name__)

FORMAT = 1
_COPIED_BYTES = 16 << 20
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
    """A full disk does not end the run, which may well finish without a checkpoint."""
    state = {name: _on_host(tensor) for name, tensor in tensors.items()}
    state[f"random.{device.type}"] = _generator(device).get_state()
    text, draft = progress.model_dump_json(), folder / "draft"
    metadata = {
        "format": str(FORMAT),
        "progress": text,
        "crc32": _checksum(text, map(state.__getitem__, sorted(state))),
    }
    try:
        _remove_drafts(folder)
        folder.mkdir(exist_ok=True)
        save_file(state, draft, metadata)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(folder / _FILE)
    except (OSError, SafetensorError) as error:
        log.warning("Warning: no checkpoint could be written to %s (%s). Training goes on.", folder, error)
        _remove_drafts(folder)


def load_checkpoint(folder: Path, tensors: Mapping[str, Tensor], device: torch.device) -> Progress | None:
    """Fills `tensors`, one at a time. If there is no usable checkpoint, it leaves them as they are."""
    if not (path := folder / _FILE).exists():
        return None
    try:
        file = safe_open(path, "pt")
        metadata, names = file.metadata(), sorted(file.keys())
        if (version := int(metadata["format"])) > FORMAT:
            raise InputError(
                f"{path} has format {version}, but this ctrflow reads up to {FORMAT}. Upgrade ctrflow."
            )
        fits = all(file.get_slice(name).get_shape() == list(tensor.shape) for name, tensor in tensors.items())
        is_whole = fits and metadata["crc32"] == _checksum(metadata["progress"], map(file.get_tensor, names))
    except (SafetensorError, KeyError, TypeError):
        is_whole = False
    if not is_whole:
        log.warning("Warning: %s is damaged, so training starts again.", path)
        return None
    for name, tensor in tensors.items():
        tensor.copy_(file.get_tensor(name))
    if (name := f"random.{device.type}") in names:
        _generator(device).set_state(file.get_tensor(name))
    return Progress.model_validate_json(metadata["progress"])


def _on_host(tensor: Tensor) -> Tensor:
    """A user's buffers may be views of one another, which safetensors refuses. Tables are not copied."""
    is_small = tensor.nbytes < _COPIED_BYTES
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=is_small).contiguous()


def _checksum(text: str, tensors: Iterable[Tensor]) -> str:
    crc = zlib.crc32(text.encode())
    for tensor in tensors:
        crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return str(crc)


def _remove_drafts(folder: Path) -> None:
    for unfinished in set(folder.glob("*")) - {folder / _FILE}:
        unfinished.unlink()


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
