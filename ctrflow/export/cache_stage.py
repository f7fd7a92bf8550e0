"""The cache stage: cluster the training bags, then count and time the lookups of held-out ones."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctrflow.bundle.cpu.cache_timing import time_on_cpu
from ctrflow.bundle.cpu.caches import lookups_of, tables_of_bags
from ctrflow.bundle.format.manifest import Manifest, cache_file, table_file
from ctrflow.bundle.format.tables import StoredTable, write_sums, write_table
from ctrflow.bundle.format.traffic import Traffic
from ctrflow.cache.annealing import Annealer
from ctrflow.cache.bags import ItemSets, tally
from ctrflow.cache.clusters import MAX_SUMS, Clusters
from ctrflow.cache.placement import reads_on_gpu
from ctrflow.config.schema import CacheConfig, Config, TableType
from ctrflow.data.splitting.assignment import Part
from ctrflow.export.cache_report import BudgetPoint, CacheReport, CacheSummary
from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.operators.coder import FIRST
from ctrflow.features.shards.files import count_tasks, read_shard, shard_paths
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.stages import run_stage
from ctrflow.threads import in_threads
from ctrflow.training.network import Network
from ctrflow.training.report import TrainingReport

# The last rows of each part stand for all, which bounds time and memory.
FITTED_IDS, COUNTED_IDS, HELD_OUT_IDS = 20_000_000, 50_000_000, 1_000_000
CURVE = (1, 0.125, 0.25, 0.5, 2)  # times the budget
# The curve's other budgets get a quick fit. So do tables this small, which a CPU keeps in its own cache.
QUICK_EFFORT, SMALL_BYTES = 0.1, 4 << 20


class TrainedTables(NamedTuple):
    """Of a model, as its manifest describes them."""

    layout: Sequence[Manifest.Table]
    lookups: Sequence[tuple[int, int]]
    kind: TableType
    as_served: Callable[[int, Path], StoredTable]  # a table in mapped files, for which it gets a folder


def build_caches(config: Config, shards: Path, weights: Path) -> Path:
    network = Network(
        FittedFeatures.read(shards / STATE), TrainingReport.read(weights).model, count_tasks(shards)
    )

    def as_served(number: int, folder: Path) -> StoredTable:
        return write_table(folder, number, weights / table_file(number), config.serving.tables)

    lookups = list(zip(network.features, network.table_of, strict=True))
    return fit_caches(
        config.cache, shards, TrainedTables(network.layout, lookups, config.serving.tables, as_served)
    )


def fit_caches(config: CacheConfig, shards: Path, model: TrainedTables) -> Path:
    """Only clusters are kept here. Their sums are made at export, so they always match the weights."""
    features = FittedFeatures.read(shards / STATE)

    def build(folder: Path) -> None:
        sampled = range(len(features.sparse) if features.bag_features else 0)
        held_out = _last_bags(shards, "validation", sampled, HELD_OUT_IDS)
        caches, summaries = {}, []
        for coder, tables in (
            tables_of_bags(features, model.layout).items() if config.enabled is not False else ()
        ):
            numbers, timing = features.bags_of(coder), None
            bags = Bags.join(list((own := {number: held_out[number] for number in numbers}).values()))
            size = sum(4 * features.coders[coder].rows * model.layout[table].dim for table in tables)
            effort = 1 if config.enabled or size > SMALL_BYTES else QUICK_EFFORT
            clusters, curve = _fit(shards, features, coder, config.budget, effort, bags)
            if clusters.sums:
                caches[coder] = clusters
                clusters.save(folder / cache_file(coder))
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    stored = {
                        n: write_sums(Path(scratch), n, model.as_served(n, Path(scratch)), clusters)
                        for n in tables
                    }
                    timing = time_on_cpu(clusters, lookups_of(features, model.lookups, stored), own)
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
        Traffic(folder).write(*_count_reads(shards, features, caches), held_out)
        report = CacheReport(is_forced=config.enabled is True, caches=tuple(summaries))
        report.write(folder)
        report.draw(folder)

    # Lookups take as long whatever the weights' values, so only their shapes count.
    return run_stage("cache", [shards, config, model.kind, model.layout], build)


def _fit(
    shards: Path, features: FittedFeatures, coder: int, budget: float, effort: float, held_out: Bags
) -> tuple[Clusters, tuple[BudgetPoint, ...]]:
    """Unknown ids join no cluster, so that rewritten bags still show how many there were."""
    rows, first = features.coders[coder].rows, max(features.coders[coder].unknown.stop, FIRST)
    bags = Bags.join(list(_last_bags(shards, "train", features.bags_of(coder), FITTED_IDS).values()))
    annealer = Annealer(ItemSets.of(*bags, rows, first))

    def fit(times: float) -> tuple[Clusters | None, BudgetPoint]:
        sums = int(min(times * budget * rows, MAX_SUMS))
        clusters = annealer.clusters(rows, sums, effort if times == 1 else QUICK_EFFORT)
        saved = (
            1 - len(clusters.rewrite(*held_out)[0]) / len(held_out.indices) if len(held_out.indices) else 0
        )
        return clusters if times == 1 else None, BudgetPoint(budget=times * budget, rows_saved=saved)

    (clusters, *_), curve = zip(*in_threads(fit, CURVE), strict=True)
    return clusters, tuple(sorted(set(curve), key=lambda point: point.budget))


def _count_reads(
    shards: Path, features: FittedFeatures, caches: Mapping[int, Clusters]
) -> tuple[dict[int, np.ndarray], dict[int, np.ndarray]]:
    """By coder, without the caches and with them."""
    plain = {f.coder: np.zeros(features.coders[f.coder].rows, np.int32) for f in features.sparse}
    cached = {coder: np.zeros(one.rows + one.sums, np.int32) for coder, one in caches.items()}
    for inputs in _last_rows(shards, "train", range(len(features.sparse)), COUNTED_IDS):
        for number, feature in enumerate(features.sparse):
            bags = inputs.sparse(number)
            tally(ids := np.ascontiguousarray(bags.indices), plain[feature.coder])
            if clusters := caches.get(feature.coder):
                tally(reads_on_gpu(clusters, *bags) if feature.is_bag else ids, cached[feature.coder])
    return plain, cached


def _last_bags(shards: Path, part: Part, numbers: Sequence[int], ids: int) -> dict[int, Bags]:
    pieces = [
        [inputs.sparse(number) for number in numbers] for inputs in _last_rows(shards, part, numbers, ids)
    ]
    return {number: Bags.join([piece[at] for piece in pieces]) for at, number in enumerate(numbers)}


def _last_rows(shards: Path, part: Part, numbers: Sequence[int], ids: int) -> Iterator[Inputs]:
    """Shard by shard, until these features have about that many ids. An empty bag counts as one."""
    for path in reversed(shard_paths(shards, part)) if numbers else ():
        inputs = read_shard(path).inputs
        sizes = sum(np.maximum(inputs.sparse(number).lengths, 1) for number in numbers)
        later = np.cumsum(np.flip(sizes))
        if (rows := int(np.searchsorted(later, ids)) + 1) <= len(inputs):
            yield inputs.take(np.arange(len(inputs) - rows, len(inputs)))
            return
        yield inputs
        ids -= int(np.sum(sizes))
