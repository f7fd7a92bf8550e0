"""DCNv2's cross layers, `x0 * (W x + b) + x`, as one autograd function. `W x + b` is called the gate.

The elementwise work moves matrices too large for any cache, and takes longer than the product before it. So
each product as wide as x0 is fused with that work in a kernel, where one program owns a [ROWS, COLUMNS] tile
of the row-major [samples, WIDTH] result. The program first asks for its tiles of the elementwise operands,
and multiplies while they arrive.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ctrflow.kernels.dense.accumulate import add_product, add_sums
from ctrflow.kernels.launching import register_limit
from ctrflow.kernels.optim.flat import rounded

# Small, so that three programs share a multiprocessor, and some multiply while others wait for memory.
ROWS, COLUMNS, DEPTH_BYTES = 64, 128, 128
REGISTERS = 168  # for each thread. With even one more, only two programs fit, and take a quarter longer


class Shape(NamedTuple):
    """The sizes that a cross kernel is compiled for."""

    WIDTH: tl.constexpr  # of x0
    INNER: tl.constexpr  # the length of each product's sums
    ROWS: tl.constexpr
    COLUMNS: tl.constexpr
    DEPTH: tl.constexpr  # how much of INNER one iteration takes
    EVEN: tl.constexpr  # whether tiles fit exactly, and so need no masks, which take registers


@triton.jit
def _open_tile(samples: int, shape: Shape) -> tuple[tl.tensor, ...]:
    """This program's first row and column, its [ROWS, 1] rows and [1, COLUMNS] columns, and their mask."""
    across = tl.cdiv(shape.WIDTH, shape.COLUMNS)
    row, column = tl.program_id(0) // across * shape.ROWS, tl.program_id(0) % across * shape.COLUMNS
    rows, columns = row + tl.arange(0, shape.ROWS)[:, None], column + tl.arange(0, shape.COLUMNS)[None, :]
    live = (rows < samples) & (columns < shape.WIDTH)
    if shape.EVEN:
        live = tl.full(live.shape, True, tl.int1)
    return row, column, rows, columns, live


@triton.jit
def _multiply_add(
    total: tl.tensor,
    left: tl.tensor_descriptor,
    right: tl.tensor_descriptor,
    row: tl.tensor,
    column: tl.tensor,
    TRANSPOSED: tl.constexpr,
    shape: Shape,
) -> tl.tensor:
    """`total` plus a tile of [samples, INNER] times [INNER, WIDTH], or times [WIDTH, INNER] transposed."""
    for done in range(0, shape.INNER, shape.DEPTH):
        left_block = left.load([row, done])
        right_block = right.load([column, done]).T if TRANSPOSED else right.load([done, column])
        total = tl.dot(left_block, right_block, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["samples"])
def cross_kernel(
    inner: tl.tensor_descriptor, up: tl.tensor_descriptor, bias: tl.tensor, x0: tl.tensor, x: tl.tensor,
    gate: tl.tensor, out: tl.tensor, OUT_STRIDE: tl.constexpr, samples: int, shape: Shape,
) -> None:  # fmt: skip
    """One program owns a tile of a layer's `gate = inner @ up.T + bias` and `out = x0 * gate + x`.

    The gate is stored for backward. In the first layer `x` is None, since it is x0.
    """
    row, column, rows, columns, live = _open_tile(samples, shape)
    at = rows * shape.WIDTH + columns
    first = tl.load(x0 + at, live)
    skipped = first if x is None else tl.load(x + at, live)
    found = _multiply_add(tl.zeros(at.shape, tl.float32), inner, up, row, column, True, shape)
    found = (found + tl.load(bias + columns, columns < shape.WIDTH)).to(first.dtype)
    tl.store(gate + at, found, live)
    tl.store(out + rows * OUT_STRIDE + columns, tl.fma(first, found, skipped), live)


