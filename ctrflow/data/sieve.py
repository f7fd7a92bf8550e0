"""Taking the rows that a model was trained on out of one reading of today's files.

A file is compared with its own entry, and with that of a file which it has overwritten. It is also compared
on suspicion with other displaced files, which it may hold compressed, merged or appended to. But rows can be
equal by chance, so a suspicion stands only if nearly all of that file's rows turn up.
"""

import logging
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.data.ledger import Entry, Past, Repeats
from ctrflow.data.locations import tell_once

log = logging.getLogger(__name__)

NEARLY_ALL = 0.9
MIN_DISTINCT = 0.5  # the rows of a file that keeps repeating itself would turn up in any other


class Sieve:
    """Equal rows cannot be told apart, so they are counted: if n copies were trained on, the first n that
    come are those.
    """

    def __init__(self, past: Past, cleared: Collection[str] = ()) -> None:
        """`cleared` are the keys of entries that are under no suspicion."""
        self._past, self._cleared = past, cleared
        self._met: dict[str, np.ndarray] = {}  # for each entry: at the first of equal hashes, how many came
        self._suspected: set[str] = set()
        self._taken: dict[str, tuple[Entry, list[np.ndarray]]] = {}  # from each file
        self.rows = 0

    def untrained(self, key: str, place: str, rows: pa.Table) -> np.ndarray:
        """A mask of the next rows of this file."""
        kept, ledger = np.ones(len(rows), bool), self._past.ledger
        times = rows[ledger.time.key].to_numpy() if ledger.time else np.zeros(len(rows))
        if not (candidates := list(self._candidates(key, place, times.min(), times.max()))):
            return kept
        hashes = ledger.identify(rows)
        for entry, is_sure in candidates:
            if entry.start is not None:
                left = np.flatnonzero(kept)
                claimed = left[self._claim(entry, hashes[left])]
                kept[claimed] = False
                if len(claimed) and not is_sure:
                    self._suspected.add(entry.key)
            elif is_sure:
                first, last = entry.times or (0, 0)
                kept &= (times < first) | (times > last)
                which = "Those in its earlier span of time" if entry.times else "All"
                tell_once(
                    f"{place} has changed, and is too old for its rows to be told apart. {which} are left out"
                )
            elif not entry.is_gone and entry.times:
                tell_once(f"{place} may repeat rows of {entry.place}, which is too old to be compared with")
        if not kept.all():
            entry, pieces = self._taken.get(key) or (Entry(key=key, place=place, trained=0, held_out=0), [])
            self._taken[key] = entry.spanning(rows.filter(~kept), ledger.time), [*pieces, hashes[~kept]]
            self.rows += int((~kept).sum())
        return kept

    def mistaken(self) -> set[str]:
        """The entries that were suspected wrongly. If there are any, read again with those cleared."""
        return {
            key
            for key in self._suspected
            if self._share(self._past.entries[key]) < NEARLY_ALL
            or np.count_nonzero(self._met[key]) < MIN_DISTINCT * self._met[key].sum()
        }

    def carried(self, keys: Collection[str]) -> int:
        """About how many of the rows that passed were held out last time, and so are no news."""
        replaced = (entry for entry in self._gone() if not entry.is_gone and self._share(entry))
        again = (self._past.entries[key] for key in keys if key in self._past.entries)
        return sum(entry.held_out for entry in (*again, *replaced))

    def warn_of_losses(self) -> None:
        places = {*self._past.present.values(), *self._past.unfinished}
        for entry in self._gone():
            if entry.held_out and not (entry.is_gone or entry.place in places or self._share(entry)):
                log.warning(
                    "Warning: %s is gone, with %s rows not yet trained on.",
                    entry.place,
                    f"{entry.held_out:,}",
                )

    def write(self, folder: Path) -> None:
        files = {}
        for key, (entry, pieces) in self._taken.items():
            np.save(folder / f"{key}.npy", hashes := np.concatenate(pieces))
            files[key] = entry.model_copy(update={"trained": len(hashes)})
        Repeats(files=files, absorbed=tuple(e.key for e in self._gone() if self._share(e) == 1)).write(folder)

    def _gone(self) -> Iterator[Entry]:
        return (entry for entry in self._past.displaced if entry.key not in self._past.present)

    def _share(self, entry: Entry) -> float:
        """Of its trained rows, that have come."""
        return int(self._met[entry.key].sum()) / entry.trained if entry.key in self._met else 0

    def _candidates(self, key: str, place: str, first: float, last: float) -> Iterator[tuple[Entry, bool]]:
        """Each with whether it is more than a suspicion, those first."""
        own = self._past.entries.get(key)
        if own and own.trained:
            yield own, True
        near = [
            e
            for e in self._past.displaced
            if e.trained and (not e.times or (e.times[0] <= last and first <= e.times[1]))
        ]
        overwritten = [e for e in near if e.place == place and e.key not in self._past.present]
        yield from ((entry, True) for entry in reversed(overwritten))
        # A known file holds what its entry says, unless it was gone while another grew from it.
        for entry in near if not own or own.is_gone else ():
            if (
                entry not in overwritten
                and entry.key not in self._cleared
                and (entry.times or not entry.is_gone)
            ):
                yield entry, False

    def _claim(self, entry: Entry, hashes: np.ndarray) -> np.ndarray:
        """The positions of those that the entry was trained on."""
        known, order = self._past.hashes(entry), np.argsort(hashes, kind="stable")
        if entry.key not in self._met:
            self._met[entry.key] = np.zeros(len(known) + 1, np.uint32)
        met, hashes = self._met[entry.key], hashes[order]
        first = np.searchsorted(known, hashes)
        earlier = np.arange(len(hashes)) - np.searchsorted(hashes, hashes) + met[first]
        is_trained = earlier < np.searchsorted(known, hashes, "right") - first
        np.add.at(met, first[is_trained], 1)
        return order[is_trained]
