"""The cache stage, which clusters the training bags, and then counts and times held-out bags' lookups."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctrflow.bundle.cpu.cache_timing import time_on_cpu
from ctrflow.bundle.cpu.caches import lookups_of, tables_of_bags
from ctrflow.bundle.format.manifest import Manifest, cache_file, table_file
from ctrflow.bundle.format.tables import StoredTable, needs_links, write_sums, write_table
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
from ctrflow.progress import Advance, progress
from ctrflow.stages import run_stage
from ctrflow.threads import in_threads
from ctrflow.training.network import Network
from ctrflow.training.report import TrainingReport

# How many ids are used to fit clusters, to count each row's reads, and to judge a cache. They come from the
# last rows of a part, which bounds time and memory.
FITTED_IDS, COUNTED_IDS, HELD_OUT_IDS = 20_000_000, 50_000_000, 1_000_000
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
        sampled = range(len(features.sparse) if features.bag_features else 0)
        held_out = _last_bags(shards, "validation", sampled, HELD_OUT_IDS)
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
        Traffic(folder).write(*_count_reads(shards, features, caches), held_out)
        report = CacheReport(is_forced=config.enabled is True, caches=tuple(summaries))
        report.write(folder)
        report.draw(folder)
        advance(1)

    # Each coder has a step for each budget and one for its timing. The last step counts the reads.
    with progress("cache", len(tables_by_coder) * (len(CURVE) + 1) + 1, unit="steps") as advance:
        # The key has the tables' shapes but not their weights, whose values do not change how long a lookup
        # takes.
        return run_stage("cache", [shards, config, model.kind, model.layout], build)


def _fit(
    shards: Path,
    features: FittedFeatures,
    coder: int,
    budget: float,
    effort: float,
    held_out: Bags,
    advance: Advance,
) -> tuple[Clusters, tuple[BudgetPoint, ...]]:
    """Returns one coder's clusters for `budget`, and the curve of reads saved on `held_out` by budget.

    Unknown ids join no cluster, so that they can still be counted in rewritten bags.
    """
    rows = features.coders[coder].rows
    first = max(features.coders[coder].unknown.stop, FIRST)  # the first id that may join a cluster
    bags = Bags.join(list(_last_bags(shards, "train", features.bags_of(coder), FITTED_IDS).values()))
    annealer = Annealer(ItemSets.of(*bags, rows, first))

    def fit(times: float) -> tuple[Clusters | None, BudgetPoint]:
        sums = int(min(times * budget * rows, MAX_SUMS))
        clusters = annealer.clusters(rows, sums, effort if times == 1 else QUICK_EFFORT)
        saved = (
            1 - len(clusters.rewrite(*held_out)[0]) / len(held_out.indices) if len(held_out.indices) else 0
        )
        advance(1)
        return clusters if times == 1 else None, BudgetPoint(budget=times * budget, rows_saved=saved)

    (clusters, *_), curve = zip(*in_threads(fit, CURVE), strict=True)
    return clusters, tuple(sorted(set(curve), key=lambda point: point.budget))


def _count_reads(
    shards: Path, features: FittedFeatures, caches: Mapping[int, Clusters]
) -> tuple[dict[int, np.ndarray], dict[int, np.ndarray]]:
    """Returns how often the last training rows read each table row: by coder, without and with the caches."""
    plain = {f.coder: np.zeros(features.coders[f.coder].rows, np.int32) for f in features.sparse}
    cached = {coder: np.zeros(one.rows + one.sums, np.int32) for coder, one in caches.items()}
    for inputs in _last_rows(shards, "train", range(len(features.sparse)), COUNTED_IDS):
        for number, feature in enumerate(features.sparse):
            bags = inputs.sparse(number)
            ids = np.ascontiguousarray(bags.indices)
            tally(ids, plain[feature.coder])
            if clusters := caches.get(feature.coder):
                tally(reads_on_gpu(clusters, *bags) if feature.is_plain_bag else ids, cached[feature.coder])
    return plain, cached


def _last_bags(shards: Path, part: Part, numbers: Sequence[int], ids: int) -> dict[int, Bags]:
    """Returns the bags of the sparse features `numbers` in a part's last rows, about `ids` ids in all."""
    pieces = [
        [inputs.sparse(number) for number in numbers] for inputs in _last_rows(shards, part, numbers, ids)
    ]
    return {number: Bags.join([piece[at] for piece in pieces]) for at, number in enumerate(numbers)}


def _last_rows(shards: Path, part: Part, numbers: Sequence[int], ids: int) -> Iterator[Inputs]:
    """Yields a part's rows from the last shard backwards, until the features `numbers` have about `ids` ids.

    An empty bag counts as one id.
    """
    for path in reversed(shard_paths(shards, part)) if numbers else ():
        inputs = read_shard(path, with_dense=False).inputs
        sizes = sum(np.maximum(inputs.sparse(number).lengths, 1) for number in numbers)
        later = np.cumsum(np.flip(sizes))
        if (rows := int(np.searchsorted(later, ids)) + 1) <= len(inputs):
            yield inputs.take(np.arange(len(inputs) - rows, len(inputs)))
            return
        yield inputs
        ids -= int(np.sum(sizes))
