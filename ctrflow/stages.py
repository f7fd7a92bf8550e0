"""Folders that are keyed by their inputs, and appear whole or not at all. Private.

Reuse, retries and crash safety all follow from this: a stage whose folder exists is finished.
"""

import hashlib
import logging
import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock
from pydantic_core import to_json

from ctrflow import __version__
from ctrflow.environment import home

log = logging.getLogger(__name__)


def digest(value: object) -> str:
    """The SHA-256 of records or plain data."""
    return hashlib.sha256(to_json(value)).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def run_stage(name: str, inputs: Sequence[object], build: Callable[[Path], None]) -> Path:
    """The folder of stage `name` for these inputs, filled by `build` unless it is already there.

    An earlier stage's folder counts by its name alone, so keys hold on any machine.
    """
    key = digest([__version__, *(item.name if isinstance(item, Path) else item for item in inputs)])
    folder = home() / "stages" / f"{name}-{key[:16]}"
    started = time.monotonic()
    if publish(folder, build):
        log.info("%-9s done in %.1f s", name, time.monotonic() - started)
    else:
        log.info("%-9s reused", name)
    return folder


def publish(folder: Path, build: Callable[[Path], None]) -> bool:
    """Build `folder` under another name, then rename it. False if it was there already."""
    if folder.exists():
        return False
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = folder.with_name(f".{folder.name}.draft")
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if folder.exists():
            return False
        shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
        draft.mkdir()
        try:
            build(draft)
            for path in [*draft.rglob("*"), draft]:
                _flush(path)
            draft.rename(folder)
            _flush(folder.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return True


def start_flushing(path: Path) -> None:
    """Have the system write a finished file out meanwhile, so that publishing has less to wait for."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:  # Linux starts writing dirty pages, and keeps them cached
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _flush(path: Path) -> None:
    """Without this, a power cut could keep the rename and lose the contents."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
