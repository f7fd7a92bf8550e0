"""Checking a custom model before any training, by trying all that a run will ask of it."""

import io
from collections.abc import Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch

from ctrflow.bundle.format.manifest import POOLED, sequence_inputs
from ctrflow.config.model import ModelConfig
from ctrflow.errors import InputError
from ctrflow.models.base import Architecture, build_architecture
from ctrflow.models.batch import Fields
from ctrflow.models.custom import CustomModel, blamed_on
from ctrflow.models.jagged import Jagged
from ctrflow.models.onnx_export import NamedScorer, export_dense_part
from ctrflow.models.scorer import Scorer
from ctrflow.stages import run_stage

ROWS = 7  # rows in the random batch
TOLERANCE = 1e-4  # the largest difference between two scores that count as equal


class _Trial(NamedTuple):
    """Random inputs of a model."""

    dense: torch.Tensor
    pooled: torch.Tensor
    sequences: Sequence[Jagged]

    def rows(self, start: int = 0) -> "_Trial":
        """A copy of the rows from `start` on, since a module may change its inputs."""
        sequences = [
            one._replace(starts=one.starts[start:], lengths=one.lengths[start:]) for one in self.sequences
        ]
        return _Trial(self.dense[start:].clone(), self.pooled[start:].clone(), sequences)

    def by_name(self) -> dict[str, np.ndarray]:
        """The inputs of the exported graph."""
        named = {"dense": self.dense, POOLED: self.pooled}
        for number, sequence in enumerate(self.sequences):
            named |= zip(sequence_inputs(number), sequence, strict=True)
        return {name: tensor.numpy() for name, tensor in named.items()}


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
            assert isinstance(model, CustomModel)
            trial = _Trial(dense, pooled, model.random_sequences(ROWS))
            with blamed_on(config.type, "a training step"):
                model.logits(dense, pooled.clone().requires_grad_().clone(), trial.sequences).sum().backward()
            _check_rebuilding(model.eval(), build_architecture(fields, config).eval(), config.type, trial)
            _check_serving(model, config.type, trial)

    shape = [fields.numbers, fields.sparse, fields.vectors, fields.tasks, fields.sequences]
    run_stage("module", [*shape, config], build)


@torch.no_grad()
def _check_rebuilding(model: Architecture, other: Architecture, path: str, trial: _Trial) -> None:
    """Check that the new instance `other` scores the same with the model's state, as export needs."""
    with blamed_on(path, "loading its state_dict into a new instance"):
        other.load_state_dict(model.state_dict())
        first, again, rebuilt = (one.logits(*trial.rows()) for one in (model, model, other))
    if (first - again).abs().max() <= TOLERANCE < (first - rebuilt).abs().max():
        raise InputError(
            f"{path}: a new instance with the same state_dict gives other scores, and that is what would be "
            "served. Keep random or learned tensors in parameters or persistent buffers (register_buffer)."
        )


@torch.no_grad()
def _check_serving(model: Architecture, path: str, trial: _Trial) -> None:
    """Check that scores are finite, do not depend on the other rows, and are the same in ONNX Runtime."""
    with blamed_on(path, "forward, on one row and on several,"):
        scores, alone = (model.logits(*trial.rows(n)).sigmoid().numpy() for n in (0, ROWS - 1))
    if not np.isfinite(scores).all():
        raise InputError(f"{path}: forward returns NaN. Dense values and vectors can be negative or zero.")
    if np.abs(scores[-1] - alone[0]).max() > TOLERANCE:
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
            given = trial.rows(ROWS - rows).by_name()
            served = np.array(session.run(None, {name: given[name] for name in named.inputs})).T
            if served.shape != (rows, tasks) or not np.abs(served - scores[-rows:]).max() <= TOLERANCE:
                raise ValueError(f"ONNX Runtime and torch give different scores for a batch of {rows}")
