"""The task that refits the champion's partial-sum caches to recent traffic, without training."""

from dataclasses import replace

from ctrflow.bundle.scoring import Bundle
from ctrflow.evaluation.drift.detection import MIN_ROWS
from ctrflow.export.cache_refresh import refresh_caches
from ctrflow.registry.tracking import Point, register
from ctrflow.registry.versions import open_model
from ctrflow.tasks.cache_log import describe_caches
from ctrflow.tasks.monitoring import recent_traffic, request_log
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.tasks.provenance import provenance
from ctrflow.tasks.reporting import announce
from ctrflow.tasks.results import RefreshResult
from ctrflow.tasks.retraining import champion_of
from ctrflow.tasks.task import stage

ROWS = 250_000  # the most recent rows that the caches are fitted to
MIN_GAIN = 0.01  # the least share of table reads that new caches must save, to be worth a swap


@stage
def refresh(pipeline: Pipeline) -> RefreshResult:
    """Refits the caches. If they save enough reads, it registers the new bundle and makes it the champion."""
    name = pipeline.name
    if not (champion := champion_of(name)):
        return RefreshResult(name=name, reason="there is no champion")
    bundle = Bundle(champion.bundle)
    unchanged = RefreshResult(name=name, version=champion.version, reason="")
    if not any(feature.is_plain_bag for feature in bundle.features.sparse):
        return unchanged.model_copy(
            update={"reason": "the champion has no multi-hot feature, and so no cache"}
        )
    rows, _ = recent_traffic(
        pipeline, champion, bundle, request_log(pipeline, champion), ROWS, only_new=False
    )
    if rows is None or len(rows) < MIN_ROWS:
        reason = f"recent traffic has {len(rows or ())} rows, and {MIN_ROWS} are needed"
        return unchanged.model_copy(update={"reason": reason})
    new = refresh_caches(champion.bundle, rows, pipeline.written.cache)
    reads = {"reads_before": new.reads_before, "reads_after": new.reads_after}
    reason = (
        f"with caches from {len(rows):,} recent rows, the newest bags take {new.reads_after:,} reads, "
        f"and with the champion's {new.reads_before:,}"
    )
    if new.reads_after >= (1 - MIN_GAIN) * new.reads_before:
        return unchanged.model_copy(update={**reads, "reason": reason})
    run = describe_caches(new.caches)
    run = replace(
        run,
        tags={
            **provenance(pipeline),
            **run.tags,
            "ctrflow.continues": str(champion.version),
            "ctrflow.data_fingerprint": bundle.manifest.data.fingerprint,
        },
        points=[*run.points, *(Point(f"cache/{key}", value) for key, value in reads.items())],
    )
    with open_model(name) as model:
        before = model.version(champion.version)
        version = register(name, new.bundle, run, before.auc or 0, before.logloss or 0, champion.handover)
        promoted = model.replace_champion(champion.version, version, reason)
    if promoted:
        announce("promotion", name, version, reason)
    else:
        reason += "; but the champion changed meanwhile, or these weights were withdrawn"
    return RefreshResult(name=name, version=version, promoted=promoted, reason=reason, **reads)
