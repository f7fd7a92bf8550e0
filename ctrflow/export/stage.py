"""The export stage, which builds a bundle from the features, the weights and the caches, and checks it."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ctrflow.bundle.cpu.caches import bag_coder
from ctrflow.bundle.format.copies import copy_folder, largest_first
from ctrflow.bundle.format.manifest import DENSE_WEIGHTS, TRAFFIC, Manifest, cache_file, checksums, table_file
from ctrflow.bundle.format.signature import Signature
from ctrflow.bundle.format.tables import StoredTable, needs_links, write_sums, write_table
from ctrflow.bundle.scoring import Bundle
from ctrflow.cache.clusters import Clusters
from ctrflow.config.schema import Config, TableType
from ctrflow.data.profiling.stage import Profile
from ctrflow.data.sources.urls import without_secrets
from ctrflow.data.splitting.stage import SplitSummary, partitions
from ctrflow.data.storage.keyed_table import copy_keyed_table
from ctrflow.data.storage.partitions import read_partition
from ctrflow.evaluation.drift.baseline import Baseline, measure_baseline
from ctrflow.evaluation.gate.schema import unknown_shares
from ctrflow.evaluation.gate.unseen import record_seen_rows
from ctrflow.export.cache_report import CacheReport
from ctrflow.export.onnx_graph import write_graph
from ctrflow.export.parity import check_parity
from ctrflow.export.trained_network import TrainedNetwork
from ctrflow.features.live.definitions import LIVE
from ctrflow.features.live.features import LiveFeatures
from ctrflow.features.shards.files import read_shard, shard_paths
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.models.onnx_export import NamedScorer, export_dense_part
from ctrflow.progress import progress
from ctrflow.stages import file_digest, link, run_stage
from ctrflow.threads import in_threads
from ctrflow.training.report import TrainingReport


def export_bundle(
    config: Config,
    split: Path,
    profile: Path,
    shards: Path,
    weights: Path,
    caches: Path,
    parent: Path | None = None,
) -> Path:
    """Runs the export stage, or reuses it, and returns the bundle's folder.

    The paths from `split` to `caches` are the folders of the earlier stages. For a retrain, `parent` is the
    bundle that the weights continue.
    """
    report, cache_report = TrainingReport.read(weights), CacheReport.read(caches)
    clustered, cached = cache_report.clustered, cache_report.cached
    live = LiveFeatures.of(split)
    store = without_secrets(config.serving.store) if live and config.serving.store else None

    def build(folder: Path) -> None:
        features, data = FittedFeatures.read(shards / STATE), SplitSummary.read(split)
        network = TrainedNetwork(features, weights, config.serving.tables)

        copy_folder(shards / STATE, folder / STATE)
        shutil.copyfile(weights / DENSE_WEIGHTS, folder / DENSE_WEIGHTS)
        shutil.copyfile(profile / Profile.FILE, folder / Profile.FILE)
        for table in data.carried_tables:
            copy_keyed_table(table.stem(split), table.stem(folder))
        for name in (TRAFFIC, *map(cache_file, clustered)):
            shutil.copyfile(caches / name, folder / name)
        signature = Signature.of(
            features, data, report.calibrations, live.definitions if live else None, config.serving.blend
        )
        with ThreadPoolExecutor(1) as pool:  # the exporter takes seconds, and uses one core
            writing = pool.submit(_write_tables, folder, weights, len(network.layout), config.serving.tables)
            dense_part = export_dense_part(NamedScorer(network.scorer, signature.output_tasks))
            tables = writing.result()
        for number, entry in enumerate(network.layout):
            if (coder := bag_coder(features, entry)) is not None and coder in cached:
                write_sums(folder, number, tables[number], Clusters.load(folder / cache_file(coder)))
        advance(1)
        if live:
            shutil.copytree(split / LIVE, folder / LIVE, copy_function=link)
        write_graph(dense_part, network, features, folder)
        advance(1)
        record_seen_rows(split, features.columns, folder, parent)
        encoded = read_shard(shard_paths(shards, "test")[0]).inputs
        pooled, unpooled = network.lookup_pairs
        manifest = Manifest(
            name=config.name,
            model=report.model,
            signature=signature,
            tables=tuple(network.layout),
            lookups=tuple(pooled),
            sequence_lookups=tuple(unpooled),
            table_type=config.serving.tables,
            clustered_coders=clustered,
            cached_coders=cached,
            is_cache_forced=cache_report.is_forced,
            data=data,
            unknown_shares=unknown_shares(features, encoded),
            parity=(0, 0),
            sha256=checksums(folder),
            store=store,
        )
        manifest.write(folder)
        advance(1)
        # The baseline waits for the parity check, since torch and ONNX Runtime would compete for the cores.
        bundle = Bundle(folder, is_verified=True)
        parity = check_parity(network, bundle, read_partition(partitions(split, "test")[0]), encoded)
        advance(1)
        measure_baseline(bundle, split).write(folder)
        sha256 = manifest.sha256 | {Baseline.FILE: file_digest(folder / Baseline.FILE)}
        manifest.model_copy(update={"parity": parity, "sha256": sha256}).write(folder)
        advance(1)

    # In the key, `report` tells apart two trainings of one config, such as on a CPU and on a GPU. `cached`
    # tells apart two timings of the same caches.
    inputs = [
        config.name,
        config.serving.tables,
        weights,
        report,
        caches,
        cached,
        store,
        config.serving.blend,
    ]
    # The steps are the tables, the graph, the manifest, the parity check and the baseline.
    with progress("export", 5, unit="steps") as advance:
        return run_stage("export", inputs, build)


def _write_tables(folder: Path, weights: Path, count: int, kind: TableType) -> dict[int, StoredTable]:
    """Writes the `count` trained tables in `weights` to `folder`, on all cores. Returns them by number."""
    numbers = {weights / table_file(number): number for number in range(count)}
    is_linked = needs_links(weights)

    def write(trained: Path) -> tuple[int, StoredTable]:
        return numbers[trained], write_table(folder, numbers[trained], trained, kind, is_linked)

    return dict(in_threads(write, largest_first(numbers)))
