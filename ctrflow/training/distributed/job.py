"""What a worker is told, and what it reports. Both travel through pipes as JSON, one record on each line."""

from pathlib import Path
from typing import Literal

from ctrflow.config.model import ModelConfig
from ctrflow.config.train import TrainConfig
from ctrflow.records import Record
from ctrflow.training.planner.plan import Plan
from ctrflow.training.report import Validation, WarmStart

# Causes come before their effects: when one worker fails, the others are disconnected.
FailureKind = Literal["input", "diverged", "other", "killed", "disconnected"]


class Job(Record):
    """One training, complete enough to run in another process. Its paths must hold on every machine."""

    shards: Path  # the folder of the encoded rows
    sampled: Path  # the folder of the train rows after negative sampling, which may be `shards` itself
    model: ModelConfig
    config: TrainConfig
    start: WarmStart | None  # the weights that a retrain goes on from
    plan: Plan  # where the tables are placed, and how many workers there are
    folder: Path  # where the trained weights are written
    checkpoints: Path
    custom_folder: Path | None  # the folder that a user's module is imported from


class Rank(Record):
    """One worker's place in a job."""

    job: Job
    global_rank: int  # among all the job's workers
    local_rank: int  # among the workers of this machine. It picks the GPU
    threads: int  # how many threads torch may use in this worker
    store_file: Path | None = None  # the file through which workers find each other, if not under torchrun
    job_key: str = ""  # under torchrun, the prefix of this job's keys in torchrun's store


class Failure(Record):
    """Why a worker ended early. The kind decides which error is raised, and the text is its message."""

    kind: FailureKind
    text: str


class Message(Record):
    """One report from a worker to the process that started it. One field is set."""

    log: tuple[int, str] | None = None  # a logging level and a line
    history: list[Validation] | None = None  # all validations so far
    rows: tuple[int, int] | None = None  # how many rows are trained, and how many there are at most
    failure: Failure | None = None
