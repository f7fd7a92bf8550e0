"""Finding this machine's devices and memory."""

import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

import torch

from ctrflow.config.train import TrainConfig
from ctrflow.errors import InputError
from ctrflow.memory_maps import host_bytes
from ctrflow.training.distributed import torchrun
from ctrflow.training.planner.plan import Hardware

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(config: TrainConfig) -> torch.device:
    """The device that `train.device` asks for. With `auto`, it is the current GPU if there is one."""
    if config.device == "cuda" and not torch.cuda.is_available():
        raise InputError("train.device is cuda, but torch sees no GPU. Set it to auto, or check the driver.")
    if config.device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def find_hardware(config: TrainConfig) -> Hardware:
    """Describe the hardware that a training may use.

    All GPUs are taken to be like this process's GPU, and under torchrun all machines like this machine.
    """
    device = pick_device(config)
    world = torchrun.world()
    machines, processes = (world.machines, world.processes) if world else (1, None)
    here = Hardware(gpus=0, gpu_bytes=0, host_bytes=host_bytes(), machines=machines, processes=processes)
    if device.type != "cuda":
        return here
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    found = {
        "gpus": torch.cuda.device_count() * machines,
        "gpu_bytes": torch.cuda.mem_get_info(device)[0] + unused,
        "has_bf16": torch.cuda.is_bf16_supported(including_emulation=False),
    }
    return here.model_copy(update=found)


def peak_bytes(device: torch.device) -> int:
    """The most memory that this process has held: torch's reserve on a GPU, and otherwise resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    with suppress(OSError):  # on Linux, getrusage would also count the process that started this one
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
