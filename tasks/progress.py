"""Noticing that retraining is stuck: the files keep changing, and the champion does not."""

import logging
import secrets
from contextlib import suppress

from ctrflow.data.sources.source import Source
from ctrflow.errors import CtrflowError
from ctrflow.registry.notes import STUCK_AFTER, Streak
from ctrflow.registry.versions import NoSuchModel, open_model
from ctrflow.stages import digest
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.tasks.reporting import announce
from ctrflow.tasks.results import IdleResult, RunResult

log = logging.getLogger(__name__)


def files_digest(pipeline: Pipeline) -> str:
    """Returns a digest that changes whenever a data file is added, changed or removed.

    A database does not say when it has changed, so with a query the digest is new each time.
    """
    source = Source.open(pipeline.config.data, pipeline.base)
    stamps = [[str(file), stamp] for file, stamp in source.stamps.items()]
    return secrets.token_hex(32) if pipeline.config.data.sql else digest(stamps)


def note_progress(result: RunResult | IdleResult, files: str) -> RunResult | IdleResult:
    """Counts this retrain in the registry. Returns its result, with advice added if retraining is stuck.

    `files` is the `files_digest` from before the retrain.
    """
    try:
        with suppress(NoSuchModel), open_model(result.name) as model:
            before = Streak.read(model)
            streak = _next_streak(before, result, files)
            if streak != before:
                streak.write(model)
            if streak.retrains >= STUCK_AFTER:
                return _stuck(
                    result, streak.retrains, has_grown=not before or streak.retrains > before.retrains
                )
    except CtrflowError as error:  # an alias may have moved by now, so the run must not look failed
        log.warning("Warning: the registry could not count this retrain: %s", error)
    return result


def _next_streak(before: Streak | None, result: RunResult | IdleResult, files: str) -> Streak:
    if result.outcome in ("promoted", "waiting"):
        return Streak(champion=result.champion, retrains=0, files=files)
    had_new_files = isinstance(result, RunResult) or result.new_files > 0
    if before and before.champion == result.champion:
        return Streak(
            champion=result.champion,
            retrains=before.retrains + (had_new_files and files != before.files),
            files=files,
        )
    return Streak(champion=result.champion, retrains=int(had_new_files), files=files)


def _stuck(result: RunResult | IdleResult, retrains: int, has_grown: bool) -> RunResult | IdleResult:
    """Warns that retraining is stuck, announces it if that is due, and adds advice to the result's reason.

    The notice repeats whenever the number of fruitless retrains has doubled.
    """
    way_out = "check what the new files hold, or train on all files with `ctrflow run`"
    if isinstance(result, RunResult):
        way_out = (
            "repair or remove any bad files, train on all files with `ctrflow run`, or, if this version is "
            f"good, run `ctrflow promote {result.name} {result.version}`"
        )
    reason = (
        f"{result.reason}. Retraining is stuck: the last {retrains} retrains had changed files, and none "
        f"passed the gate. To get out, {way_out}"
    )
    multiple, rest = divmod(retrains, STUCK_AFTER)
    if has_grown and not rest and multiple.bit_count() == 1:
        announce("stuck", result.name, result.version, reason)
    log.warning(
        "Warning: retraining of %s is stuck, after %d retrains without a promotion.", result.name, retrains
    )
    return result.model_copy(update={"reason": reason, "is_stuck": True})
