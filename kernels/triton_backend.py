"""The Triton back end: the order in which its kernels run."""

from contextlib import nullcontext

from torch import Tensor

from ctrflow.kernels import lanes, triton_backward, triton_sort
from ctrflow.kernels.layout import Layout
from ctrflow.kernels.plan import Plan
from ctrflow.kernels.records import Batch, Kept, Store
from ctrflow.kernels.triton_forward import look_up
from ctrflow.kernels.triton_update import apply
from ctrflow.kernels.triton_weights import weight_gradients

__all__ = ["apply", "backward", "forward", "weight_gradients"]


def forward(layout: Layout, store: Store, batch: Batch, out: Tensor, plan: Plan | None) -> None:
    """The sort needs only the ids, so it runs beside the lookup, and in a trainer beside the dense layers."""
    if plan is None:
        return look_up(layout, store, batch, out, None)
    plan.fault.zero_()
    with nullcontext() if lanes.is_overlapping() else lanes.overlapping():
        with lanes.beside("tables", plan.fault, batch):
            triton_sort.sort(layout, store, batch, plan, triton_sort.new_scratch(layout, plan))
        look_up(layout, store, batch, out, plan.fault)


def backward(
    layout: Layout, store: Store, batch: Batch, plan: Plan, grad: Tensor, rule: str | None
) -> Kept | None:
    lanes.join("weights", grad.device)  # a matrix product needs whole multiprocessors, and would starve
    with lanes.beside("tables", grad, batch, plan):
        return triton_backward.backward(layout, store, batch, plan, grad, rule)
