"""Finding the test rows that a model was neither trained nor tuned on.

`ctrflow.data.dedup.identity` decides when two rows are the same row.
"""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ctrflow.bundle.format.manifest import SEEN_ROWS, Manifest, bundle_digest
from ctrflow.data.dedup.identity import Identity
from ctrflow.data.incremental.ingest_log import Past
from ctrflow.data.splitting.assignment import PARTS, Part
from ctrflow.data.splitting.clocks import learnt_until, may_be_wrong, unit_changes
from ctrflow.data.splitting.stage import SplitSummary, read_part
from ctrflow.data.storage.spill import Spill
from ctrflow.data.values.columns import Column
from ctrflow.threads import in_threads

# A model may have memorised the label of a row that it saw at most this often. An equal test row may be a
# copy that the split could not tell from a chance repeat, so the gate leaves that test row out.
RARE = 3

Masks = Callable[[], Iterator[np.ndarray]]  # each call yields [rows] bool for each test partition


def record_seen_rows(
    split: Path, columns: Sequence[Column], bundle: Path, parent: Path | None = None
) -> None:
    """Writes the sorted hashes of the train and validation rows into a bundle that has no time column.

    With a time column nothing is written, since the manifest's `tuned_until` tells which rows the model saw.
    `parent` is the bundle that this one continues, whose rows count too.
    """
    if (data := SplitSummary.read(split)).time is not None:
        return
    inherited = np.load(parent / SEEN_ROWS, mmap_mode="r") if parent else np.empty(0, np.uint64)
    header = {
        "descr": "<u8",
        "fortran_order": False,
        "shape": (data.rows["train"] + data.rows["validation"] + len(inherited),),
    }
    identity = data.identity(columns)
    with _hashed(split, identity, "train", "validation") as spill, (bundle / SEEN_ROWS).open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for hashes, _ in spill.buckets():
            before, inherited = np.split(inherited, [np.searchsorted(inherited, hashes[-1], "right")])
            file.write(
                (np.sort(np.concatenate([before, hashes]), kind="stable") if len(before) else hashes).data
            )
        file.write(inherited.data)


def unseen_rows(
    bundle: Path, columns: Sequence[Column], split: Path, past: Callable[[], Past | None] = lambda: None
) -> Masks:
    """Returns the masks of the test rows in `split` that the bundle has not seen.

    `columns` are the raw columns of the bundle's features. `past` fetches the bundle's ingest log, which is
    needed only if a wrong clock may have set `tuned_until`.
    """
    data = Manifest.read(bundle).data
    if data.time is not None and data.tuned_until is not None:
        return _later_rows(data.time, data.tuned_until, split, past)
    return _other_rows(bundle, data.identity(columns), split)


def _later_rows(
    time: Column, tuned_until: float, split: Path, fetch_past: Callable[[], Past | None]
) -> Masks:
    """Finds the new rows by time. A row later than all that the model saw is new, whatever it holds."""
    newest = SplitSummary.read(split).tested_until or 0
    past = fetch_past() if may_be_wrong(tuned_until, newest) else None
    until = learnt_until(past, newest) if past else tuned_until
    horizon = -math.inf if until is None else until

    def masks() -> Iterator[np.ndarray]:
        for table in read_part(split, "test", keys=None if past else [time.key]):
            times = table[time.key].to_numpy()
            is_later = (times > horizon) & ~unit_changes(horizon, times)
            yield is_later & ~past.has_trained(table) if past else is_later

    return masks


def _other_rows(bundle: Path, identity: Identity, split: Path) -> Masks:
    """Finds the new rows by their hashes, for a bundle without a time column.

    Logs repeat common rows by nature, so repeats are counted. If the model saw a row n times, its first n
    occurrences in the data count as seen, and later ones as new. The label plays no part, so the choice of
    rows never depends on it.
    """
    data = SplitSummary.read(split)
    is_continued = data.continues == bundle_digest(bundle)  # the split leaves out its trained rows
    first = data.rows["train"] + data.rows["validation"]  # the position of the first test row
    bits = np.zeros(data.rows["test"] // 8 + 1, np.uint8)  # a bit for each test row, set if the row is new
    # A retrain's bundle has also seen the rows of the bundle that it continues, which are not in the data.
    is_same_split = Manifest.read(bundle).data == data
    with _hashed(split, identity, *PARTS) as spill:
        for hashes, positions in spill.buckets():
            seen, tested = np.load(bundle / SEEN_ROWS, mmap_mode="r"), np.flatnonzero(positions >= first)
            earlier = tested - np.searchsorted(hashes, hashes[tested])
            copies = np.searchsorted(seen, hashes[tested], "right") - np.searchsorted(seen, hashes[tested])
            is_further = (copies > RARE) & ((earlier >= copies) | is_continued | is_same_split)
            new = positions[tested[(copies == 0) | is_further]] - first
            np.bitwise_or.at(bits, new // 8, (1 << new % 8).astype(np.uint8))

    def masks() -> Iterator[np.ndarray]:
        start = 0
        for table in read_part(split, "test", keys=()):
            places = np.arange(start, start + len(table))
            start += len(table)
            yield bits[places // 8] >> places % 8 & 1 == 1

    return masks


@contextmanager
def _hashed(split: Path, identity: Identity, *parts: Part) -> Iterator[Spill]:
    """Yields a temporary spill of each row's hash, paired with the row's position in these parts."""
    # The hashes lie beside the stages, since the system's temporary folder may be held in memory.
    with tempfile.TemporaryDirectory(prefix=".hashes-", dir=split.parent) as scratch:
        spill, start = Spill(Path(scratch), sum(SplitSummary.read(split).rows.values())), 0
        for hashes in in_threads(identity.of, read_part(split, *parts)):
            spill.add(hashes, np.arange(start, start + len(hashes)))
            start += len(hashes)
        yield spill
