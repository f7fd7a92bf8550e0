"""The records that a training leaves beside its weights."""

from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from ctrflow.config.model import ModelConfig
from ctrflow.config.train import Monitor, Precision
from ctrflow.evaluation.metrics.calibration import Calibration
from ctrflow.evaluation.metrics.scoreboard import Metrics
from ctrflow.records import Record, StoredRecord
from ctrflow.training.planner.plan import Placement

OPTIMIZER = "optimizer"  # the subfolder that has a file for each tensor of the optimisers' state


class ComputePath(Record):
    """The hardware and the code path that a model was trained on. Its text form is for logs and reports."""

    device: str  # the GPU's name, or "CPU"
    embedding: Literal["triton", "numba", "torch", "none"]  # the tables' back end
    precision: Precision
    placement: Placement = "device"
    processes: int = 1

    def __str__(self) -> str:
        backend = {
            "triton": "Triton kernels",
            "numba": "Numba kernels",
            "torch": "sparse PyTorch",
            "none": "no tables",
        }
        count = f"{self.processes} process{'es' * (self.processes > 1)}"
        place = {"device": "", "sharded": f", sharded over {count}", "host": ", tables in host memory"}
        return f"{self.device}, {backend[self.embedding]}, {self.precision}{place[self.placement]}"


class Validation(Record):
    """The main task's results at one validation during a training."""

    step: int
    epoch: float  # how many epochs were done, with the fraction
    train_logloss: float  # the mean since the previous validation
    metrics: Metrics


def metric_key(metrics: Metrics, monitor: Monitor, handicap: float = 0) -> tuple[float, float]:
    """A sort key for validation results, where lower is better. The log loss breaks ties between AUCs.

    The monitored metric counts as worse by the `handicap`.
    """
    return (handicap - metrics.auc, metrics.logloss) if monitor == "auc" else (0, handicap + metrics.logloss)


class TrainingReport(StoredRecord):
    """How a model was trained, how it did on the validation rows, and how its logits are calibrated."""

    FILE: ClassVar[str] = "training.json"

    model: ModelConfig
    path: ComputePath
    batch_size: int
    embedding_learning_rate: float
    monitor: Monitor = "logloss"
    history: tuple[Validation, ...]
    calibration: Calibration  # the main task's, which also undoes the down-sampling of negatives
    other_calibrations: tuple[Calibration, ...] = ()  # the other tasks', in order
    rows_per_second: float  # counts the time of loading, but not of start-up or validation
    startup_seconds: float  # up to the end of the first step, which compiles kernels and captures the graph
    peak_memory_bytes: int  # GPU memory, or without a GPU resident memory, in the process that used most
    hit_rate: float | None = None  # the share of lookups in host tables that the GPU's cache served

    @property
    def calibrations(self) -> list[tuple[float, float]]:
        """The scale and the shift of each task's logit, with the main task first."""
        return [(task.scale, task.shift) for task in (self.calibration, *self.other_calibrations)]

    @property
    def best(self) -> Validation:
        """The validation whose weights were kept."""
        return min(self.history, key=lambda validation: metric_key(validation.metrics, self.monitor))


class WarmStart(NamedTuple):
    """Where a training finds the weights and the optimiser state of the earlier model that it continues."""

    bundle: Path  # the folder with the dense weights
    tables: Path  # the folder with the tables in float32
    optimizer: Path  # the folder with the optimisers' state
    report: TrainingReport
