"""What each flow returns. `--json` prints the same fields."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import Field

from ctrflow.config.tuning import Choices
from ctrflow.data.splitting.stage import SourceFile
from ctrflow.evaluation.gate.verdict import Check, Outcome
from ctrflow.markdown import table
from ctrflow.records import Record
from ctrflow.tasks.training_summary import Rows, TrainingSummary

NEEDS_ATTENTION = ("rejected", "held", "waiting", "stuck")  # values of `Result.label`
MAX_FILES = 20  # the most files in a report


class Result(Record):
    """The base of every flow's result, with the texts that the terminal and the reports show."""

    name: str  # the model's name
    version: int | None = None
    reason: str  # a clause without a capital or a full stop, which says what happened

    @property
    def verdict(self) -> str:
        """The outcome in a few words, for titles and tags."""
        return "done"

    @property
    def label(self) -> str:
        """The outcome as Prefect shows it. It is the verdict, unless a more urgent word applies."""
        return self.verdict

    @property
    def caption(self) -> str:
        """The label and the version, for the report's card. It says nothing that may stop being true."""
        return f"{self.label}, version {self.version}" if self.version else self.label

    @property
    def needs_attention(self) -> bool:
        """Whether a person should look at this outcome."""
        return self.label in NEEDS_ATTENTION

    @property
    def headline(self) -> str:
        """The verdict, followed by the version unless the reason starts with that version."""
        is_named = not self.version or self.reason.startswith(f"version {self.version} ")
        return self.verdict if is_named else f"{self.verdict} (version {self.version})"

    @property
    def sentence(self) -> str:
        """The reason, as a sentence."""
        return f"{self.reason[:1].upper()}{self.reason[1:]}."

    @property
    def has_own_run(self) -> bool:
        """Whether this flow logged its version's MLflow run. If not, it gets a run in `NAME operations`."""
        return False

    def figures(self) -> dict[str, float]:
        """Returns the numbers for the report's table of metrics, and for MLflow."""
        return {}

    def details(self) -> Iterable[str]:
        """Returns further lines of Markdown for the report."""
        return ()


class RunResult(TrainingSummary, Result):
    """The result of a train, retrain or tune flow that registered a version and sent it to the gate."""

    version: int
    promoted: bool  # whether this run moved the champion alias
    outcome: Outcome
    checks: tuple[Check, ...]  # the gate's checks
    judged_before: bool  # whether an earlier run had registered this version, and the gate had judged it
    champion: int | None  # the champion's version after this run
    challenger: int | None
    continues: int | None  # the version that a retrain continued
    tuned: Choices  # the settings that a search chose, in this run or for the version that it continues
    # These are for the reports, and `--json` leaves them out.
    is_held: bool = Field(default=False, exclude=True)  # whether the gate doubts the data
    is_stuck: bool = Field(default=False, exclude=True)  # whether retraining is stuck
    files: tuple[SourceFile, ...] = Field(default=(), exclude=True)  # the log files that gave this run rows

    @property
    def verdict(self) -> str:
        return self.outcome

    @property
    def label(self) -> str:
        return "stuck" if self.is_stuck else "held" if self.is_held else self.verdict

    @property
    def is_judged_again(self) -> bool:
        """Whether the gate judged this version once more. It does not judge the current champion."""
        return self.judged_before and self.outcome != "unchanged"

    @property
    def headline(self) -> str:
        if self.is_judged_again:
            return f"{self.outcome} (version {self.version}, which is not new and was judged before)"
        return super().headline

    @property
    def has_own_run(self) -> bool:
        return True

    def figures(self) -> dict[str, float]:
        tested = {f"test/{name}": value for name, value in self.metrics if value is not None}
        return tested | {f"rows/{part}": rows for part, rows in self.rows}

    def details(self) -> Iterable[str]:
        if self.checks:
            yield from table(
                "Gate", ["Check", "Result"], [(check.title, check.status) for check in self.checks]
            )
        if files := self.files[-MAX_FILES:]:
            shown = f" (the last {len(files)} of {len(self.files):,})" * (len(files) < len(self.files))
            yield from table(f"Files{shown}", ["File", "Rows"], [(file.name, file.rows) for file in files])
        if self.tasks:
            lines = [
                (label, metrics.auc, metrics.logloss, metrics.predicted_over_observed)
                for label, metrics in self.tasks.items()
            ]
            yield from table("Tasks", ["Label", "AUC", "Log loss", "Predicted over observed"], lines)
        if self.events:
            counts = [(label, str(own)) for label, own in self.events.items()]
            yield from table("Click files", ["Label", "Clicks"], counts)
        if self.tuned:
            yield from table(
                "Tuned", ["Key", "Value"], [(key, str(value)) for key, value in self.tuned.items()]
            )


class IdleResult(Result):
    """The result of a retrain that had nothing to do. Its version, bundle and metrics are the champion's."""

    promoted: Literal[False] = False
    outcome: Literal["unchanged"] = "unchanged"
    champion: int | None = None
    challenger: int | None = None
    bundle: Path | None = None
    new_files: int = 0  # the files that are new to the champion, but held too little to train on
    rows: Rows = Rows(train=0, validation=0, test=0)
    metrics: dict[str, float | None] = {"auc": None, "logloss": None}  # noqa: RUF012 (pydantic copies defaults)
    is_stuck: bool = Field(default=False, exclude=True)  # as in `RunResult`

    @property
    def verdict(self) -> str:
        return "nothing to do"

    @property
    def label(self) -> str:
        return "stuck" if self.is_stuck else self.verdict

    @property
    def caption(self) -> str:
        return self.label

    @property
    def headline(self) -> str:
        return self.verdict + f" (the champion is version {self.version})" * bool(self.version)


class MoveResult(Result):
    """The result of the promote flow or the rollback flow."""

    outcome: str

    @property
    def verdict(self) -> str:
        return self.outcome

    @property
    def caption(self) -> str:
        return f"rolled back to version {self.version}" if self.outcome == "rolled back" else super().caption


class ScoreResult(Result):
    """The result of the score flow."""

    rows: int
    output: str  # the path or URL of the Parquet file
    mean_score: float  # of the main task

    def figures(self) -> dict[str, float]:
        return {"rows": self.rows, "mean_score": self.mean_score}


class RefreshResult(Result):
    """The result of the refresh-cache flow."""

    promoted: bool = False
    # The table rows that held-out bags read with the champion's caches. With cache.gpu_percents, only reads
    # from host memory count, and they are added up over those percentages.
    reads_before: int = 0
    reads_after: int = 0  # the same with the new caches

    @property
    def verdict(self) -> str:
        return "promoted" if self.promoted else "unchanged"

    @property
    def has_own_run(self) -> bool:
        return self.promoted

    def figures(self) -> dict[str, float]:
        return (
            {"reads_before": self.reads_before, "reads_after": self.reads_after} if self.reads_before else {}
        )


class CleanResult(Result):
    """The result of the clean flow: what it deleted, or in a dry run, what it would delete."""

    dry_run: bool
    versions: tuple[int, ...]
    freed_bytes: int

    def figures(self) -> dict[str, float]:
        return {"versions": len(self.versions), "freed_bytes": self.freed_bytes}
