"""The Triton back end: the order in which its kernels run."""

from contextlib import nullcontext

from torch import Tensor

from ctrflow.kernels import streams
from ctrflow.kernels.embedding.arguments import Kept, Lookups, Store
from ctrflow.kernels.embedding.layout import Layout
from ctrflow.kernels.embedding.lookup_order import LookupOrder
from ctrflow.kernels.embedding.triton import backward as triton_backward
from ctrflow.kernels.embedding.triton import sort as triton_sort
from ctrflow.kernels.embedding.triton.forward import look_up
from ctrflow.kernels.embedding.triton.update import apply
from ctrflow.kernels.embedding.triton.weight_gradients import weight_gradients
from ctrflow.kernels.optim.base import Rule

__all__ = ["apply", "backward", "forward", "weight_gradients"]


def forward(layout: Layout, store: Store, batch: Lookups, out: Tensor, plan: LookupOrder | None) -> None:
    """The sort needs only the ids, so it runs beside the lookup, and in a trainer beside the dense layers."""
    if plan is None:
        return look_up(layout, store, batch, out, None)
    plan.fault.zero_()
    with nullcontext() if streams.is_overlapping() else streams.overlapping():
        with streams.beside("tables", plan.fault, batch):
            triton_sort.sort(layout, store, batch, plan, triton_sort.new_scratch(layout, plan))
        look_up(layout, store, batch, out, plan.fault)


def backward(
    layout: Layout, store: Store, batch: Lookups, plan: LookupOrder, grad: Tensor, rule: Rule | None
) -> Kept | None:
    streams.join("weights", grad.device)  # a matrix product needs whole multiprocessors, and would starve
    with streams.beside("tables", grad, batch, plan):
        return triton_backward.backward(layout, store, batch, plan, grad, rule)
