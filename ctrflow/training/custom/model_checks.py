"""Checking a custom model before any training, by trying all that a run will ask of it."""

import io
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from ctrflow.config.model import ModelConfig
from ctrflow.errors import InputError
from ctrflow.models.base import Architecture, build_architecture
from ctrflow.models.batch import Fields
from ctrflow.models.custom import blamed_on
from ctrflow.models.onnx_export import NamedScorer, export_dense_part
from ctrflow.models.scorer import Scorer
from ctrflow.stages import run_stage

ROWS = 7  # rows in the random batch
TOLERANCE = 1e-4  # the largest difference between two scores that count as equal


def check_custom_model(fields: Fields, config: ModelConfig) -> None:
    """Raise an InputError unless the model can be trained, rebuilt from its weights and exported to ONNX.

    A pass is remembered as an empty stage, since an export takes seconds.
    """

    def build(_: Path) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model = build_architecture(fields, config)
            dense = torch.randn(ROWS, fields.dense_width)
            pooled = torch.randn(ROWS, model.pooled_width) / 10
            with blamed_on(config.type, "a training step"):
                model.logits(dense, pooled.clone().requires_grad_().clone()).sum().backward()
            _check_rebuilding(
                model.eval(), build_architecture(fields, config).eval(), config.type, dense, pooled
            )
            _check_serving(model, config.type, dense, pooled)

    run_stage("module", [fields.numbers, fields.sparse, fields.vectors, fields.tasks, config], build)


@torch.no_grad()
def _check_rebuilding(
    model: Architecture, other: Architecture, path: str, dense: torch.Tensor, pooled: torch.Tensor
) -> None:
    """Check that the new instance `other` scores the same with the model's state, as export needs."""
    with blamed_on(path, "loading its state_dict into a new instance"):
        other.load_state_dict(model.state_dict())
        first, again, rebuilt = (one.logits(dense.clone(), pooled.clone()) for one in (model, model, other))
    if (first - again).abs().max() <= TOLERANCE < (first - rebuilt).abs().max():
        raise InputError(
            f"{path}: a new instance with the same state_dict gives other scores, and that is what would be "
            "served. Keep random or learned tensors in parameters or persistent buffers (register_buffer)."
        )


@torch.no_grad()
def _check_serving(model: Architecture, path: str, dense: torch.Tensor, pooled: torch.Tensor) -> None:
    """Check that scores are finite, do not depend on the other rows, and are the same in ONNX Runtime."""
    with blamed_on(path, "forward, on one row and on several,"):
        scores, alone = (
            model.logits(dense[:n].clone(), pooled[:n].clone()).sigmoid().numpy() for n in (ROWS, 1)
        )
    if not np.isfinite(scores).all():
        raise InputError(f"{path}: forward returns NaN. Dense values and vectors can be negative or zero.")
    if np.abs(scores[0] - alone[0]).max() > TOLERANCE:
        raise InputError(
            f"{path}: in eval mode, a row's score changes with the other rows or from call to call. "
            "Look for a sum or softmax over dimension 0, or dropout that ignores self.training."
        )
    # When the exporter fails, it prints the whole graph so far.
    with blamed_on(path, "the export to ONNX, which serving needs,"), redirect_stderr(io.StringIO()):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # or ONNX Runtime would also print each error that it raises
        tasks = model.fields.tasks
        named = NamedScorer(Scorer(model, [(1.0, 0.0)] * tasks), {f"score_{n}": n for n in range(tasks)})
        session = onnxruntime.InferenceSession(
            export_dense_part(named).SerializeToString(),
            options,
            providers=["CPUExecutionProvider"],
        )
        for rows in (1, ROWS):
            given = {"dense": dense[:rows].numpy(), "pooled": pooled[:rows].numpy()}
            served = np.array(session.run(None, {name: given[name] for name in named.inputs})).T
            if served.shape != (rows, tasks) or not np.abs(served - scores[:rows]).max() <= TOLERANCE:
                raise ValueError(f"ONNX Runtime and torch give different scores for a batch of {rows}")
