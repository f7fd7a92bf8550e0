"""The Triton back end: the order in which its kernels run."""

from functools import cache

import torch
from torch import Tensor

from ctrflow.kernels import triton_sort
from ctrflow.kernels.layout import Layout
from ctrflow.kernels.plan import Plan
from ctrflow.kernels.records import Batch, Store
from ctrflow.kernels.triton_backward import backward
from ctrflow.kernels.triton_forward import look_up
from ctrflow.kernels.triton_update import apply
from ctrflow.kernels.triton_weights import weight_gradients

__all__ = ["apply", "backward", "forward", "weight_gradients"]


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def forward(layout: Layout, store: Store, batch: Batch, out: Tensor, plan: Plan | None) -> None:
    """The sort needs only the ids, so it runs beside the lookup."""
    if plan is None:
        return look_up(layout, store, batch, out, None)
    plan.fault.zero_()
    scratch = triton_sort.new_scratch(layout, plan)  # made and freed on this stream, which outlasts the other
    if not out.is_cuda:  # in the interpreter
        triton_sort.sort(layout, store, batch, plan, scratch)
        return look_up(layout, store, batch, out, plan.fault)
    main, side = torch.cuda.current_stream(), _side_stream(out.device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        triton_sort.sort(layout, store, batch, plan, scratch)
    look_up(layout, store, batch, out, plan.fault)
    main.wait_stream(side)
