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
    """The champion that served last, with which a server starts when the registry cannot give it one."""

    FILE: ClassVar[str] = "last-good.json"

    name: str
    version: str
    bundle: str  # its digest, which is the name of its copy's folder


class BundleCopies:
    """The copies of one registered model's bundles, in a folder under CTRFLOW_HOME/serving.

    All servers of that model share the folder. Each holds a shared lock on the copies that it uses.
    """

    def __init__(self, model: Reference) -> None:
        registry = [os.environ.get(f"MLFLOW_{part}_URI") for part in ("TRACKING", "REGISTRY")]
        self._folder = home() / "serving" / digest([model, *registry])[:16]
        self._held: dict[Path, IO[bytes]] = {}

    def take(self, source: Path) -> Path:
        """Return the folder of a verified copy of the bundle `source`. A damaged one raises `InputError`."""

        def copy(draft: Path) -> None:
            shutil.copytree(source, draft, dirs_exist_ok=True)
            try:
                verify(draft)
            except InputError:
                verify(source)  # if the source is at fault, its error names a folder that the user can mend
                raise

        folder = self._hold(bundle_digest(source))
        if folder.exists() and not _is_whole(folder):
            shutil.rmtree(folder)
        publish(folder, copy)
        return folder

    def last_good(self) -> ModelVersion | None:
        """Return the champion that served last, if its copy is still whole."""
        try:
            note = LastGood.read(self._folder)
            if _is_whole(folder := self._hold(note.bundle)):
                return ModelVersion(name=note.name, version=note.version, folder=folder)
        except InputError as error:
            if isinstance(error, NewerFormatError):  # the registry may still have a version that we can serve
                log.warning("Warning: the version that served last cannot be used: %s", error)
        return None

    def keep_only(self, model_set: ModelSet) -> None:
        """Note the champion of `model_set` as the last good one, and delete copies that no server uses."""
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
        """Lock the copy with this digest against deletion, and return its folder, which may not exist yet."""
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
    except NewerFormatError:  # the copy is not damaged, and a newer server may be using it
        raise
    except InputError:
        return False
    return bundle_digest(folder) == folder.name
