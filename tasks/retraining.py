"""Finding the champion, and the data that is new since the champion was trained."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from ctrflow.bundle.format.manifest import Manifest
from ctrflow.bundle.format.side_tables import with_side_tables
from ctrflow.config.data import HeldOut
from ctrflow.config.schema import Config
from ctrflow.data.incremental.arrivals import Arrivals, find_arrivals, increment, warn_of_unfinished
from ctrflow.data.incremental.ingest_log import Past
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.intake import NoNewRows
from ctrflow.data.splitting.stage import SplitSummary, query_digest, split_data
from ctrflow.data.values.columns import run_columns
from ctrflow.errors import InputError, TooFewRows
from ctrflow.registry.versions import CHALLENGER, NoSuchModel, open_model
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.tasks.results import IdleResult
from ctrflow.tasks.task import stage
from ctrflow.training.checkpoints.handover import Parent
from ctrflow.wording import counted

log = logging.getLogger(__name__)

# How the rows that the champion held out are split, when they serve only to judge its new side tables.
JUDGING_SPLIT = HeldOut(validation=0.25, test=0.5)


@dataclass(frozen=True)
class NewData:
    """The data that a retrain works on, and the version that it continues."""

    source: Source
    split: Path  # the folder of the split stage
    parent: Parent | None  # None if training starts from scratch
    bundle: Path | None = None  # if only side tables are new: the parent's bundle with the new tables in it


@dataclass(frozen=True)
class Champion:
    """The version that has the champion alias, with the local folders of its bundle and its handover."""

    version: int
    bundle: Path
    handover: Path

    @property
    def parent(self) -> Parent:
        """The champion as the starting point of a retrain."""
        return Parent(self.version, self.bundle, self.handover)

    def arrivals(self, config: Config, base: Path) -> Arrivals:
        """Finds the config's files that the champion has not seen. `base` is the config's folder."""
        return _arrivals(config, base, self.parent.past)


def champion_of(name: str) -> Champion | None:
    """Returns the champion of the model with this name, or None if there is no such model or no champion."""
    try:
        with open_model(name) as model:
            version = model.alias()
            return Champion(version, model.bundle(version), model.handover(version)) if version else None
    except NoSuchModel:
        return None


@stage
def find_new_data(pipeline: Pipeline) -> NewData | IdleResult:
    """Splits the rows that the champion has not been trained on, or returns why there is nothing to do.

    If the champion cannot be continued, all rows are split for a training from scratch.
    """
    config, base = pipeline.config, pipeline.base
    champion, columns = champion_of(config.name), run_columns(config)
    arrivals = champion.arrivals(config, base) if champion else _arrivals(config, base, None)
    parent = champion.parent if champion else None
    changes = _changes(parent, pipeline, arrivals.source) if parent else []

    def from_scratch(cause: str) -> NewData:
        log.info("%-9s from scratch, on all files, since %s", "retrain", cause)
        source = arrivals.source.after(None)
        return NewData(source, split_data(source, columns), None)

    def idle(cause: str, new_files: int = len(arrivals.new)) -> NewData | IdleResult:
        """Returns the result that there is nothing to do, unless the side tables have changed."""
        try:
            new_data = _new_side_tables(config, arrivals, parent) if parent and not changes else None
        except TooFewRows:
            new_data = None
            cause += "; a side table has changed, but too few rows are left to judge it on"
        return new_data or _idle(config.name, cause, new_files)

    if not (arrivals.new or (parent and _has_new_clicks(arrivals.source, parent))):
        unfinished = len(arrivals.unfinished)
        waiting = f"; {counted(unfinished, 'file is', 'files are')} still being written" * bool(unfinished)
        cause = "no new data since the champion" if champion else "no file is complete"
        return idle(cause + waiting + _copies(arrivals.source))
    if not parent:
        return from_scratch("there is no champion to continue")
    if changes:
        return from_scratch(f"the config's {' and '.join(changes)} changed")
    parent.verify()
    source = increment(arrivals, parent.past)
    if not arrivals.new:  # new clicks alone may close the windows of withheld rows
        source = replace(source, needs_new_rows=False)
    log.info(
        "%-9s from version %d, with %s", "retrain", parent.version, counted(len(arrivals.new), "new file")
    )
    try:
        split = split_data(source, columns)
    except TooFewRows as error:
        # Corrected rows alone, nearly all of them clicks, would teach the champion a false click rate.
        if isinstance(error, NoNewRows) and error.has_corrections:
            return from_scratch("rows that were trained on have been written again, and no row is new")
        if isinstance(error, NoNewRows) and source.is_table:  # its parts were only written again
            return idle("no new data since the champion", new_files=0)
        return idle(f"waiting for more data: {str(error).rstrip('.')}")
    if source.clicks and not _has_new_labels(SplitSummary.read(split), Manifest.read(parent.bundle).data):
        return idle("waiting for clicks: no row's window has closed since the champion was trained")
    return NewData(source, split, parent)


def _has_new_clicks(source: Source, parent: Parent) -> bool:
    """Returns whether a click file has been added or changed since the parent's split."""
    known = {file.digest for file in Manifest.read(parent.bundle).data.files}
    digests = source.only([]).digests if source.clicks else {}
    return any(digests[file] not in known for clicks in source.clicks for file in clicks.files)


