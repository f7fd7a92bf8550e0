"""The Triton back end: the order in which its kernels run."""

from contextlib import nullcontext

from torch import Tensor

from ctrflow.kernels import streams
from ctrflow.kernels.embedding.arguments import Lookups, Store, SummedGradients
from ctrflow.kernels.embedding.layout import Layout
from ctrflow.kernels.embedding.lookup_order import LookupOrder
from ctrflow.kernels.embedding.triton.backward import sum_and_step
from ctrflow.kernels.embedding.triton.forward import look_up
from ctrflow.kernels.embedding.triton.sort import sort_lookups
from ctrflow.kernels.embedding.triton.update import apply_gradients
from ctrflow.kernels.embedding.triton.weight_gradients import weight_gradients
from ctrflow.kernels.optim.base import Rule

__all__ = ["apply_gradients", "backward", "forward", "weight_gradients"]


def forward(layout: Layout, store: Store, batch: Lookups, out: Tensor, order: LookupOrder | None) -> None:
    """Pool the batch into `out`, and fill `order` if backward will follow.

    The sort needs only the ids, so it runs on a side stream during the lookup, and in a trainer also during
    the dense layers.
    """
    if order is None:
        return look_up(layout, store, batch, out, None)
    order.fault.zero_()
    with nullcontext() if streams.is_overlapping() else streams.overlapping():
        with streams.fork("tables", order.fault, batch):
            sort_lookups(layout, store, batch, order)
        look_up(layout, store, batch, out, order.fault)


def backward(
    layout: Layout, store: Store, batch: Lookups, order: LookupOrder, grad: Tensor, rule: Rule | None
) -> SummedGradients | None:
    """Sum the output's `grad` by table row, and step those rows by `rule`.

    Without a rule, no row changes and the sums are returned. A batch with a bad id or offset changes nothing.
    """
    streams.join("weights", grad.device)  # a matrix product needs whole multiprocessors, and would starve
    with streams.fork("tables", grad, batch, order):
        return sum_and_step(layout, store, batch, order, grad, rule)
