"""Launching Triton kernels with little work on the host.

A call such as `kernel[grid](...)` inspects every argument, to choose a compiled version of the kernel. That
takes several times as long as the launch itself. A `BoundKernel` lets Triton choose once, and then launches
that version directly, as `torch.compile` does.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver

Signature = Hashable
_NO_PROFILER_HOOKS = None, None, None  # a launch's metadata, and the hooks that run before and after it


def signature_of(first: Tensor, *others: Tensor | None) -> Signature:
    """What Triton compiles a kernel for: the tensors' device, and each one's type and alignment."""
    return first.device, *[
        one if one is None else (one.dtype, one.data_ptr() % 16) for one in (first, *others)
    ]


def register_limit(registers: int) -> dict[str, int]:
    """The launch option that limits a thread's registers. AMD's compiler has none."""
    return {} if torch.version.hip else {"maxnreg": registers}


class Addresses(tuple[int | None, ...]):
    """The addresses of a tuple of `tensors`, which a `BoundKernel` takes in that tuple's place.

    Every launch asks each tensor for its address, and has the driver check it. That is a third of a launch's
    time, so tensors that go to several launches are asked once.
    """

    tensors: Sequence[Tensor | None]


def addresses_of(tensors: Sequence[Tensor | None]) -> Addresses:
    """The addresses of these tensors, whose device no launch will check. The result keeps them alive."""
    addresses = Addresses([one if one is None else one.data_ptr() for one in tensors])
    addresses.tensors = tensors
    return addresses


class BoundKernel:
    """A kernel with its `tl.constexpr` arguments and its options, for tensors of one `Signature`.

    Keep a `BoundKernel` for each signature. An integer that changes between its calls must be listed in the
    kernel's `do_not_specialize`, and must fit in 32 bits unless it is annotated as `tl.int64`.
    """

    def __init__(self, kernel: Any, **constants: object) -> None:
        self._kernel, self._constants = kernel, constants
        self._launch: Any = None

    def __call__(self, grid: tuple[int, int], *arguments: object) -> None:
        """Launch the kernel on the current stream. A grid of no programs only compiles it."""
        if (launch := self._launch) is None:
            self._launch_through_triton(grid, arguments)
        elif grid[0]:
            stream = self._current_stream(self._device)
            launch(*grid, 1, stream, *self._handles, *arguments, *self._constexpr_values)

    def _launch_through_triton(self, grid: tuple[int, int], arguments: tuple[object, ...]) -> None:
        """Let Triton compile and launch the kernel, and keep what a direct launch needs."""
        with_tensors = [one.tensors if isinstance(one, Addresses) else one for one in arguments]
        if compiled := self._kernel[grid](*with_tensors, **self._constants):  # None in the interpreter
            constexpr_names = self._kernel.arg_names[len(arguments) :]
            self._constexpr_values = [self._constants[name] for name in constexpr_names]
            self._device = driver.active.get_current_device()
            self._current_stream = driver.active.get_current_stream
            self._handles = compiled.function, compiled.packed_metadata, *_NO_PROFILER_HOOKS
            self._launch = compiled.run
