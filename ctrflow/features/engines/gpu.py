"""The GPU engine, which counts and ranks the values of vocabularies on a GPU.

If the distinct values outgrow the GPU's memory, it keeps those of one range of hashes, and counts the others
in further passes over the rows.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import torch
from torch import Tensor

from ctrflow.data.storage.keyed_table import KEY
from ctrflow.features.batches import Batches, Loaded, PartitionBatch
from ctrflow.features.devices.gpu import Gpu
from ctrflow.features.devices.transfer import download_texts
from ctrflow.features.encoder.encoder import Encoder
from ctrflow.features.engines import Summary
from ctrflow.features.operators.scaling import Moments
from ctrflow.features.operators.vocabulary import LEAD, OTHERS
from ctrflow.features.state import FittedFeatures, column_keys
from ctrflow.kernels.text.sorting import group
from ctrflow.kernels.text.texts import Texts
from ctrflow.threads import in_threads

ALL_HASHES = range(1 << 32)
MEMORY_PER_COUNTED_BYTE = 8  # merging counts takes several times their own memory
MIN_UNMERGED = 1 << 20  # this many texts may always wait to be merged


class _Counts(NamedTuple):
    """Texts, which may repeat, with their counts."""

    texts: Texts
    counts: Tensor  # [texts, 2] int64: in the vocabulary's leading column, and in its others

    def where(self, is_kept: Tensor) -> "_Counts":
        rows = torch.where(is_kept)[0]
        return _Counts(self.texts.take(rows), self.counts[rows])

    def within(self, hashes: range) -> "_Counts":
        if hashes == ALL_HASHES:
            return self
        found = self.texts.murmur_hashes()
        return self.where((hashes.start <= found) & (found < hashes.stop))


def summarise(features: FittedFeatures, train: Batches, scratch: Path) -> Summary:
    """Implements `Engine.summarise`. The host's threads find the moments meanwhile, as they do on a CPU."""
    gpu, moments = train.device, [Moments()] * len(features.dense)
    assert isinstance(gpu, Gpu)
    kept: dict[int, list[pa.Table]] = defaultdict(list)  # for each coder, the best values of each range
    waiting, is_first_pass = [ALL_HASHES], True
    while waiting:
        hashes, totals = waiting.pop(), defaultdict[int, list[_Counts]](list)
        steps = partial(_load, features, train, is_first_pass), partial(_count, features, gpu)
        for by_partition, by_feature in train.map("vocabularies", *steps):
            for more in by_partition:
                moments = list(map(Moments.merge, moments, more))
            for coder, counts in by_feature:
                totals[coder].append(counts.within(hashes))
                total, *unmerged = (len(piece.texts) for piece in totals[coder])
                if sum(unmerged) > max(total, MIN_UNMERGED):
                    totals[coder] = [_merged(totals[coder])]
            hashes = _make_room(totals, hashes, waiting, gpu.memory // MEMORY_PER_COUNTED_BYTE)
        for coder, vocabulary in features.vocabularies:
            texts, counts = _merged(totals.pop(coder))
            order = vocabulary.ranked(texts, counts[:, 0], counts[:, 1], gpu)
            columns = [download_texts(texts.take(order)), *counts[order].T.contiguous().cpu().numpy()]
            kept[coder].append(pa.table(columns, [KEY, LEAD, OTHERS]))
        is_first_pass = False
    return Summary(moments, _vocabularies(features, kept))


def load_encoder(folder: Path, device: Gpu) -> Encoder:
    """Implements `Engine.load_encoder`."""
    return Encoder(folder, device=device)


def _load(
    features: FittedFeatures, train: Batches, with_moments: bool, batch: PartitionBatch
) -> tuple[list[list[Moments]], Loaded]:
    """Returns the moments of each of a batch's partitions, if they are wanted, and its ids on the GPU."""
    loaded = train.loading(column_keys(features.with_vocabulary))(batch)
    return list(in_threads(features.moments, loaded.tables if with_moments else (), most=8)), loaded


def _count(
    features: FittedFeatures, gpu: Gpu, item: tuple[list[list[Moments]], Loaded]
) -> tuple[list[list[Moments]], list[tuple[int, _Counts]]]:
    """Passes the moments of `_load` on, with each vocabulary feature's coder and counts."""
    (moments, (_, _, columns)), found = item, []
    for feature in features.with_vocabulary:
        ids = feature.of_columns(columns, gpu).cells
        texts, places = ids.texts, ids.places
        counts = torch.zeros(len(texts), 2, dtype=torch.int64, device=places.device)
        counts[:, 0 if feature.leads else 1] = torch.bincount(places, minlength=len(texts) + 1)[:-1]
        found.append((feature.coder, _Counts(texts, counts)))
    return moments, found


def _merged(pieces: Sequence[_Counts]) -> _Counts:
    """Returns each distinct text once, with the sum of its counts."""
    texts, groups = group(Texts.concatenate([piece.texts for piece in pieces]))
    counts = torch.cat([piece.counts for piece in pieces])
    return _Counts(texts.packed(), counts.new_zeros(len(texts), 2).index_add_(0, groups, counts))


def _make_room(totals: dict[int, list[_Counts]], hashes: range, waiting: list[range], room: int) -> range:
    """Merges the counts if they take over `room` bytes. Returns the range of hashes that is still counted.

    While the merged counts take over half the room, the upper half of the range is moved to `waiting`.
    """

    def size() -> int:
        return sum(one.texts.nbytes + one.counts.nbytes for pieces in totals.values() for one in pieces)

    if size() <= room:
        return hashes
    while True:
        for coder, pieces in totals.items():
            totals[coder] = [_merged([piece.within(hashes) for piece in pieces])]
        if 2 * size() <= room or len(hashes) == 1:
            return hashes
        waiting.append(hashes[len(hashes) // 2 :])
        hashes = hashes[: len(hashes) // 2]


def _vocabularies(
    features: FittedFeatures, kept: dict[int, list[pa.Table]]
) -> Iterator[tuple[int, pa.Table]]:
    """Yields each vocabulary. If it was counted in several ranges, the host ranks their values together."""
    for coder, vocabulary in features.vocabularies:
        tables = kept.pop(coder)
        yield coder, vocabulary.chosen(pa.concat_tables(tables)) if tables[1:] else tables[0]
