"""The task that refits the champion's partial-sum caches to recent traffic, without training."""

from collections.abc import Sequence
from dataclasses import replace

from ctrflow.bundle.format.traffic import Traffic
from ctrflow.bundle.scoring import Bundle
from ctrflow.config.schema import CacheConfig
from ctrflow.evaluation.drift.detection import MIN_ROWS
from ctrflow.export.cache_refresh import Refreshed, refresh_caches
from ctrflow.export.cache_report import CacheReport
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
from ctrflow.wording import counted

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
    rows, *_ = recent_traffic(
        pipeline, champion, bundle, request_log(pipeline, champion), ROWS, only_new=False
    )
    if rows is None or len(rows) < MIN_ROWS:
        reason = f"recent traffic has {counted(len(rows or ()), 'row')}, and {MIN_ROWS} are needed"
        return unchanged.model_copy(update={"reason": reason})
    config = pipeline.written.cache
    new = refresh_caches(champion.bundle, rows, config)
    reads = {"reads_before": new.reads_before, "reads_after": new.reads_after}
    reason = _comparison(new, config, len(rows))
    if new.reads_after >= (1 - MIN_GAIN) * new.reads_before:
        reason += f"; a refresh must save {MIN_GAIN:.0%} of these reads, so the champion stays"
        if new.is_cache_off:
            reason += f"; the cache is off in both counts: {_why_off(new, config)}"
        return unchanged.model_copy(update={**reads, "reason": reason})
    dropped = [p for p in Traffic(champion.bundle).gpu_percents() if p not in config.gpu_percents]
    loss = (
        f"; the champion's clusters for {_percents(dropped)} on the GPU are dropped, since "
        "cache.gpu_percents does not list them"
        if dropped
        else ""
    )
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
        if refusal := model.replace_champion(champion.version, version, reason + loss):
            reason += f"; but {refusal}"
            return unchanged.model_copy(update={**reads, "version": model.alias(), "reason": reason})
    announce("promotion", name, version, reason + loss)
    return RefreshResult(name=name, version=version, promoted=True, reason=reason + loss, **reads)


def _comparison(new: Refreshed, config: CacheConfig, rows: int) -> str:
    """Says which reads were counted, and how many there are with the new caches and with the champion's."""
    reads = "reads"
    if percents := config.gpu_percents:
        link = "with" if len(percents) == 1 else "in total with"
        reads += f" from host memory {link} {_percents(percents)} on the GPU"
    return (
        f"with caches from {rows:,} recent rows, the newest bags take {new.reads_after:,} {reads}, "
        f"against {new.reads_before:,} with the champion's"
    )


def _why_off(new: Refreshed, config: CacheConfig) -> str:
    """Says why none of the new caches is on."""
    report = CacheReport.read(new.caches)
    if config.enabled is False:
        return "cache.enabled is false"
    if config.gpu_percents:
        return "; ".join(reads.verdict for reads in report.host_reads)
    remedy = "; to turn it on all the same, set cache.enabled to true" if report.clustered else ""
    return "; ".join(f"{cache.name} is {cache.verdict}" for cache in report.caches) + remedy


def _percents(percents: Sequence[float]) -> str:
    """Returns percentages as a list in words, such as "10%, 25% and 50%"."""
    *others, last = (f"{percent:g}%" for percent in percents)
    return f"{', '.join(others)} and {last}" if others else last
