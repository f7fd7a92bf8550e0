"""The rows from which the cache stage learns: the last of a part, which bounds its time and memory."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ctrflow.cache.bags import ItemSets, tally
from ctrflow.cache.clusters import Clusters
from ctrflow.cache.placement import reads_on_gpu
from ctrflow.data.splitting.assignment import Part
from ctrflow.features.encoder.inputs import Bags, Inputs
from ctrflow.features.operators.coder import FIRST
from ctrflow.features.shards.files import read_shard, shard_paths
from ctrflow.features.state import FittedFeatures

# How many ids are used to fit clusters, to count each row's reads, and to judge a cache.
FITTED_IDS, COUNTED_IDS, HELD_OUT_IDS = 20_000_000, 50_000_000, 1_000_000


def fitted_sets(shards: Path, features: FittedFeatures, coder: int) -> ItemSets:
    """Returns the training bags to which one coder's clusters are fitted.

    Unknown ids are left out. So they join no cluster, and can still be counted in rewritten bags.
    """
    bags = Bags.join(list(_last_bags(shards, "train", features.bags_of(coder), FITTED_IDS).values()))
    return ItemSets.of(*bags, features.coders[coder].rows, max(features.coders[coder].unknown.stop, FIRST))


def held_out_bags(shards: Path, features: FittedFeatures) -> dict[int, Bags]:
    """Returns every sparse feature's ids in the last validation rows, or nothing if the model has no bags."""
    numbers = range(len(features.sparse) if features.bag_features else 0)
    return _last_bags(shards, "validation", numbers, HELD_OUT_IDS)


def count_reads(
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
