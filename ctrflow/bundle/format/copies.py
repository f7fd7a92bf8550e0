"""Copying a bundle's large files quickly."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from ctrflow.stages import start_flushing
from ctrflow.threads import in_threads

_BLOCK = 4 << 20  # bytes, a multiple of a huge page


def copy_file(source: Path, target: Path) -> None:
    """Copies a file's bytes, in blocks so large that Linux can cache the copy in huge pages.

    `shutil.copyfile` leaves small pages, which `ctrflow.memory_maps.mapped` would have to copy once more.
    """
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, _BLOCK)
    start_flushing(target)


def copy_folder(source: Path, target: Path) -> None:
    """Copies a folder's files into `target`, on all cores. Missing folders are created."""

    def copy(file: Path) -> None:
        (copied := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        copy_file(file, copied)

    list(in_threads(copy, largest_first(path for path in source.rglob("*") if path.is_file())))


def largest_first(files: Iterable[Path]) -> list[Path]:
    """Returns the files in the order that keeps all the threads of `in_threads` busy."""
    return sorted(files, key=lambda file: file.stat().st_size, reverse=True)
