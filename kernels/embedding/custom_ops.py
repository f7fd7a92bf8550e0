"""Forward and backward as torch operators, which `torch.compile` calls without looking inside.

An operator finds its module by number. Were the tables arguments, the compiler would have to treat
backward as changing its inputs, and could copy them whole.
"""

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ctrflow.kernels.embedding.arguments import Lookups

_modules: WeakValueDictionary[int, Any] = WeakValueDictionary()
_numbers = count()


def enrol(module: torch.nn.Module) -> int:
    _modules[number := next(_numbers)] = module
    return number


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
    plan_size: int,
    deferred: bool,
) -> tuple[Tensor, Tensor]:
    """The output and the plan.

    Autograd calls backward only if some input wants a gradient, and `anchor` does. It has one element, as
    the compiler drops whatever leads only to an empty tensor. Compiled graphs are cached on disk by their
    arguments, so all that decides a shape or a branch is one.
    """
    out, plan = _allocate(anchor, indices, offsets, weights, module, rows, width, dtype, plan_size, deferred)
    _modules[module]._fill(_batch(indices, offsets, weights), out, plan)
    return out, plan


@look_up.register_fake
def _allocate(anchor: Tensor, indices: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    rows, width, dtype, plan_size = arguments[3:7]
    return indices.new_empty(rows, width, dtype=dtype), indices.new_empty(plan_size, dtype=torch.int64)


def _batch(indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Lookups:
    return Lookups(
        indices.contiguous(), offsets.contiguous(), None if weights is None else weights.contiguous()
    )


def _learn(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    plan: Tensor,
    module: int,
    call: int,
    wanted: int,
) -> tuple[Tensor, Tensor]:
    """The gradients of the anchor and of `wanted` per-sample weights: all of them, or none.

    No two have the same `call`, or the compiler would merge equal steps into one.
    """
    zero, weight_grad = _zeros(grad, wanted)
    _modules[module]._learn(_batch(indices, offsets, weights), plan, grad.contiguous(), weight_grad)
    return zero, weight_grad


def _zeros(grad: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return grad.new_zeros(1, dtype=torch.float32), grad.new_zeros(arguments[-1], dtype=torch.float32)


_step = torch.library.custom_op("ctrflow::step", _learn, mutates_args=())
# This one hands its gradients to the module in Python, which the compiler's own CUDA graphs would not replay.
_keep = torch.library.custom_op("ctrflow::keep", _learn, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
_step.register_fake(_zeros)
_keep.register_fake(_zeros)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, indices, offsets, weights, ctx.number, *_, ctx.deferred = inputs
    ctx.module = _modules[ctx.number]  # alive until backward
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(indices, offsets, weights, output[1])


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 10
    indices, offsets, weights, plan = ctx.saved_tensors
    wanted = weights is not None and ctx.needs_input_grad[3]
    learn = _keep if ctx.deferred else _step
    zero, weight_grad = learn(
        grad, indices, offsets, weights, plan, ctx.number, next(_numbers), indices.shape[0] if wanted else 0
    )
    return zero, None, None, weight_grad if wanted else None, *(None,) * 6


look_up.register_autograd(_backward, setup_context=_remember)
