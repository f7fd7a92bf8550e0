"""The cache stage: cluster each multi-hot feature's training bags, and measure on held-out ones."""

from pathlib import Path
from typing import ClassVar

import numpy as np

from ctrflow.bundle.manifest import cache_file
from ctrflow.cache import PartialSumCache
from ctrflow.config.schema import CacheConfig
from ctrflow.features.inputs import Bags
from ctrflow.features.shards import read_shard, shard_paths
from ctrflow.features.state import STATE, FittedFeatures
from ctrflow.records import Record, StoredRecord
from ctrflow.stages import run_stage

MAX_FITTED_LOOKUPS = 5_000_000  # the last training bags stand for all, which bounds the time


class CacheSaving(Record):
    feature: int
    name: str
    extra_rows: int
    reads_without: int  # table rows read to pool the test bags
    reads_with: int


class CacheReport(StoredRecord):
    FILE: ClassVar[str] = "cache.json"

    savings: tuple[CacheSaving, ...]

    @property
    def rows_saved(self) -> float:
        """The share of multi-hot table reads that the caches avoid."""
        without = sum(saving.reads_without for saving in self.savings)
        return 1 - sum(saving.reads_with for saving in self.savings) / without if without else 0.0


def build_caches(shards: Path, config: CacheConfig) -> Path:
    """Only clusters are kept here. Their sums are made at export, so they always match the weights."""

    def build(folder: Path) -> None:
        features = FittedFeatures.read(shards / STATE)
        savings = []
        caches: dict[int, PartialSumCache] = {}
        for number in features.bag_features if config.enabled else []:
            feature = features.sparse[number]
            if feature.coder not in caches:  # bags that share a table share its sums
                bags = Bags.join([_last_bags(shards, other) for other in features.bags_of(feature.coder)])
                caches[feature.coder] = PartialSumCache.fit(
                    *bags, features.coders[feature.coder].rows, config.budget
                )
                caches[feature.coder]._save(folder / cache_file(feature.coder))
            cache = caches[feature.coder]
            held_out = (read_shard(path).inputs.sparse(number) for path in shard_paths(shards, "test"))
            without, with_ = np.sum(
                [(len(b.indices), len(cache.rewrite(*b)[0])) for b in held_out], axis=0
            ).tolist()
            savings.append(
                CacheSaving(
                    feature=number,
                    name=feature.name,
                    extra_rows=cache.extra_rows,
                    reads_without=without,
                    reads_with=with_,
                )
            )
        CacheReport(savings=tuple(savings)).write(folder)

    return run_stage("cache", [shards, config], build)


def _last_bags(shards: Path, feature: int) -> Bags:
    pieces, room = [], MAX_FITTED_LOOKUPS
    for path in reversed(shard_paths(shards, "train")):
        bags = read_shard(path).inputs.sparse(feature)
        pieces.append(bags.take(np.flatnonzero(len(bags.indices) - bags.offsets[:-1] <= room)))
        if (room := room - len(bags.indices)) <= 0:
            break
    return Bags.join(pieces)
