"""Host memory that a GPU's kernels can read and write."""

import mmap
import weakref

import numpy as np
import torch
from torch import Tensor

from ctrflow.errors import CtrflowError

_HUGE_PAGE = 2 << 20


def pinned(count: int, dtype: np.dtype) -> Tensor:
    """At least `count` zeros. Keep this tensor, and not only views of it.

    Torch's own pinned memory would be rounded up to a power of two, and kept after the model is gone.
    """
    size = -(-count * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.empty(size + _HUGE_PAGE, np.uint8)
    memory = memory[-memory.ctypes.data % _HUGE_PAGE :][:size]
    runtime, values = torch.cuda.cudart(), torch.from_numpy(memory.view(dtype)).zero_()
    if int(status := runtime.cudaHostRegister(memory.ctypes.data, size, 0)):
        raise CtrflowError(f"{size / 1e9:.1f} GB of host memory cannot be pinned for the GPU: {status}.")
    weakref.finalize(values, lambda: runtime.cudaHostUnregister(memory.ctypes.data)).atexit = False
    return values
