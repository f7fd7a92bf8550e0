"""What a run returns. `ctrflow run --json` prints the same fields."""

from pathlib import Path

from ctrflow.evaluation.metrics import Metrics
from ctrflow.records import Record
from ctrflow.training.caching import CacheSaving
from ctrflow.training.report import ComputePath


class Rows(Record):
    train: int
    validation: int
    test: int


class RunResult(Record):
    name: str
    version: int
    promoted: bool  # whether this run moved the champion alias
    reason: str
    champion: int | None
    bundle: Path
    profile: Path  # the folder of the data's profile and its plots
    rows: Rows
    bad_rows: int
    quarantine: Path | None  # the file that lists them
    withheld_rows: int  # by data.label_delay
    metrics: Metrics  # on the test rows
    trained_on: ComputePath
    cache: tuple[CacheSaving, ...]
