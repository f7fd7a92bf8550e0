"""Choosing between the CPU and a GPU for a stage's rows. torch is imported only if a GPU could pay."""

from typing import Literal

from ctrflow.errors import InputError

DeviceChoice = Literal["auto", "cpu", "cuda"]

MIN_GPU_ROWS = 200_000  # with fewer rows, a CPU finishes before a GPU could load its kernels


def uses_gpu(choice: DeviceChoice, rows: int, key: str) -> bool:
    """Returns whether this many rows are to be worked on by a GPU. `key` names the setting in messages."""
    if choice == "cpu" or (choice == "auto" and rows < MIN_GPU_ROWS):
        return False
    import torch

    if choice == "cuda" and not torch.cuda.is_available():
        raise InputError(f"{key} is cuda, but torch sees no GPU. Set it to auto, or check the driver.")
    return torch.cuda.is_available()
