"""`FlatOptimizer`'s step in Triton."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.optim.flat import DenseSettings, FlatBuffers

BLOCK = 1024
PROGRAMS = 264


@triton.jit(do_not_specialize=["size_in_16s"])
def flat_kernel(
    flat: FlatBuffers, scale: tl.tensor, skip: tl.tensor, size_in_16s: int,
    RULE: tl.constexpr, BETA1: tl.constexpr, BETA2: tl.constexpr, EPS: tl.constexpr, DECAY: tl.constexpr,
    LOG1: tl.constexpr, LOG2: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns every n-th block of BLOCK elements of the flat buffers, where n is the grid's size.

    It steps the weights and writes their 16-bit copy in one pass. The programs are few, to leave room on each
    multiprocessor for the tables' step, which runs at the same time. The size comes in units of 16 so that
    the compiler knows it to be aligned. LOG1 and LOG2 are the logs of the betas.
    """
    size = tl.cast(size_in_16s, tl.int64) * 16
    for start in range(tl.program_id(0).to(tl.int64) * BLOCK, size, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        live = at < size
        if skip is not None:
            live &= tl.load(skip) == 0
        grad = tl.load(flat.grad + at, live, other=0.0)
        if scale is not None:
            grad *= tl.load(scale)
        weight, lr = tl.load(flat.weight + at, live, other=0.0), tl.load(flat.lr)
        if RULE == "adam":
            moments = tl.load(flat.moments + at, live, other=0.0)
            squares = tl.load(flat.squares + at, live, other=0.0)
            moments += (grad - moments) * (1 - BETA1)
            squares += (grad * grad - squares) * (1 - BETA2)
            steps = tl.maximum(tl.load(flat.steps), 1).to(tl.float32)
            change = moments / (
                _bias_correction(steps * LOG1) * (tl.sqrt(squares / _bias_correction(steps * LOG2)) + EPS)
            )
            tl.store(flat.squares + at, squares, live)
        elif RULE == "sgd":
            change = grad
        else:
            moments = tl.load(flat.moments + at, live, other=0.0) * BETA1 + grad
            change = grad + moments * BETA1 if RULE == "nesterov" else moments
        weight -= lr * (change + DECAY * weight)
        tl.store(flat.weight + at, weight, live)
        if flat.moments is not None:
            tl.store(flat.moments + at, moments, live)
        if flat.rounded is not None:
            tl.store(flat.rounded + at, weight, live)


@triton.jit
def _bias_correction(power: tl.tensor) -> tl.tensor:
    """1 - exp(power). Near 0 it uses a series, since the float32 subtraction would lose most digits."""
    return tl.where(power > -0.02, -power * (1 + power * (0.5 + power / 6)), 1 - tl.exp(power))


def step(
    flat: FlatBuffers, rule: str, constants: DenseSettings, scale: Tensor | None, skip: Tensor | None
) -> None:
    """Launch one step over all dense parameters. `scale` and `skip` are scalars on the device."""
    size, logs = len(flat.weight), [math.log(max(beta, 1e-30)) for beta in constants[:2]]
    flat_kernel[(min(triton.cdiv(size, BLOCK), PROGRAMS),)](
        flat, scale, skip, size // 16, rule, *constants, *logs, BLOCK
    )
