"""The cache stage, which clusters the training bags, and then counts and times held-out bags' lookups."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctrflow.bundle.cpu.cache_timing import time_on_cpu
from ctrflow.bundle.cpu.caches import lookups_of, tables_of_bags
from ctrflow.bundle.format.manifest import Manifest, cache_file, table_file
from ctrflow.bundle.format.tables import StoredTable, needs_links, write_sums, write_table
from ctrflow.bundle.format.traffic import Traffic
from ctrflow.cache.annealing import Annealer
from ctrflow.cache.clusters import Clusters, most_sums
from ctrflow.config.schema import CacheConfig, Config, TableType
from ctrflow.export.cache_for_gpus import fit_for_gpus
from ctrflow.export.cache_report import BudgetPoint, CacheReport, CacheSummary
from ctrflow.export.cache_samples import count_reads, fitted_sets, held_out_bags
from ctrflow.features.encoder.inputs import Bags
from ctrflow.features.shards.files import count_tasks
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.progress import Advance, progress
from ctrflow.stages import run_stage
from ctrflow.threads import in_threads
from ctrflow.training.network import Network
from ctrflow.training.report import TrainingReport

log = logging.getLogger(__name__)

CURVE = (1, 0.125, 0.25, 0.5, 2)  # the curve's budgets, as multiples of cache.budget. 1 must come first
# The curve's other budgets are fitted with this lower effort. So are tables of up to SMALL_BYTES, which stay
# in a CPU's own cache anyway.
QUICK_EFFORT, SMALL_BYTES = 0.1, 4 << 20


class TrainedTables(NamedTuple):
    """A trained model's embedding tables, as its manifest describes them."""

    layout: Sequence[Manifest.Table]
    lookups: Sequence[tuple[int, int]]
    kind: TableType
    # Returns a table, by its index, in its served type and memory-mapped. It is given a folder to write to.
    as_served: Callable[[int, Path], StoredTable]


def build_caches(config: Config, shards: Path, weights: Path) -> Path:
    """Runs the cache stage for a trained model, or reuses it, and returns its folder.

    `shards` and `weights` are the folders of the features stage and the train stage.
    """
    network = Network(
        FittedFeatures.read(shards / STATE), TrainingReport.read(weights).model, count_tasks(shards)
    )

    is_linked = needs_links(weights)

    def as_served(number: int, folder: Path) -> StoredTable:
        return write_table(folder, number, weights / table_file(number), config.serving.tables, is_linked)

    lookups, _ = network.lookup_pairs
    return fit_caches(
        config.cache, shards, TrainedTables(network.layout, lookups, config.serving.tables, as_served)
    )


def fit_caches(config: CacheConfig, shards: Path, model: TrainedTables) -> Path:
    """Runs the cache stage on the encoded rows in `shards`, or reuses it, and returns its folder.

    The folder holds the clusters, the traffic file, the report and the plots. The partial sums are left to
    export, so that they always match the weights.
    """
    features = FittedFeatures.read(shards / STATE)
    tables_by_coder = tables_of_bags(features, model.layout) if config.enabled is not False else {}

    def build(folder: Path) -> None:
        held_out = held_out_bags(shards, features)
        caches, summaries = {}, []
        for coder, tables in tables_by_coder.items():
            numbers, timing = features.bags_of(coder), None
            by_feature = {number: held_out[number] for number in numbers}
            bags = Bags.join(list(by_feature.values()))
            size = sum(4 * features.coders[coder].rows * model.layout[table].dim for table in tables)
            effort = 1 if config.enabled or size > SMALL_BYTES else QUICK_EFFORT
            clusters, curve = _fit(shards, features, coder, config.budget, effort, bags, advance)
            if clusters.sums:
                caches[coder] = clusters
                clusters.save(folder / cache_file(coder))
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    stored = {
                        n: write_sums(Path(scratch), n, model.as_served(n, Path(scratch)), clusters)
                        for n in tables
                    }
                    timing = time_on_cpu(clusters, lookups_of(features, model.lookups, stored), by_feature)
            summary = CacheSummary(
                coder=coder,
                features=tuple(features.sparse[number].name for number in numbers),
                is_on=bool(timing and (config.enabled or timing.is_faster)),
                extra_rows=clusters.sums,
                cluster_sizes={size: n for size, n in enumerate(np.bincount(clusters.sizes).tolist()) if n},
                reads_without=len(bags.indices),
                reads_with=len(clusters.rewrite(*bags)[0]),
                curve=curve,
                timing=timing,
            )
            summaries.append(summary)
            advance(1)
        Traffic(folder).write(*count_reads(shards, features, caches), held_out)
        host_reads = fit_for_gpus(
            folder, shards, features, model.layout, model.lookups, model.kind, list(caches), config
        )
        report = CacheReport(is_forced=config.enabled is True, caches=tuple(summaries), host_reads=host_reads)
        report.write(folder)
        report.draw(folder)
        advance(1)

    # Each coder has a step for each budget and one for its timing. The last step is all the rest.
    with progress("cache", len(tables_by_coder) * (len(CURVE) + 1) + 1, unit="steps") as advance:
        # The key has the tables' shapes but not their weights, whose values do not change how long a lookup
        # takes.
        stage = run_stage("cache", [shards, config, model.kind, model.layout], build)
    for reads in CacheReport.read(stage).host_reads:
        if reads.has_no_room:
            log.warning("Warning: %s.", reads.verdict)
    return stage


def _fit(
    shards: Path,
    features: FittedFeatures,
    coder: int,
    budget: float,
    effort: float,
    held_out: Bags,
    advance: Advance,
) -> tuple[Clusters, tuple[BudgetPoint, ...]]:
    """Returns one coder's clusters for `budget`, and the curve of reads saved on `held_out` by budget."""
    rows, annealer = features.coders[coder].rows, Annealer(fitted_sets(shards, features, coder))

    def fit(times: float) -> tuple[Clusters | None, BudgetPoint]:
        clusters = annealer.clusters(
            rows, most_sums(times * budget, rows), effort if times == 1 else QUICK_EFFORT
        )
        saved = (
            1 - len(clusters.rewrite(*held_out)[0]) / len(held_out.indices) if len(held_out.indices) else 0
        )
        advance(1)
        return clusters if times == 1 else None, BudgetPoint(budget=times * budget, rows_saved=saved)

    (clusters, *_), curve = zip(*in_threads(fit, CURVE), strict=True)
    return clusters, tuple(sorted(set(curve), key=lambda point: point.budget))
