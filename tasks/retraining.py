"""The tasks that find what is new since the champion."""

import logging
from dataclasses import dataclass
from pathlib import Path

from ctrflow.bundle.manifest import Manifest
from ctrflow.config.schema import Config
from ctrflow.data.arrivals import Arrivals, find_arrivals, increment
from ctrflow.data.columns import run_columns
from ctrflow.data.locations import DataFile
from ctrflow.data.side_tables import own_columns
from ctrflow.data.source import Source
from ctrflow.data.split import SplitSummary, split_data
from ctrflow.errors import InputError, TooFewRows
from ctrflow.registry.versions import CHALLENGER, NoSuchModel, open_model
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.tasks.results import IdleResult
from ctrflow.tasks.task import stage
from ctrflow.training.handover import Parent

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class News:
    source: Source
    split: Path
    parent: Parent | None  # None if training starts from scratch


@dataclass(frozen=True)
class Champion:
    version: int
    bundle: Path
    handover: Path | None  # an earlier ctrflow left none

    @property
    def parent(self) -> Parent | None:
        return Parent(self.version, self.bundle, self.handover) if self.handover else None

    def arrivals(self, config: Config, base: Path) -> Arrivals:
        seen = (
            self.parent.past.entries
            if self.parent
            else {f.digest for f in Manifest.read(self.bundle).data.files}
        )
        return _arrivals(config, base, set(seen))


def champion_of(name: str) -> Champion | None:
    try:
        with open_model(name) as model:
            version = model.alias()
            return Champion(version, model.bundle(version), model.handover(version)) if version else None
    except NoSuchModel:
        return None


@stage
def find_news(pipeline: Pipeline) -> News | IdleResult:
    """The rows that the champion has not been trained on, split; or why there is nothing to do."""
    config, base = pipeline.config, pipeline.base
    champion, columns = champion_of(config.name), run_columns(config)
    arrivals = champion.arrivals(config, base) if champion else _arrivals(config, base, set())
    if not arrivals.new:
        waiting = f"; {len(arrivals.unfinished)} file(s) still being written" * bool(arrivals.unfinished)
        cause = "no new data since the champion" if champion else "no file is complete"
        return _idle(config.name, cause + waiting + _copies(arrivals.source))
    parent = champion.parent if champion else None
    if not parent or (changes := _changes(parent, pipeline)):
        cause = (
            f"the config's {' and '.join(changes)} changed" if parent else "there is no champion to continue"
        )
        log.info("%-9s from scratch, on all files, since %s", "retrain", cause)
        return News(arrivals.source, split_data(arrivals.source, columns), None)
    parent.verify()
    source = increment(arrivals, parent.past)
    log.info("%-9s from version %d, with %s new file(s)", "retrain", parent.version, f"{len(arrivals.new):,}")
    try:
        split = split_data(source, columns)
    except TooFewRows as error:
        return _idle(config.name, f"waiting for more data: {str(error).rstrip('.')}")
    if repeated := SplitSummary.read(split).repeated_rows:
        log.info("%-9s %s rows of these files were trained on before, and are left out", "", f"{repeated:,}")
    return News(source, split, parent)


def _copies(source: Source) -> str:
    """Whoever has just added a file would not see why it is not new."""
    first: dict[str, DataFile] = {}
    copies = [file for file in source.logs if first.setdefault(source.key(file), file) != file]
    if not copies:
        return ""
    more = f", and {len(copies) - 1:,} more file(s) are copies" * (len(copies) > 1)
    return f"; {copies[-1]} has the same bytes as {first[source.key(copies[-1])]}{more}"


def _changes(parent: Parent, pipeline: Pipeline) -> list[str]:
    try:
        return parent.changes(pipeline.tuned(parent.handover.tuned))
    except InputError:  # its tuned values do not suit today's kind of model
        return ["model"]


def _arrivals(config: Config, base: Path, seen: set[str]) -> Arrivals:
    source = Source.open(config.data, base)
    columns = source.all_columns(run_columns(config))
    return find_arrivals(
        source, seen, config.retrain.settle.seconds, own_columns(columns, source.plan_joins(columns))
    )


def _idle(name: str, reason: str) -> IdleResult:
    try:
        with open_model(name) as model:
            if not (number := model.alias()):
                return IdleResult(name=name, reason=reason, challenger=model.alias(CHALLENGER))
            its = model.version(number)
            return IdleResult(
                name=name,
                version=number,
                reason=reason,
                champion=number,
                challenger=model.alias(CHALLENGER),
                bundle=model.bundle(number),
                metrics={"auc": its.auc, "logloss": its.logloss},
            )
    except NoSuchModel:
        return IdleResult(name=name, reason=reason)
