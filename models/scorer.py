"""A trained model with its calibration, which turns logits into the probabilities that are served."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ctrflow.models.base import Architecture
from ctrflow.models.jagged import Jagged


class Scorer(nn.Module):
    """The dense part of a served model. Export writes it to ONNX, and the GPU back end runs it in torch."""

    scales: Tensor
    shifts: Tensor

    def __init__(self, architecture: Architecture, calibrations: Sequence[tuple[float, float]]) -> None:
        """`calibrations` are the scale and the shift of each task's logit."""
        super().__init__()
        self.architecture = architecture
        for name, values in zip(("scales", "shifts"), zip(*calibrations, strict=True), strict=True):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))
        self.eval()

    def forward(self, dense: Tensor, pooled: Tensor, sequences: Sequence[Jagged] = ()) -> Tensor:
        """[batch, tasks] probabilities, from the buffers that `FeatureBatch` describes."""
        scores = (self.architecture.logits(dense, pooled, sequences) * self.scales + self.shifts).sigmoid()
        if not self.architecture.given:
            return scores
        tasks = list(scores.unbind(1))
        for task, condition in self.architecture.given:  # two calibrations could lift it over its condition
            tasks[task] = torch.minimum(tasks[task], tasks[condition])
        return torch.stack(tasks, 1)
