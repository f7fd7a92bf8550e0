"""Forward and backward as torch operators, which `torch.compile` calls without looking inside.

An operator finds its embedding module by an integer key. If the tables were arguments, the compiler would
have to treat backward as changing its inputs, and could copy the tables whole.

Eager code uses a plain autograd function in `base.py`, which the host calls faster than an operator.
"""

from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakMethod

import torch
from torch import Tensor

from ctrflow.kernels.embedding.arguments import Lookups

Forward = Callable[[Lookups, Tensor, Tensor], None]  # takes the batch, the output and the lookup order
# Takes the batch, the lookup order and the output's gradient. The last argument receives the gradient of the
# per-sample weights, and is None if they need none.
Backward = Callable[[Lookups, Tensor, Tensor, Tensor | None], None]


class _Bodies(NamedTuple):
    """The methods of one module that the operators run. Each is a `WeakMethod`: a call gives the method."""

    forward: Callable[[], Any]
    backward: Callable[[], Any]


_bodies: dict[int, _Bodies] = {}
_numbers = count()


def register(forward: Forward, backward: Backward) -> int:
    """Return a new key by which the operators find these methods of a module, without keeping it alive."""
    key = next(_numbers)
    _bodies[key] = _Bodies(WeakMethod(forward, lambda _: _bodies.pop(key, None)), WeakMethod(backward))
    return key


@torch.library.custom_op("ctrflow::look_up", mutates_args=())
def look_up(
    anchor: Tensor,
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    module: int,
    rows: int,
    width: int,
    dtype: torch.dtype,
    order_size: int,
    deferred: bool,
) -> tuple[Tensor, Tensor]:
    """Run a module's forward. Returns the [rows, width] output, and the `LookupOrder` buffer for backward.

    Autograd calls backward only if some input wants a gradient, and `anchor` is that input. It has one
    element, because the compiler drops whatever leads only to an empty tensor. Compiled graphs are cached on
    disk by their arguments, so everything that decides a shape or a branch is an argument.
    """
    out, order = _allocate(
        anchor, indices, offsets, weights, module, rows, width, dtype, order_size, deferred
    )
    forward: Forward = _bodies[module].forward()
    forward(Lookups(indices, offsets, weights), out, order)
    return out, order


@look_up.register_fake
def _allocate(anchor: Tensor, indices: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    rows, width, dtype, order_size = arguments[3:7]
    return indices.new_empty(rows, width, dtype=dtype), indices.new_empty(order_size, dtype=torch.int64)


def _run_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    order: Tensor,
    module: int,
    call: int,
    wanted: int,
) -> tuple[Tensor, Tensor]:
    """Run a module's backward. Returns the gradients of the anchor and of the per-sample weights.

    `wanted` is the number of per-sample weights, or 0 if they need no gradient. `call` differs in every call,
    or else the compiler would merge two equal steps into one.
    """
    zero, weight_grad = _zeros(grad, wanted)
    backward: Backward = _bodies[module].backward()
    backward(Lookups(indices, offsets, weights), order, grad, weight_grad if wanted else None)
    return zero, weight_grad


def _zeros(grad: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return grad.new_zeros(1, dtype=torch.float32), grad.new_zeros(arguments[-1], dtype=torch.float32)


_step = torch.library.custom_op("ctrflow::step", _run_backward, mutates_args=())
# A deferred backward hands over its gradients in Python, which the compiler's CUDA graphs would not replay.
_defer = torch.library.custom_op(
    "ctrflow::defer", _run_backward, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
_step.register_fake(_zeros)
_defer.register_fake(_zeros)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, indices, offsets, weights, ctx.number, *_, ctx.deferred = inputs
    ctx.bound_method = _bodies[ctx.number].backward()  # keeps the tables alive until backward
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(indices, offsets, weights, output[1])


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 10
    indices, offsets, weights, order = ctx.saved_tensors
    wanted = weights is not None and ctx.needs_input_grad[3]
    operator = _defer if ctx.deferred else _step
    zero, weight_grad = operator(
        grad, indices, offsets, weights, order, ctx.number, next(_numbers), indices.shape[0] if wanted else 0
    )
    return zero, None, None, weight_grad if wanted else None, *(None,) * 6


look_up.register_autograd(_backward, setup_context=_setup_context)
