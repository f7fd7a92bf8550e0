"""The Triton back end: the order in which its kernels run."""

from functools import cache

import torch
from torch import Tensor

from ctrflow.kernels import triton_sort, triton_tiles
from ctrflow.kernels.layout import Layout
from ctrflow.kernels.plan import Plan
from ctrflow.kernels.records import Batch, Store
from ctrflow.kernels.triton_backward import backward, weight_gradients
from ctrflow.kernels.triton_forward import look_up
from ctrflow.kernels.triton_update import apply

__all__ = ["apply", "backward", "forward", "weight_gradients"]


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Its priority lets the sort's few programs in between the many of the lookup."""
    return torch.cuda.Stream(device, priority=triton_tiles.SIDE or 0)


def forward(layout: Layout, store: Store, batch: Batch, out: Tensor, plan: Plan | None) -> None:
    """The sort needs only the ids, and little memory traffic, so it runs beside the lookup."""
    if plan is None:
        return look_up(layout, store, batch, out, None)
    plan.fault.zero_()
    scratch = triton_sort.new_scratch(layout, plan)  # made and freed on this stream, which outlasts the other
    if not out.is_cuda or triton_tiles.SIDE is None:
        triton_sort.sort(layout, store, batch, plan, scratch)
        return look_up(layout, store, batch, out, plan.fault)
    main, side = torch.cuda.current_stream(), _side_stream(out.device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        triton_sort.sort(layout, store, batch, plan, scratch)
    look_up(layout, store, batch, out, plan.fault)
    main.wait_stream(side)
