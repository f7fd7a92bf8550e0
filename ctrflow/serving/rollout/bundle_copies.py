"""The server's own verified copies of registered bundles, and its note of the last one that served well.

Workers map these files, so nothing that happens to the registry or its store can change what they read.
"""

import fcntl
import logging
import os
import shutil
from pathlib import Path
from typing import IO, ClassVar

from ctrflow.bundle.format.manifest import bundle_digest, verify
from ctrflow.environment import home
from ctrflow.errors import InputError, NewerFormatError
from ctrflow.records import StoredRecord
from ctrflow.registry.reference import Reference
from ctrflow.serving.runtime.commands import ModelSet, ModelVersion
from ctrflow.stages import digest, publish

log = logging.getLogger(__name__)


class LastGood(StoredRecord):
    FILE: ClassVar[str] = "last-good.json"

    name: str
    version: str
    bundle: str


class BundleCopies:
    """Servers of one model share the folder. Each holds a shared lock on the copies that it uses."""

    def __init__(self, model: Reference) -> None:
        registry = [os.environ.get(f"MLFLOW_{part}_URI") for part in ("TRACKING", "REGISTRY")]
        self._folder = home() / "serving" / digest([model, *registry])[:16]
        self._held: dict[Path, IO[bytes]] = {}

    def take(self, source: Path) -> Path:
        def copy(draft: Path) -> None:
            shutil.copytree(source, draft, dirs_exist_ok=True)
            try:
                verify(draft)
            except InputError as error:
                raise InputError(str(error).replace(str(draft), str(source))) from None

        folder = self._hold(bundle_digest(source))
        if folder.exists() and not _is_whole(folder):
            shutil.rmtree(folder)
        publish(folder, copy)
        return folder

    def last_good(self) -> ModelVersion | None:
        try:
            note = LastGood.read(self._folder)
            if _is_whole(folder := self._hold(note.bundle)):
                return ModelVersion(name=note.name, version=note.version, folder=folder)
        except InputError as error:
            if isinstance(error, NewerFormatError):  # the registry may still have a version that we can serve
                log.warning("Warning: the version that served last cannot be used: %s", error)
        return None

    def keep_only(self, model_set: ModelSet) -> None:
        """Notes its champion as the last good one, and deletes the copies that no server uses."""
        name, version, folder = model_set.champion.name, model_set.champion.version, model_set.champion.folder
        (draft := self._folder / f".note-{os.getpid()}").mkdir(exist_ok=True)
        LastGood(name=name, version=version, bundle=folder.name).write(draft)
        with (draft / LastGood.FILE).open() as note:
            os.fsync(note.fileno())
        (draft / LastGood.FILE).replace(self._folder / LastGood.FILE)
        draft.rmdir()
        for unused in self._held.keys() - {folder, model_set.challenger and model_set.challenger.folder}:
            self._held.pop(unused).close()
        for copy in [path for path in self._folder.glob("[!.]*") if path.is_dir()]:
            with _lock_file(copy) as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                shutil.rmtree(copy, ignore_errors=True)

    def _hold(self, bundle: str) -> Path:
        if (folder := self._folder / bundle) not in self._held:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._held[folder] = _lock_file(folder)
            fcntl.flock(self._held[folder], fcntl.LOCK_SH)
        return folder


def _lock_file(copy: Path) -> IO[bytes]:
    return copy.with_name(f".{copy.name}.use").open("ab")


def _is_whole(folder: Path) -> bool:
    try:
        verify(folder)
    except NewerFormatError:  # it is not damaged, and a newer server may be using it
        raise
    except InputError:
        return False
    return bundle_digest(folder) == folder.name
