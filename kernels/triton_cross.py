"""DCNv2's cross layers, x0 * (W x + b) + x, as one autograd function.

Autograd would make and add up a gradient of x0 for each layer. Here one kernel a layer does all elementwise
work, and cuBLAS adds the skip connection as it multiplies.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctrflow.kernels.accumulate import add_product, add_sums
from ctrflow.kernels.flat import rounded
from ctrflow.kernels.triton_strips import COLUMNS, ROWS, Strips, open_strip, store_sums


@triton.jit(do_not_specialize=["samples", "height"])
def cross_grad_kernel(
    grad: tl.tensor, x0: tl.tensor, gate: tl.tensor, gate_grad: tl.tensor, x0_grad: tl.tensor,
    sums: tl.tensor, samples: int, height: int,
    FIRST: tl.constexpr, LAST: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns a strip of one layer, whose gate is W x + b. It reads each matrix once."""
    first, stop, column = open_strip(samples, height, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(first, stop, ROWS):
        row = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        at, live = row * WIDTH + column, (row < stop) & (column < WIDTH)
        incoming = tl.load(grad + at, live, other=0.0).to(tl.float32)
        to_gate = incoming * tl.load(x0 + at, live, other=0.0).to(tl.float32)
        to_x0 = incoming * tl.load(gate + at, live, other=0.0).to(tl.float32)
        if FIRST:  # its x is x0
            to_x0 += incoming
        if not LAST:
            to_x0 += tl.load(x0_grad + at, live, other=0.0).to(tl.float32)
        tl.store(gate_grad + at, to_gate, live)
        tl.store(x0_grad + at, to_x0, live)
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
            x = torch.addcmul(x, x0, gate)
        ctx.save_for_backward(*kept)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, grad = ctx.saved_tensors, grad.contiguous()
        x0, strips, x0_grad = kept[0], Strips.of(grad), torch.empty_like(grad)
        for number, (down, up, bias) in reversed(list(enumerate(ctx.layers))):
            x, inner, gate = kept[3 * number : 3 * number + 3]
            is_first, is_last = number == 0, number == len(ctx.layers) - 1
            to_inner, sums = torch.empty_like(grad), strips.new_sums(grad)
            cross_grad_kernel[strips.grid](
                grad, x0, gate, to_inner, x0_grad, sums, len(grad), strips.height,
                is_first, is_last, grad.shape[1], ROWS, COLUMNS,
            )  # fmt: skip
            add_product(up, to_inner, inner)
            add_sums(bias, sums)
            if down is not None:
                to_inner = to_inner @ rounded(up, x.dtype)
                add_product(down, to_inner, x)
            target = x0_grad if is_first else torch.empty_like(grad) if is_last else grad  # never autograd's
            matrix = rounded(up if down is None else down, x.dtype)
            grad = torch.addmm(x0_grad if is_first else grad, to_inner, matrix, out=target)
        return grad, *(None,) * len(kept)
