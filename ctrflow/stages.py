"""Stage folders, which are named by their inputs and appear whole or not at all. This module is private.

Reuse, retries and crash safety all follow from one rule: a stage whose folder exists is finished.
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
from ctrflow.threads import for_each

log = logging.getLogger(__name__)

# This number is a part of every key. Raise it when a release corrects what a stage makes of the same inputs,
# or changes a setting's default. Any other release reuses the stages and checkpoints of the one before.
GENERATION = 3


def digest(value: object) -> str:
    """Returns the SHA-256 of records or plain data, in hexadecimal."""
    return hashlib.sha256(to_json(value)).hexdigest()


def settings_digest(value: object) -> str:
    """Returns the SHA-256 of settings, in which a field that has its default counts as absent.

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
    """Returns the SHA-256 of a file's bytes, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def run_stage(name: str, inputs: Sequence[object], build: Callable[[Path], None]) -> Path:
    """Returns the folder of the stage `name` for these inputs. If it is missing, `build` fills it first.

    Among the inputs, an earlier stage's folder counts by its name alone, so keys hold on any machine. Give
    settings as records and not as their dumps, so that `settings_digest` can leave out their defaults.
    """
    key = settings_digest([GENERATION, *(item.name if isinstance(item, Path) else item for item in inputs)])
    folder = home() / "stages" / f"{name}-{key[:16]}"
    started = time.monotonic()
    if publish(folder, build):
        log.info("%-9s done in %.1f s", name, time.monotonic() - started)
    else:
        with suppress(OSError):
            os.utime(folder)  # the clean flow takes this for the time of the last use
        log.info("%-9s reused", name)
    return folder


def publish(folder: Path, build: Callable[[Path], None]) -> bool:
    """Has `build` fill a draft, and renames the draft to `folder`. Returns False if `folder` exists."""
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
            for_each(flush, [*draft.rglob("*"), draft])
            draft.rename(folder)
            flush(folder.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return True


@contextmanager
def using_stages(alone: bool = False) -> Iterator[bool]:
    """Holds the lock on the stages during the block, and yields whether the lock was taken.

    Any number of runs may share the lock. To delete stages, pass `alone`: that yields False if a run is under
    way, and otherwise makes new runs wait.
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
    """Deletes a file or a folder. A folder is renamed first, so that a half-deleted stage is never reused."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(path.with_name(f".{uuid.uuid4().hex}.discarded")))
    else:
        path.unlink(missing_ok=True)


def link(source: str | Path, target: str | Path) -> None:
    """Hard-links a file, or copies it where that fails. A stage's files never change, so stages can share
    them.
    """
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def start_flushing(path: Path) -> None:
    """Asks the system to start writing a finished file to disk, so that `publish` has less to wait for."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:  # Linux starts writing dirty pages, and keeps them cached
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def flush(path: Path) -> None:
    """Syncs a file or folder to disk. Otherwise a power cut could keep a rename and lose the data."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
