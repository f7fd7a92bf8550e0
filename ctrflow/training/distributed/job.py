"""What a training process is told, and what it reports. Both are JSON, a record on each line."""

from pathlib import Path
from typing import Literal

from ctrflow.config.model import ModelConfig
from ctrflow.config.train import TrainConfig
from ctrflow.records import Record
from ctrflow.training.planner.plan import Plan
from ctrflow.training.report import Validation, WarmStart


class Job(Record):
    """Its paths must be the same on every machine."""

    shards: Path
    sampled: Path
    model: ModelConfig
    config: TrainConfig
    start: WarmStart | None
    plan: Plan
    folder: Path
    checkpoints: Path
    own_code: Path | None  # the folder that a user's module is imported from


class Rank(Record):
    """One process's place in a job."""

    job: Job
    rank: int
    local_rank: int
    threads: int
    # Where the processes meet: a file, or the name of their part of torchrun's store.
    meeting: Path | None = None
    name: str = ""


class Failure(Record):
    kind: Literal["input", "diverged", "other", "killed", "cut off"]  # causes before their effects
    text: str


class Message(Record):
    log: tuple[int, str] | None = None  # a level, and a line
    history: list[Validation] | None = None
    failure: Failure | None = None
