"""Hashing the files of a bundle or a handover, without reading an unchanged large file again and again.

A run opens one bundle in stage after stage. So this process remembers a large file's digest, for as long as
the file keeps its inode, its size and its times. A write sets the change time, and `utime` cannot undo it.
Only a writer that already had the file mapped into memory can go unseen, and ctrflow maps bundles read-only.
"""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ctrflow.bundle.format.copies import largest_first
from ctrflow.stages import file_digest
from ctrflow.threads import in_threads

MIN_BYTES = 1 << 20  # a smaller file is always read
REMEMBERED_SECONDS = 600  # a failing disk changes no time, so a process that lives long reads the file again
# Two writes within one tick of a file system's clock get the same time, so a file that is younger than a tick
# is not remembered. These are safe ticks in nanoseconds, for times with and without fractions of a second.
_FINE_TICK, _COARSE_TICK = 50_000_000, 2_000_000_000


class _Stamp(NamedTuple):
    """What tells a file from another, and from itself after a write."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: Path) -> "_Stamp":
        found = path.stat()
        return cls(found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


_known: dict[_Stamp, tuple[str, float]] = {}  # each digest, and the Unix time at which the file was read


def file_digests(files: Iterable[Path]) -> dict[Path, str]:
    """Returns the SHA-256 of each file. The files are read on all cores."""
    ordered = largest_first(files)
    return dict(zip(ordered, in_threads(_digest, ordered), strict=True))


def _digest(path: Path) -> str:
    now, stamp = time.time(), _Stamp.of(path)
    if (known := _known.get(stamp)) and 0 <= now - known[1] < REMEMBERED_SECONDS:
        return known[0]
    found = file_digest(path)
    is_settled = now * 1e9 - stamp.changed > (_FINE_TICK if stamp.changed % 10**9 else _COARSE_TICK)
    if stamp.size >= MIN_BYTES and is_settled and _Stamp.of(path) == stamp:
        _known[stamp] = found, now
    return found
