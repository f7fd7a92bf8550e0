"""The weighted log loss and its gradient, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 256


@triton.jit(do_not_specialize=["samples", "stride"], do_not_specialize_on_alignment=["labels", "weights"])
def loss_kernel(
    logits: tl.tensor, labels: tl.tensor, weights: tl.tensor, scale: tl.tensor, errors: tl.tensor,
    totals: tl.tensor, samples: int, stride: int, TASKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns every n-th block of BLOCK logits, and one row of `totals`, so it needs no atomics.

    `logits` and their gradients, `errors`, are contiguous [samples, TASKS]. The rows of `labels` and
    `weights` are `stride` elements apart.
    """
    losses, counted = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(tl.program_id(0) * BLOCK, samples * TASKS, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        live = at < samples * TASKS
        place = (at // TASKS).to(tl.int64) * stride + at % TASKS
        logit = tl.load(logits + at, live, other=0.0)
        label = tl.load(labels + place, live, other=0.0)
        weight = tl.load(weights + place, live, other=0.0)
        tl.store(errors + at, (tl.sigmoid(logit) - label) * weight * tl.load(scale), live)
        weight = tl.where(at % TASKS == 0, weight, 0.0)  # only the main task's loss is reported
        losses += weight * (tl.maximum(logit, 0.0) - logit * label + tl.log(1 + tl.exp(-tl.abs(logit))))
        counted += weight
    totals += 2 * tl.program_id(0)
    tl.store(totals, tl.load(totals) + tl.sum(losses))
    tl.store(totals + 1, tl.load(totals + 1) + tl.sum(counted))


def log_loss(logits: Tensor, labels: Tensor, weights: Tensor, scale: Tensor, totals: Tensor) -> Tensor:
    """The gradient of the summed, weighted log loss with respect to `logits` [batch, tasks], times `scale`.

    `labels` and `weights` are [batch, tasks] column slices of one matrix. The main task's losses and weights
    are added to the two columns of `totals` [programs, 2].
    """
    errors = logits.new_empty(logits.shape)
    arguments = (logits.contiguous(), labels, weights, scale, errors, totals, len(logits), labels.stride(0))
    loss_kernel[(len(totals),)](*arguments, logits.shape[1], BLOCK)
    return errors
