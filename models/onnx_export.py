"""Exporting the dense part of a model to ONNX."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import onnx
import torch
from torch import Tensor, nn

from ctrflow.models.scorer import Scorer

OPSET = 18


class NamedScorer(nn.Module):
    """A `Scorer` with the inputs and outputs of the ONNX graph.

    `inputs` maps each input's name to its width, and leaves out an input of width 0. Each output is [batch].
    """

    def __init__(self, scorer: Scorer, outputs: Mapping[str, int]) -> None:
        """`outputs` maps each output's name to the number of its task."""
        super().__init__()
        self.scorer, self.outputs = scorer, outputs
        widths = {"dense": scorer.architecture.fields.dense_width, "pooled": scorer.architecture.pooled_width}
        self.inputs = {name: width for name, width in widths.items() if width}
        self.eval()

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        given = dict(zip(self.inputs, inputs, strict=True))
        empty = inputs[0][:, :0]
        scores = self.scorer(given.get("dense", empty), given.get("pooled", empty))
        if len(self.outputs) == 1:
            return (scores.squeeze(1),)
        return tuple(scores[:, task].clone() for task in self.outputs.values())


def export_dense_part(model: NamedScorer) -> onnx.ModelProto:
    """Export a graph from `dense` and `pooled`, both [batch, width], to outputs that are each [batch]."""
    # onnxscript takes half a second to import, which a run that reuses its bundle need not spend.
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    with _quiet():
        program = torch.onnx.export(
            model,
            ([torch.zeros(3, width) for width in model.inputs.values()],),
            input_names=list(model.inputs),
            output_names=list(model.outputs),
            dynamic_shapes=([{0: torch.export.Dim("batch")}] * len(model.inputs),),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # drop the stack traces, which hold local paths
    graph: onnx.ModelProto = program.model_proto
    return graph


def load_exporter() -> None:
    """Export a graph of one operator. A process's first export spends seconds on imports and tables."""
    with _quiet():
        torch.onnx.export(
            nn.ReLU().eval(), (torch.zeros(3),), opset_version=OPSET, dynamo=True, verbose=False
        )


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter, which warns of its own deprecations and of torchvision being absent."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
