"""Where the schema check and the gate meet the registry."""

import logging
from pathlib import Path

from ctrflow.config.schema import Config
from ctrflow.data.source import Source
from ctrflow.errors import InputError
from ctrflow.evaluation.gate import Verdict, judge
from ctrflow.evaluation.schema import find_changes
from ctrflow.registry.tracking import log_stopped_run
from ctrflow.registry.versions import NoSuchModel, open_model
from ctrflow.tasks.run_log import describe_data

log = logging.getLogger(__name__)


def compare_with_champion(config: Config, source: Source, split: Path, profile: Path) -> None:
    """Raise if the data is broken, or is no longer what the champion reads."""
    try:
        with open_model(config.name) as model:
            champion = model.bundle(version) if (version := model.alias()) else None
    except NoSuchModel:
        return
    changes = find_changes(champion, source, split, profile) if champion else []
    stops = [c.text for c in changes if c.stops and config.promotion.on_schema_change == "stop"]
    for change in changes:
        if change.text not in stops:
            log.warning("Warning: %s", change.text)
    if stops:
        log_stopped_run(config.name, describe_data(config, split, profile), " ".join(stops))
        raise InputError(
            f"The data does not fit the champion, version {version}:"
            + "".join(f"\n  {text}" for text in stops)
            + f"\nPlots are in {profile}. If this is intended, set promotion.on_schema_change to warn."
        )


def promote_if_better(config: Config, version: int, source: Source, split: Path) -> Verdict:
    """Judge the registered copies, under the lock, so the champion that is beaten is the one replaced."""
    with open_model(config.name) as model:
        champion = model.alias()
        if champion == version:
            return Verdict(promote=False, reason=f"version {version} is already the champion")
        if model.has_withdrawn_weights(version):
            undo = f"only `ctrflow promote {config.name} {version}` brings them back"
            return Verdict(
                promote=False, reason=f"these weights were rolled back or replaced by hand; {undo}"
            )
        rival = model.bundle(champion) if champion else None
        verdict = judge(model.bundle(version), rival, source, split, config.promotion)
        if model.settle(version, champion, "champion" if verdict.promote else None, verdict.reason):
            return verdict
    return promote_if_better(config, version, source, split)
