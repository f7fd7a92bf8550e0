"""Exporting the dense part of a model to ONNX."""

import gc
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import onnx
import torch
from torch import Tensor, nn

from ctrflow.models.jagged import Jagged
from ctrflow.models.scorer import Scorer

OPSET = 18


class NamedScorer(nn.Module):
    """A `Scorer` with the inputs and outputs of the ONNX graph.

    `inputs` maps each input's name to an example, and to the name of its first dimension, which may vary. It
    leaves out an input of width 0. Each output is [batch].
    """

    def __init__(self, scorer: Scorer, outputs: Mapping[str, int]) -> None:
        """`outputs` maps each output's name to the number of its task."""
        super().__init__()
        self.scorer, self.outputs = scorer, outputs
        model = scorer.architecture
        widths = {"dense": model.fields.dense_width, "pooled": model.pooled_width}
        self.inputs = {name: (torch.zeros(3, width), "batch") for name, width in widths.items() if width}
        for number, lookup in enumerate(model.sequence_lookups):
            details, starts, lengths, steps = (torch.zeros(size, dtype=torch.int32) for size in (5, 3, 3, 4))
            example = Jagged(torch.zeros(5, lookup.dim), details, starts, lengths, steps)
            sizes = (f"item_count_{number}",) * 2 + ("batch", "batch", f"width_{number}")
            self.inputs |= zip(Jagged.input_names(number), zip(example, sizes, strict=True), strict=True)
        self.eval()

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        given = dict(zip(self.inputs, inputs, strict=True))
        numbers = range(len(self.scorer.architecture.sequence_lookups))
        sequences = [Jagged(*(given[name] for name in Jagged.input_names(number))) for number in numbers]
        empty = (sequences[0].starts[:, None].float() if sequences else inputs[0])[:, :0]
        scores = self.scorer(given.get("dense", empty), given.get("pooled", empty), sequences)
        if len(self.outputs) == 1:
            return (scores.squeeze(1),)
        return tuple(scores[:, task].clone() for task in self.outputs.values())


def export_dense_part(model: NamedScorer) -> onnx.ModelProto:
    """Export a graph from `dense`, `pooled` and any sequences to outputs that are each [batch]."""
    # onnxscript takes half a second to import, which a run that reuses its bundle need not spend.
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    sizes = {size: torch.export.Dim(size) for _, size in model.inputs.values()}
    with _quiet(), _garbage_collector_paused():
        program = torch.onnx.export(
            model,
            ([example for example, _ in model.inputs.values()],),
            input_names=list(model.inputs),
            output_names=list(model.outputs),
            dynamic_shapes=([{0: sizes[size]} for _, size in model.inputs.values()],),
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
    with _quiet(), _garbage_collector_paused():
        torch.onnx.export(
            nn.ReLU().eval(), (torch.zeros(3),), opset_version=OPSET, dynamo=True, verbose=False
        )


@contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """Pause the garbage collector, since the exporter parses Python code while other threads are at work.

    A collection can switch threads in the middle of a parse. If the other thread then parses too, as
    `np.load` does, Python 3.11.7 raises "SystemError: AST constructor recursion depth mismatch".
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
