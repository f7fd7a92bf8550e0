"""DCNv2's cross layers, x0 * (W x + b) + x, as one autograd function. W x + b is a layer's gate.

Their elementwise work moves matrices too large for any cache, so backward counts its passes. The gradient of
a layer's output is the sum of `parts`: what comes from above the stack, and from each later layer's gate.
The parts are added in registers and never in memory, and x0's gradient is written once, by the first layer.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.triton_accumulate import add_product, add_sums
from ctrflow.kernels.flat import rounded
from ctrflow.kernels.triton_strips import COLUMNS, ROWS, Strips, open_strip, store_sums

REVERSE = True


@triton.jit
def _read(matrix: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(matrix + at, live, other=0.0, eviction_policy="evict_first").to(tl.float32)


@triton.jit(do_not_specialize=["lines"])
def cross_kernel(x0, gate, x, out, lines, BLOCK: tl.constexpr):
    at = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < tl.cast(lines, tl.int64) * 8
    first = _read(x0, at, live)
    tl.store(out + at, first * _read(gate, at, live) + (first if x is None else _read(x, at, live)), live)


@triton.jit(do_not_specialize=["samples", "height"])
def cross_grad_kernel(
    parts: "tuple[tl.tensor, ...]", gates: "tuple[tl.tensor, ...]", x0: tl.tensor, gate_grad: tl.tensor,
    x0_grad: tl.tensor, sums: tl.tensor, samples: int, height: int,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns a strip of one layer. `gates` run from the last layer back, as `parts` do."""
    first, stop, column = open_strip(samples, height, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(first, stop, ROWS):
        row = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        at, live = row * WIDTH + column, (row < stop) & (column < WIDTH)
        grad, to_x0 = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
        for n in tl.static_range(len(parts)):
            grad += _read(parts[n], at, live)
            if x0_grad is not None:
                to_x0 += grad * _read(gates[n], at, live)
        to_gate = grad * _read(x0, at, live)
        tl.store(gate_grad + at, to_gate, live)
        if x0_grad is not None:
            tl.store(x0_grad + at, to_x0 + grad, live)
        total += to_gate
    store_sums(sums, column, WIDTH, total)


class Cross(torch.autograd.Function):
    """[batch, width] -> the same. A layer is three parameters: W is `up @ down`, or `up` with no `down`."""

    @staticmethod
    def forward(ctx: Any, x0: Tensor, *parameters: Any) -> Tensor:
        ctx.layers = [parameters[at : at + 3] for at in range(0, len(parameters), 3)]
        x = x0 = x0.contiguous()
        kept = []
        for down, up, bias in ctx.layers:
            inner = x if down is None else x @ rounded(down, x.dtype).T
            gate = torch.addmm(rounded(bias, x.dtype), inner, rounded(up, x.dtype).T)
            kept += [x, inner, gate]
            if REVERSE:
                out = torch.empty_like(x)
                cross_kernel[(triton.cdiv(x.numel(), 2048),)](
                    x0, gate, None if x is x0 else x, out, x.numel() // 8, 2048
                )
                x = out
            else:
                x = torch.addcmul(x, x0, gate)
        ctx.save_for_backward(*kept)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, parts = ctx.saved_tensors, [grad.contiguous()]
        x0, gates, strips, x0_grad = kept[0], kept[::-3], Strips.of(grad), torch.empty_like(parts[0])
        for number, (down, up, bias) in reversed(list(enumerate(ctx.layers))):
            x, inner = kept[3 * number : 3 * number + 2]
            to_inner, sums = torch.empty_like(x0), strips.new_sums(x0)
            cross_grad_kernel[strips.grid](
                tuple(parts), gates, x0, to_inner, None if number else x0_grad, sums,
                len(x0), strips.height, x0.shape[1], ROWS, COLUMNS,
            )  # fmt: skip
            add_product(up, to_inner, inner)
            add_sums(bias, sums)
            if down is not None:
                to_inner = to_inner @ rounded(up, x.dtype)
                add_product(down, to_inner, x)
            matrix = rounded(up if down is None else down, x.dtype)
            parts.append(to_inner @ matrix if number else x0_grad.addmm_(to_inner, matrix))
        return x0_grad, *(None,) * len(kept)