def _has_new_labels(now: SplitSummary, before: SplitSummary) -> bool:
    """Returns whether a retrain's split has more to learn from than the rows that its parent held out."""
    has_more = sum(now.rows.values()) - now.corrected_rows > before.rows["validation"] + before.rows["test"]
    return has_more or (now.tested_until or 0) > (before.tested_until or 0)


def _new_side_tables(config: Config, arrivals: Arrivals, parent: Parent) -> NewData | None:
    """Returns the parent's bundle with today's side tables and rows to judge it on, if the tables changed."""
    if not (bundle := with_side_tables(parent.bundle, arrivals.source)):
        return None
    log.info("%-9s version %d gets the side tables as they are now", "retrain", parent.version)
    source = increment(arrivals, parent.past)
    source = replace(
        source, config=source.config.model_copy(update={"split": JUDGING_SPLIT}), needs_new_rows=False
    )
    return NewData(source, split_data(source, run_columns(config)), parent, bundle)


def _copies(source: Source) -> str:
    """Returns a remark on files that are copies, so that whoever added one sees why it is not new."""
    first: dict[str, DataFile] = {}
    copies = [file for file in source.logs if first.setdefault(source.key(file), file) != file]
    if not copies:
        return ""
    others = len(copies) - 1
    more = f", and {counted(others, 'more file is a copy', 'more files are copies')}" * bool(others)
    return f"; {copies[-1]} has the same bytes as {first[source.key(copies[-1])]}{more}"


def _changes(parent: Parent, pipeline: Pipeline, source: Source) -> list[str]:
    """Returns the parts of the config that no longer fit the parent's weights."""
    try:
        changes = parent.changes(pipeline.tuned(parent.handover.tuned))
    except InputError:  # its tuned values do not suit today's kind of model
        return ["model"]
    trained, windows = Manifest.read(parent.bundle).data, pipeline.config.data.click_windows
    if any(task.window and task.window != windows.get(task.name, task.window) for task in trained.tasks):
        changes.append("click window")
    # Another query may give old rows too, which a retrain does not ask for.
    if (query := query_digest(source.config)) and trained.query not in (None, query):
        changes.append("query")
    if "side tables" not in changes and any(
        bool(table.time) != bool(source.sides[table.number].find_time()) for table in trained.side_tables
    ):
        changes.append("side tables' time")
    return changes


def _arrivals(config: Config, base: Path, past: Past | None) -> Arrivals:
    source = Source.open(config.data, base).after(past.trained_until if past else None)
    seen = past.entries if past else {}
    columns = source.all_columns(run_columns(config))
    arrivals = find_arrivals(
        source, seen, config.retrain.settle.seconds, source.log_columns(columns, source.plan_joins(columns))
    )
    warn_of_unfinished(arrivals.unfinished)
    return arrivals


def _idle(name: str, reason: str, new_files: int) -> IdleResult:
    """Returns the result of a retrain that had nothing to do, with the champion's details if there is one."""
    try:
        with open_model(name) as model:
            if not (number := model.alias()):
                return IdleResult(name=name, reason=reason, challenger=model.alias(CHALLENGER))
            version = model.version(number)
            return IdleResult(
                name=name,
                version=number,
                reason=reason,
                new_files=new_files,
                champion=number,
                challenger=model.alias(CHALLENGER),
                bundle=model.bundle(number),
                metrics={"auc": version.auc, "logloss": version.logloss},
            )
    except NoSuchModel:
        return IdleResult(name=name, reason=reason)
