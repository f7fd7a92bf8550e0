"""Fitted features that go on from an earlier model's. Vocabularies and counts grow; all else is frozen."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.storage.keyed_table import ABSENT, KEY, KeyedTable, write_keyed_table
from ctrflow.data.storage.partitions import read_table
from ctrflow.features.fitting import vocabulary_stats
from ctrflow.features.fitting.vocabulary_stats import LEAD, OTHERS, SEEN
from ctrflow.features.operators import Vocabulary
from ctrflow.features.state import FittedFeatures, coder_stem

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Earlier:
    state: Path
    vocabulary_stats: Path
    retrains: int  # that led to it


def grow(
    plan: FittedFeatures, earlier: Earlier, partitions: Sequence[Path], state: Path, counted: Path
) -> FittedFeatures:
    """Writes the vocabularies into `state`, and their census into `counted`. `plan` gives their limits."""
    features = FittedFeatures.read(earlier.state)
    coders, admitted, evicted = list(features.coders), 0, 0
    for number, before in vocabulary_stats.vocabularies(features):
        limits = plan.coders[number].model_dump(include={"min_count", "max_size"})
        recent = vocabulary_stats.count_values(features, number, partitions)
        size, new = _grow(number, before.model_copy(update=limits), earlier, recent, state, counted)
        coders[number] = before.model_copy(update={**limits, "size": size})
        admitted, evicted = admitted + new, evicted + before.size + new - size
    log.info("%-9s %s ids admitted, %s evicted", "", f"{admitted:,}", f"{evicted:,}")
    return features.model_copy(update={"coders": tuple(coders)})


def origins(counted: Path, features: FittedFeatures, coder: int) -> tuple[np.ndarray, np.ndarray]:
    """For each id, the one that its value had before, and whether that was an unknown bucket's."""
    ids = np.arange(features.coders[coder].rows)
    if not (path := vocabulary_stats.origins_path(counted, coder)).exists():
        return ids, np.zeros(len(ids), bool)
    before, unknown = np.load(path), features.coders[coder].unknown
    return before, (ids >= unknown.stop) & (before < unknown.stop)


def _grow(
    coder: int, vocabulary: Vocabulary, earlier: Earlier, recent: pa.Table, state: Path, counted: Path
) -> tuple[int, int]:
    """The vocabulary's new size, and how many of its values are new. Known values keep their order."""
    index, now, size = KeyedTable(coder_stem(earlier.state, coder)), earlier.retrains + 1, vocabulary.size
    rows = index.find(whole(recent[KEY]))
    is_known, waited = (
        rows != ABSENT,
        read_table(vocabulary_stats.waiting_path(earlier.vocabulary_stats, coder)),
    )
    totals, waited = _with_waiting(newcomers := recent.filter(pa.array(~is_known)), waited, now)
    # As in a fit from scratch, other columns count only for a value that the leading one never had.
    lead, others = totals[LEAD].to_numpy(), totals[OTHERS].to_numpy()
    eligible = np.flatnonzero((count := np.where(lead > 0, lead, others)) >= vocabulary.min_count)

    # The known values, and then the eligible ones.
    lately = np.zeros((2, size + len(eligible)), np.int64)
    for own, name in zip(lately, (LEAD, OTHERS), strict=True):
        own[rows[is_known]], own[size:] = (
            recent[name].to_numpy()[is_known],
            newcomers[name].to_numpy()[eligible],
        )
    lately[1, lately[0] > 0] = 0
    total = np.concatenate([index.table["count"].to_numpy() + lately[:, :size].sum(axis=0), count[eligible]])
    seen = np.zeros(len(total), np.int32)
    if earlier.retrains:
        seen[:size] = np.load(vocabulary_stats.seen_path(earlier.vocabulary_stats, coder))
    seen[lately.any(axis=0)] = now
    kept = np.arange(len(total))
    if len(kept) > vocabulary.max_size:  # those unseen for longest go, and among them the rarest
        kept = np.sort(np.lexsort([-total, -lately[1], -lately[0], -seen])[: vocabulary.max_size])

    values = pa.concat_arrays([whole(index.table[KEY]), whole(totals[KEY]).take(eligible)]).take(kept)
    write_keyed_table(coder_stem(state, coder), pa.table({KEY: values, "count": total[kept]}))
    np.save(vocabulary_stats.seen_path(counted, coder), seen[kept])
    before = vocabulary.ids(np.where(kept < size, kept, ABSENT), values)
    np.save(
        vocabulary_stats.origins_path(counted, coder),
        np.concatenate([np.arange(vocabulary.first_known), before]),
    )
    still_waits = np.ones(len(totals), bool)
    still_waits[admitted := eligible[kept[kept >= size] - size]] = False
    vocabulary_stats.write_waiting(
        pa.concat_tables([totals.filter(pa.array(still_waits)), waited]), counted, coder
    )
    return len(kept), len(admitted)


def _with_waiting(newcomers: pa.Table, waiting: pa.Table, now: int) -> tuple[pa.Table, pa.Table]:
    """The newcomers with the counts that they had gathered, and the waiting ones that did not come."""
    places = pc.index_in(newcomers[KEY], whole(waiting[KEY]))
    sums = {name: pc.add(newcomers[name], waiting[name].take(places).fill_null(0)) for name in (LEAD, OTHERS)}
    totals = pa.table({KEY: newcomers[KEY], **sums, SEEN: np.full(len(newcomers), now, np.int32)})
    return totals, waiting.filter(pc.invert(pc.is_in(waiting[KEY], whole(newcomers[KEY]))))