@triton.jit(do_not_specialize=["samples"])
def gate_grad_kernel(
    inner_grad: tl.tensor_descriptor, down: tl.tensor_descriptor, above: tl.tensor, x0: tl.tensor,
    grad: tl.tensor, gate_grad: tl.tensor, sums: tl.tensor, ABOVE_STRIDE: tl.constexpr, samples: int,
    shape: Shape,
) -> None:  # fmt: skip
    """One program owns a tile of the gradients of a layer's output and of its gate.

    The output's gradient is `grad = above + inner_grad @ down`, from the layer above. The last layer has no
    `inner_grad`, and uses `above` as it is. The tile's column sums go to `sums` [samples / ROWS, WIDTH], for
    the bias, which saves reading `gate_grad` again.
    """
    row, column, rows, columns, live = _open_tile(samples, shape)
    at = rows * shape.WIDTH + columns
    first, found = tl.load(x0 + at, live), tl.load(above + rows * ABOVE_STRIDE + columns, live)
    if inner_grad is not None:
        product = _multiply_add(tl.zeros(at.shape, tl.float32), inner_grad, down, row, column, False, shape)
        found += product.to(first.dtype)
        tl.store(grad + at, found, live)
    to_gate = found * first
    tl.store(gate_grad + at, to_gate, live)
    # A product with ones sums the columns on the tensor cores, where `tl.sum` needs a hundred shuffles.
    # `tl.dot` needs at least 16 rows, so the result has 16 equal rows, and only the first is stored.
    ones, nth = tl.full([16, shape.ROWS], 1.0, tl.float32).to(first.dtype), tl.arange(0, 16)[:, None]
    totals = tl.dot(ones, tl.where(live, to_gate, 0.0), input_precision="ieee")
    targets = sums + (row // shape.ROWS + nth) * shape.WIDTH + columns
    tl.store(targets, totals, (nth == 0) & (columns < shape.WIDTH))


@triton.jit(do_not_specialize=["samples"])
def x0_grad_kernel(
    inner_grad: tl.tensor_descriptor, down: tl.tensor_descriptor, grads: "tuple[tl.tensor, ...]",
    gates: "tuple[tl.tensor, ...]", out: tl.tensor, LAST_STRIDE: tl.constexpr, samples: int, shape: Shape,
) -> None:  # fmt: skip
    """One program owns a tile of x0's gradient, and writes it once for all layers.

    x0 multiplies every layer's gate, and is also the first layer's input. `grads` and `gates` hold each
    layer's output gradient and gate. The rows of the last gradient are LAST_STRIDE apart.
    """
    row, column, rows, columns, live = _open_tile(samples, shape)
    at = rows * shape.WIDTH + columns
    total = tl.load(grads[0] + (rows * LAST_STRIDE + columns if len(grads) == 1 else at), live)
    for n in tl.static_range(len(grads)):
        grad = tl.load(grads[n] + (rows * LAST_STRIDE + columns if n == len(grads) - 1 else at), live)
        total = tl.fma(grad, tl.load(gates[n] + at, live), total)
    tl.store(out + at, _multiply_add(total.to(tl.float32), inner_grad, down, row, column, False, shape), live)


def _launch(kernel: Any, x0: Tensor, left: Tensor | None, right: Tensor | None, *others: object) -> None:
    """Launch a kernel that multiplies `left` by `right`. On Hopper, the TMA unit fetches their tiles."""
    (samples, width), depth = x0.shape, DEPTH_BYTES // x0.element_size()
    factors = [None, None]
    if left is not None:
        block = [COLUMNS, depth] if kernel is cross_kernel else [depth, COLUMNS]
        factors = [
            TensorDescriptor.from_tensor(left, [ROWS, depth]),
            TensorDescriptor.from_tensor(right, block),
        ]
    is_even = samples % ROWS == 0 and width % COLUMNS == 0
    inner = 0 if left is None else left.shape[1]
    shape = Shape(*map(tl.constexpr, (width, inner, ROWS, COLUMNS, depth, is_even)))
    grid = (triton.cdiv(samples, ROWS) * triton.cdiv(width, COLUMNS),)
    kernel[grid](*factors, *others, samples, shape, **register_limit(REGISTERS))


class Cross(torch.autograd.Function):
    """A stack of cross layers, from [batch, width] to the same shape, followed by the columns of any `tail`.

    The last layer writes beside the tail, which saves a concatenation and a copy of its gradient.
    Each layer is three parameters: `down`, `up` and `bias`. W is `up @ down`, or `up` if `down` is None.
    """

    @staticmethod
    def forward(ctx: Any, x0: Tensor, tail: Tensor | None, *parameters: Any) -> Tensor:
        """Run all layers, and save each one's input, low-rank projection and gate."""
        ctx.layers = [parameters[at : at + 3] for at in range(0, len(parameters), 3)]
        x = x0 = x0.contiguous()
        saved = []
        (samples, width), extra = x0.shape, 0 if tail is None else tail.shape[1]
        for number, (down, up, bias) in enumerate(ctx.layers, 1):
            inner = x if down is None else x @ rounded(down, x.dtype).T
            gate, skipped = torch.empty_like(x), None if x is x0 else x
            out = x.new_empty(samples, width + extra * (number == len(ctx.layers)))
            _launch(cross_kernel, x0, inner, rounded(up, x.dtype), bias, x0, skipped, gate, out, out.shape[1])
            saved += [x, inner, gate]
            x = out
        if tail is not None:
            x[:, width:] = tail
        ctx.save_for_backward(*saved)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of x0 and the tail. `accumulate` adds the parameters' to them directly."""
        saved, above = ctx.saved_tensors, grad.contiguous()
        x0 = saved[0]
        tail_grad = above[:, x0.shape[1] :] if ctx.needs_input_grad[1] else None
        grads: list[Tensor] = []  # of each layer's output
        product: tuple[Tensor | None, ...] = (None, None)  # what the layer above sends back through its gate
        for number, (down, up, bias) in reversed(list(enumerate(ctx.layers))):
            x, inner = saved[3 * number : 3 * number + 2]
            grad, to_inner = torch.empty_like(x0) if grads else above, torch.empty_like(x0)
            sums = x0.new_empty(triton.cdiv(len(x0), ROWS), x0.shape[1], dtype=torch.float32)
            _launch(gate_grad_kernel, x0, *product, above, x0, grad, to_inner, sums, above.shape[1])
            grads.insert(0, above := grad)
            add_product(up, to_inner, inner)
            add_sums(bias, sums)
            if down is not None:
                to_inner = to_inner @ rounded(up, x.dtype)
                add_product(down, to_inner, x)
            product = to_inner, rounded(up if down is None else down, x.dtype)
        _launch(
            x0_grad_kernel,
            x0,
            *product,
            tuple(grads),
            saved[2::3],
            out := torch.empty_like(x0),
            grads[-1].shape[1],
        )
        return out, tail_grad, *(None,) * len(saved)
