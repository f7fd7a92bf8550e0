"""Folders that are keyed by their inputs, and appear whole or not at all. Private.

Reuse, retries and crash safety all follow from this: a stage whose folder exists is finished.
"""

import fcntl
import hashlib
import logging
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import BaseModel
from pydantic_core import to_json

from ctrflow.environment import home
from ctrflow.records import changed_fields

log = logging.getLogger(__name__)

# This number is a part of every key. Raise it when a release corrects what a stage makes of the same inputs,
# or changes a setting's default. Other releases go on with the stages and the checkpoints of the one before.
GENERATION = 2


def digest(value: object) -> str:
    """The SHA-256 of records or plain data."""
    return hashlib.sha256(to_json(value)).hexdigest()


def settings_digest(value: object) -> str:
    """The SHA-256 of settings, in which a field that has its default counts as absent.

    So a release can add a config key, or reorder keys, without changing any user's digest.
    """
    return digest(_without_defaults(value))


def _without_defaults(value: Any) -> Any:
    if isinstance(value, BaseModel):
        kept = {name: getattr(value, name) for name in sorted(changed_fields(value))}
        return _without_defaults(kept | (value.model_extra or {}))
    if isinstance(value, dict):
        return {key: _without_defaults(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_defaults(item) for item in value]
    return value


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def run_stage(name: str, inputs: Sequence[object], build: Callable[[Path], None]) -> Path:
    """The folder of stage `name` for these inputs, filled by `build` unless it is already there.

    An earlier stage's folder counts by its name alone, so keys hold on any machine. Give settings as records
    and not as their dumps, so that `settings_digest` can leave out their defaults.
    """
    key = settings_digest([GENERATION, *(item.name if isinstance(item, Path) else item for item in inputs)])
    folder = home() / "stages" / f"{name}-{key[:16]}"
    started = time.monotonic()
    if publish(folder, build):
        log.info("%-9s done in %.1f s", name, time.monotonic() - started)
    else:
        with suppress(OSError):
            os.utime(folder)  # cleaning goes by when it was last used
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
                flush(path)
            draft.rename(folder)
            flush(folder.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return True


@contextmanager
def using_stages(alone: bool = False) -> Iterator[bool]:
    """Any number of runs may use the stages at once. To delete some, be `alone`: that yields False if a run
    is under way, and otherwise holds new ones back.
    """
    home().mkdir(parents=True, exist_ok=True)
    with (home() / ".stages.lock").open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
        except BlockingIOError:
            is_held = False
        else:
            is_held = True
        yield is_held


def discard(path: Path) -> None:
    """A folder loses its name first, so that one which is half deleted never counts as finished."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(path.with_name(f".{uuid.uuid4().hex}.discarded")))
    else:
        path.unlink(missing_ok=True)


def link(source: str | Path, target: str | Path) -> None:
    """A stage's files never change, so two stages can share one."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def start_flushing(path: Path) -> None:
    """Have the system write a finished file out meanwhile, so that publishing has less to wait for."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:  # Linux starts writing dirty pages, and keeps them cached
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def flush(path: Path) -> None:
    """Without this, a power cut could keep the rename and lose the contents."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
