"""Loading what training and export will need, at a time when the process has nothing else to do."""

import torch

from ctrflow.config.train import TrainConfig
from ctrflow.models.onnx_export import load_exporter


def preload(config: TrainConfig) -> None:
    """Starts the GPU and Triton if training will use them, and loads torch's compiler and ONNX exporter.

    A caller may ignore any error, since the stage that needs the same thing will meet it again.
    """
    if config.device != "cpu" and torch.cuda.is_available():
        from ctrflow.kernels.text.texts import Texts

        one = torch.ones(1, dtype=torch.uint8, device="cuda")
        # Triton's first launch is slow, since it hashes its own compiler. This one only pays that cost early.
        Texts.of_lengths(one, one).fingerprints(0)
    load_exporter()
