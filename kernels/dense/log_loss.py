"""The weighted log loss and its gradient, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 256


@triton.jit(do_not_specialize=["samples", "stride"], do_not_specialize_on_alignment=["labels", "weights"])
def loss_kernel(
    logits: tl.tensor, labels: tl.tensor, weights: tl.tensor, scale: tl.tensor, errors: tl.tensor,
    totals: tl.tensor, samples: int, stride: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Programs take turns at blocks of samples. Each owns a row of `totals`, so none needs atomics."""
    losses, counted = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(tl.program_id(0) * BLOCK, samples, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        live = at < samples
        logit = tl.load(logits + at, live, other=0.0)
        label = tl.load(labels + at.to(tl.int64) * stride, live, other=0.0)
        weight = tl.load(weights + at.to(tl.int64) * stride, live, other=0.0)
        tl.store(errors + at, (tl.sigmoid(logit) - label) * weight * tl.load(scale), live)
        losses += weight * (tl.maximum(logit, 0.0) - logit * label + tl.log(1 + tl.exp(-tl.abs(logit))))
        counted += weight
    totals += 2 * tl.program_id(0)
    tl.store(totals, tl.load(totals) + tl.sum(losses))
    tl.store(totals + 1, tl.load(totals + 1) + tl.sum(counted))


def log_loss(logits: Tensor, labels: Tensor, weights: Tensor, scale: Tensor, totals: Tensor) -> Tensor:
    """The logits' gradient, times `scale`. The losses and the weights are added to `totals` [n, 2].

    `labels` and `weights` are columns of one matrix.
    """
    errors = logits.new_empty(len(logits))
    arguments = (logits.contiguous(), labels, weights, scale, errors, totals, len(logits), labels.stride(0))
    loss_kernel[(len(totals),)](*arguments, BLOCK)
    return errors
