"""What a run returns. `ctrflow run --json` prints the same fields."""

from pathlib import Path

from ctrflow.evaluation.importance import Importance
from ctrflow.evaluation.report import FullMetrics
from ctrflow.evaluation.slices import ColumnSlices
from ctrflow.evaluation.users import UserAuc
from ctrflow.evaluation.verdict import Check, Outcome
from ctrflow.records import Record
from ctrflow.training.cache_report import CacheSummary
from ctrflow.training.report import ComputePath


class Rows(Record):
    train: int
    validation: int
    test: int


class RunResult(Record):
    name: str
    version: int
    promoted: bool  # whether this run moved the champion alias
    outcome: Outcome
    reason: str
    checks: tuple[Check, ...]  # of the gate
    champion: int | None
    challenger: int | None
    bundle: Path
    profile: Path  # the folder of the data's profile and its plots
    plots: Path  # the folder of the evaluation's plots
    rows: Rows
    bad_rows: int
    quarantine: Path | None  # the file that lists them
    withheld_rows: int  # by data.label_delay
    weight: str | None  # the column that the figures below are weighted by
    metrics: FullMetrics  # on the test rows
    users: UserAuc | None
    slices: tuple[ColumnSlices, ...]
    importance: Importance | None
    trained_on: ComputePath
    cache: tuple[CacheSummary, ...]
