"""The tags, metrics and plots that MLflow gets about the partial-sum caches."""

from collections.abc import Iterator
from pathlib import Path

from ctrflow.export.cache_report import PLOTS, CacheReport, CacheSummary
from ctrflow.registry.tracking import Point, RunLog
from ctrflow.tasks.evaluation_log import key_part


def describe_caches(folder: Path) -> RunLog:
    """Returns what to log to MLflow from the folder of a cache stage."""
    report = CacheReport.read(folder)
    return RunLog(
        params={},
        tags={f"ctrflow.cache.{key_part(cache.features[0])}": cache.verdict for cache in report.caches},
        points=[
            point._replace(metric=f"cache/{key_part(cache.features[0])}/{point.metric}")
            for cache in report.caches
            for point in _points(cache)
        ],
        documents={CacheReport.FILE: report.model_dump_json(indent=1)},
        plots={"cache": folder / PLOTS} if report.caches else {},
    )


def _points(cache: CacheSummary) -> Iterator[Point]:
    yield from (Point(name, float(getattr(cache, name))) for name in ("is_on", "rows_saved", "extra_rows"))
    yield from (Point("clusters_by_size", count, size) for size, count in cache.cluster_sizes.items())
    for point in cache.curve:  # MLflow's steps are whole numbers, so the budget is in thousandths
        yield Point("rows_saved_by_budget_permille", point.rows_saved, round(1000 * point.budget))
    if cache.timing:
        yield Point("speed", cache.timing.speed)
        yield Point("ns_per_id_without", cache.timing.without)
        yield Point("ns_per_id_with", cache.timing.with_cache)
