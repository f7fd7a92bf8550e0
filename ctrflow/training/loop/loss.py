"""The loss that training minimises: the weighted log loss of each task, summed over the tasks."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ctrflow.training.loading.batches import Batch


def loss_gradient(logits: Tensor, batch: Batch, scale: Tensor, totals: Tensor) -> Tensor:
    """The gradient of the batch's loss with respect to `logits` [batch, tasks], times the loss `scale`.

    The main task's summed loss and summed weight are added to the two columns of `totals`, for reports. A row
    whose label is null has weight 0 in that task.
    """
    labels, weights = batch.labels, batch.weights
    if logits.is_cuda:
        from ctrflow.kernels.dense.log_loss import log_loss  # imported late, since it needs Triton

        return log_loss(logits, labels, weights, scale, totals)
    loss = binary_cross_entropy_with_logits(logits[:, 0], labels[:, 0], weights[:, 0], reduction="sum")
    totals[0] += torch.stack([loss, weights[:, 0].sum()])
    return (logits.sigmoid() - labels) * weights * scale
