"""What a training run leaves beside its weights."""

from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from ctrflow.config.model import ModelConfig
from ctrflow.config.train import Monitor, Precision
from ctrflow.evaluation.metrics.calibration import Calibration
from ctrflow.evaluation.metrics.scoreboard import Metrics
from ctrflow.records import Record, StoredRecord
from ctrflow.training.planner.plan import Placement

OPTIMIZER = "optimizer"  # a subfolder, with a file for each tensor of the optimisers' state


class ComputePath(Record):
    device: str
    embedding: Literal["triton", "torch", "none"]
    precision: Precision
    placement: Placement = "device"
    processes: int = 1

    def __str__(self) -> str:
        embedding = {"triton": "Triton kernels", "torch": "sparse PyTorch", "none": "no tables"}[
            self.embedding
        ]
        count = f"{self.processes} process{'es' * (self.processes > 1)}"
        place = {"device": "", "sharded": f", sharded over {count}", "host": ", tables in host memory"}
        return f"{self.device}, {embedding}, {self.precision}{place[self.placement]}"


class Validation(Record):
    step: int
    epoch: float
    train_logloss: float  # the mean since the previous validation
    metrics: Metrics


def rank(metrics: Metrics, monitor: Monitor) -> tuple[float, float]:
    """Lower is better. Log loss breaks ties, as between two perfect AUCs."""
    return -metrics.auc if monitor == "auc" else 0, metrics.logloss


class TrainingReport(StoredRecord):
    FILE: ClassVar[str] = "training.json"

    model: ModelConfig
    path: ComputePath
    batch_size: int
    embedding_learning_rate: float
    monitor: Monitor = "logloss"
    history: tuple[Validation, ...]
    calibration: Calibration  # of the main task. It also undoes down-sampling
    other_calibrations: tuple[Calibration, ...] = ()  # of the other tasks
    rows_per_second: float  # with loading, without start-up and validation
    startup_seconds: float  # to the end of the first step, which compiles and captures
    peak_memory_bytes: int  # of the GPU, or without one, of the process. Of several, the highest
    hit_rate: float | None = None  # of the GPU's cache of tables in host memory

    @property
    def calibrations(self) -> list[tuple[float, float]]:
        """The scale and the shift of each task's logit, with the main task first."""
        return [(own.scale, own.shift) for own in (self.calibration, *self.other_calibrations)]

    @property
    def best(self) -> Validation:
        """The point whose weights were kept."""
        return min(self.history, key=lambda validation: rank(validation.metrics, self.monitor))


class WarmStart(NamedTuple):
    """Where an earlier training left these things."""

    bundle: Path  # that holds the dense weights
    tables: Path  # the folder that holds them in float32
    optimizer: Path
    report: TrainingReport
