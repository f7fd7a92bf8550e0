"""Continuing an earlier model's features in a retrain.

Vocabularies and counts grow, and the rest is frozen.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.storage.arrow_files import read_table
from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.storage.keyed_table import ABSENT, KEY, KeyedTable, write_keyed_table
from ctrflow.features.fitting import vocabulary_stats
from ctrflow.features.fitting.vocabulary_stats import SEEN
from ctrflow.features.operators import Vocabulary
from ctrflow.features.operators.vocabulary import LEAD, OTHERS
from ctrflow.features.state import FittedFeatures, coder_stem
from ctrflow.wording import counted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EarlierFeatures:
    """The fitted features of the model that a retrain continues."""

    state: Path  # the folder of its FittedFeatures
    vocabulary_stats: Path  # the folder of its vocabulary statistics
    retrains: int  # how many retrains have led to that model, since the last training from scratch


def grow(
    planned: FittedFeatures, earlier: EarlierFeatures, partitions: Sequence[Path], state: Path, stats: Path
) -> FittedFeatures:
    """Returns the earlier model's features, with vocabularies that have taken in the new `partitions`.

    The vocabularies are written to the folder `state`, and their statistics to the folder `stats`. `planned`
    are the unfitted features of the current config, which give each vocabulary's `min_count` and `max_size`.
    """
    features = FittedFeatures.read(earlier.state)
    coders, admitted, evicted = list(features.coders), 0, 0
    for number, before in features.vocabularies:
        limits = planned.coders[number].model_dump(include={"min_count", "max_size"})
        recent = vocabulary_stats.count_values(features, number, partitions)
        size, new = _grow(number, before.model_copy(update=limits), earlier, recent, state, stats)
        coders[number] = before.model_copy(update={**limits, "size": size})
        admitted += new
        evicted += before.size + new - size
    log.info("%-9s %s admitted, %s evicted", "", counted(admitted, "id"), f"{evicted:,}")
    return features.model_copy(update={"coders": tuple(coders)})


def origins(stats: Path, features: FittedFeatures, coder: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns two [ids] arrays: the id that each id's value had before this retrain, and whether it is new.

    A new value had the id of an unknown bucket. `stats` is the folder to which `grow` wrote the statistics.
    """
    ids = np.arange(features.coders[coder].rows)
    if not (path := vocabulary_stats.origins_path(stats, coder)).exists():
        return ids, np.zeros(len(ids), bool)
    before, unknown = np.load(path), features.coders[coder].unknown
    return before, (ids >= unknown.stop) & (before < unknown.stop)


def _grow(
    coder: int, vocabulary: Vocabulary, earlier: EarlierFeatures, recent: pa.Table, state: Path, stats: Path
) -> tuple[int, int]:
    """Writes one grown vocabulary and its statistics. Returns its size, and how many of its values are new.

    `recent` has the counts of the new rows' values. Known values keep their order, and new values follow
    them.
    """
    index = KeyedTable(coder_stem(earlier.state, coder))
    now, size = earlier.retrains + 1, vocabulary.size
    rows = index.find(whole(recent[KEY]))
    is_known = rows != ABSENT
    newcomers = recent.filter(pa.array(~is_known))
    waiting = read_table(vocabulary_stats.waiting_path(earlier.vocabulary_stats, coder))
    totals, absent = _with_waiting(newcomers, waiting, now)
    # As in a fit from scratch, other columns count only for a value that the leading one never had.
    lead, others = totals[LEAD].to_numpy(), totals[OTHERS].to_numpy()
    count = np.where(lead > 0, lead, others)
    eligible = np.flatnonzero(count >= vocabulary.min_count)

    # The new rows' counts, in the leading column and in the others. The known values come first, and then the
    # eligible ones.
    recent_counts = np.zeros((2, size + len(eligible)), np.int64)
    for counts, name in zip(recent_counts, (LEAD, OTHERS), strict=True):
        counts[rows[is_known]] = recent[name].to_numpy()[is_known]
        counts[size:] = newcomers[name].to_numpy()[eligible]
    recent_counts[1, recent_counts[0] > 0] = 0
    total = np.concatenate(
        [index.table["count"].to_numpy() + recent_counts[:, :size].sum(axis=0), count[eligible]]
    )
    seen = np.zeros(len(total), np.int32)
    if earlier.retrains:
        seen[:size] = np.load(vocabulary_stats.seen_path(earlier.vocabulary_stats, coder))
    seen[recent_counts.any(axis=0)] = now
    kept = np.arange(len(total))
    if len(kept) > vocabulary.max_size:  # evict the values unseen for longest, and of those the rarest
        kept = np.sort(
            np.lexsort([-total, -recent_counts[1], -recent_counts[0], -seen])[: vocabulary.max_size]
        )

    values = pa.concat_arrays([whole(index.table[KEY]), whole(totals[KEY]).take(eligible)]).take(kept)
    write_keyed_table(coder_stem(state, coder), pa.table({KEY: values, "count": total[kept]}))
    np.save(vocabulary_stats.seen_path(stats, coder), seen[kept])
    before = vocabulary.ids(np.where(kept < size, kept, ABSENT), values)
    np.save(
        vocabulary_stats.origins_path(stats, coder),
        np.concatenate([np.arange(vocabulary.first_known), before]),
    )
    admitted = eligible[kept[kept >= size] - size]
    still_waits = np.ones(len(totals), bool)
    still_waits[admitted] = False
    vocabulary_stats.write_waiting(
        pa.concat_tables([totals.filter(pa.array(still_waits)), absent]), stats, coder
    )
    return len(kept), len(admitted)


def _with_waiting(newcomers: pa.Table, waiting: pa.Table, now: int) -> tuple[pa.Table, pa.Table]:
    """Returns the newcomers with their earlier counts added, and the waiting values that did not occur again.

    `newcomers` are the new rows' values that the vocabulary lacks. `now` is the number of this retrain.
    """
    indices = pc.index_in(newcomers[KEY], whole(waiting[KEY]))
    sums = {
        name: pc.add(newcomers[name], waiting[name].take(indices).fill_null(0)) for name in (LEAD, OTHERS)
    }
    totals = pa.table({KEY: newcomers[KEY], **sums, SEEN: np.full(len(newcomers), now, np.int32)})
    return totals, waiting.filter(pc.invert(pc.is_in(waiting[KEY], whole(newcomers[KEY]))))
