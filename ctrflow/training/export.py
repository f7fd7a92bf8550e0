"""The export stage: features, weights and caches in, a checked bundle out."""

import shutil
from pathlib import Path

import numpy as np

from ctrflow.bundle.manifest import DENSE_WEIGHTS, Manifest, cache_file, checksums, table_file
from ctrflow.bundle.scoring import Bundle
from ctrflow.cache import PartialSumCache
from ctrflow.config.schema import TrainConfig
from ctrflow.data.split import SplitSummary, read_part
from ctrflow.evaluation.unseen import record_seen_rows
from ctrflow.features.shards import read_shard, shard_paths
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.stages import run_stage
from ctrflow.training.caching import CacheReport
from ctrflow.training.graph import write_graph
from ctrflow.training.network import Network
from ctrflow.training.parity import check_parity
from ctrflow.training.report import TrainingReport


def export_bundle(split: Path, shards: Path, weights: Path, caches: Path) -> Path:
    report = TrainingReport.read(weights)

    def build(folder: Path) -> None:
        features = FittedFeatures.read(shards / STATE)
        network = Network(features, report.model, TrainConfig())
        network.load(weights)
        cached = tuple(saving.feature for saving in CacheReport.read(caches).savings if saving.extra_rows)

        shutil.copytree(shards / STATE, folder / STATE)
        shutil.copyfile(weights / DENSE_WEIGHTS, folder / DENSE_WEIGHTS)
        for feature in cached:
            shutil.copyfile(caches / cache_file(feature), folder / cache_file(feature))
        for number, (lookup, weight) in enumerate(zip(network.lookups, network.tables(), strict=True)):
            table = weight.numpy()
            if lookup.feature in cached:
                table = PartialSumCache._load(folder / cache_file(lookup.feature)).extend(table)
            np.save(folder / table_file(number), table)
        write_graph(network.architecture, features, folder)
        record_seen_rows(split, features.columns, folder)
        Manifest(
            model=report.model,
            tables=tuple(Manifest.Table(feature=feature, dim=dim) for feature, dim in network.lookups),
            cached_features=cached,
            data=SplitSummary.read(split),
            sha256=checksums(folder),
        ).write(folder)

        encoded = read_shard(shard_paths(shards, "test")[0]).inputs
        check_parity(network, Bundle(folder), next(read_part(split, "test")), encoded)

    # The report tells two trainings of one config apart, as on a CPU and on a GPU.
    return run_stage("export", [weights, report, caches], build)
