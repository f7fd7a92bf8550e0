"""The Triton back end: the order in which its kernels run, and the streams that they run on."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import TypeVar

import torch
from torch import Tensor

from ctrflow.kernels import streams
from ctrflow.kernels.embedding.arguments import Lookups, Store, SummedGradients
from ctrflow.kernels.embedding.layout import Layout
from ctrflow.kernels.embedding.lookup_order import LookupOrder
from ctrflow.kernels.embedding.triton.backward import Backward
from ctrflow.kernels.embedding.triton.forward import Forward
from ctrflow.kernels.embedding.triton.sort import Sort
from ctrflow.kernels.embedding.triton.update import Apply
from ctrflow.kernels.embedding.triton.weight_gradients import weight_gradients
from ctrflow.kernels.launching import Signature, signature_of
from ctrflow.kernels.optim.base import Rule

__all__ = ["apply_gradients", "backward", "forward", "weight_gradients"]

Kernels = TypeVar("Kernels")


@lru_cache(maxsize=1024)
def _kernels(kind: Callable[..., Kernels], signature: Signature, *arguments: Hashable) -> Kernels:
    """`kind(*arguments)`, made once for each signature, since it remembers the kernels compiled for it."""
    return kind(*arguments)


def forward(layout: Layout, store: Store, batch: Lookups, out: Tensor, order: LookupOrder | None) -> None:
    """Pool the batch into `out`, and fill `order` if backward will follow.

    The sort needs only the ids. So in a CUDA graph it runs on a side stream during the lookup, and in a
    trainer also during the dense layers. In other eager code, a fork would cost the host more than it saves.
    """
    signature = signature_of(out, order and order.entries, *store, *batch)
    look_up = _kernels(Forward, signature, layout)
    if order is None:
        return look_up(store, batch, out, None)
    sort = _kernels(Sort, signature, layout)
    if not (streams.is_overlapping() or (out.is_cuda and torch.cuda.is_current_stream_capturing())):
        # Here the sort ends before the lookup starts. So it can zero the fault code, which saves a launch.
        sort(store, batch, order, clears_fault=True)
        return look_up(store, batch, out, order.fault)

    def sort_beside_lookup(stream: str) -> None:
        with streams.fork(stream, order.fault, batch):
            sort(store, batch, order, clears_fault=False)
        look_up(store, batch, out, order.fault.zero_())

    if streams.is_overlapping():
        return sort_beside_lookup("tables")
    with streams.overlapping():  # no dense layers follow here, so the sort takes a stream of high priority
        return sort_beside_lookup("sort")


def backward(
    layout: Layout, store: Store, batch: Lookups, order: LookupOrder, grad: Tensor, rule: Rule | None
) -> SummedGradients | None:
    """Sum the output's `grad` by table row, and step those rows by `rule`.

    Without a rule, no row changes and the sums are returned. A batch with a bad id or offset changes nothing.
    """
    sum_and_step = _kernels(Backward, signature_of(grad, order.entries, batch.weights, *store), layout, rule)
    streams.join("weights", grad.device)  # a matrix product needs whole multiprocessors, and would starve
    with streams.fork("tables", grad, batch, order):
        return sum_and_step(store, batch, order, grad)


def apply_gradients(
    layout: Layout, store: Store, rule: Rule, summed: SummedGradients, scale: Tensor, skip: Tensor
) -> None:
    """Step the rows by their `summed` gradients times `scale`, unless `skip` is true. Both are scalars."""
    _kernels(Apply, signature_of(scale, skip, *summed, *store), layout, rule)(store, summed, scale, skip)
