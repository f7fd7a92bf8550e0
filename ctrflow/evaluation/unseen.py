"""Which test rows a model was neither trained nor tuned on."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ctrflow.bundle.manifest import SEEN_ROWS, Manifest, bundle_digest
from ctrflow.data.columns import Column
from ctrflow.data.identity import row_hashes
from ctrflow.data.parts import PARTS, Part, unit_changes
from ctrflow.data.side_tables import own_columns
from ctrflow.data.spill import Spill
from ctrflow.data.split import SplitSummary, read_part


def record_seen_rows(
    split: Path, columns: Sequence[Column], bundle: Path, parent: Path | None = None
) -> None:
    """With a time column, the manifest's `tuned_until` says it all. Without one, keep a hash of each row.

    It takes a side table's key for its values, which change whenever the table is refreshed. `parent` is
    the bundle that this one continues, whose rows count too.
    """
    if (data := SplitSummary.read(split)).time is not None:
        return
    columns = own_columns(columns, data.side_tables)
    inherited = np.load(parent / SEEN_ROWS, mmap_mode="r") if parent else np.empty(0, np.uint64)
    header = {
        "descr": "<u8",
        "fortran_order": False,
        "shape": (data.rows["train"] + data.rows["validation"] + len(inherited),),
    }
    with _hashed(split, columns, "train", "validation") as spill, (bundle / SEEN_ROWS).open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for hashes, _ in spill.buckets():
            before, inherited = np.split(inherited, [np.searchsorted(inherited, hashes[-1], "right")])
            file.write(
                (np.sort(np.concatenate([before, hashes]), kind="stable") if len(before) else hashes).data
            )
        file.write(inherited.data)


def unseen_rows(bundle: Path, columns: Sequence[Column], split: Path) -> Callable[[], Iterator[np.ndarray]]:
    """Gives a mask for each test partition of `split`. `columns` are those of the bundle's features."""
    data = Manifest.read(bundle).data
    if (time := data.time) is not None and (until := data.tuned_until) is not None:

        def by_time() -> Iterator[np.ndarray]:
            for table in read_part(split, "test"):
                times = table[time.key].to_numpy()
                yield (times > until) & ~unit_changes(until, times)

        return by_time

    if SplitSummary.read(split).continues == bundle_digest(bundle):  # its rows are left out, or come first
        return lambda: (np.ones(len(table), bool) for table in read_part(split, "test"))

    # Logs repeat rows, and equal rows cannot be told apart, so they are counted: if the model saw
    # n copies, the first n copies in the data are those, and later ones are new. The label is not
    # hashed, so that which rows remain never depends on their outcome.
    rows = SplitSummary.read(split).rows
    first, bits = rows["train"] + rows["validation"], np.zeros(rows["test"] // 8 + 1, np.uint8)
    with _hashed(split, own_columns(columns, data.side_tables), *PARTS) as spill:
        for hashes, positions in spill.buckets():
            seen, tested = np.load(bundle / SEEN_ROWS, mmap_mode="r"), np.flatnonzero(positions >= first)
            earlier = tested - np.searchsorted(hashes, hashes[tested])
            copies = np.searchsorted(seen, hashes[tested], "right") - np.searchsorted(seen, hashes[tested])
            new = positions[tested[earlier >= copies]] - first
            np.bitwise_or.at(bits, new // 8, (1 << new % 8).astype(np.uint8))

    def by_hash() -> Iterator[np.ndarray]:
        start = 0
        for table in read_part(split, "test"):
            places = np.arange(start, start := start + len(table))
            yield bits[places // 8] >> places % 8 & 1 == 1

    return by_hash


@contextmanager
def _hashed(split: Path, columns: Sequence[Column], *parts: Part) -> Iterator[Spill]:
    # Beside the stages, since the system's temporary folder may be held in memory.
    with tempfile.TemporaryDirectory(prefix=".hashes-", dir=split.parent) as scratch:
        spill, start = Spill(Path(scratch), sum(SplitSummary.read(split).rows.values())), 0
        for table in read_part(split, *parts):
            spill.add(row_hashes(table, columns), np.arange(start, start := start + len(table)))
        yield spill
