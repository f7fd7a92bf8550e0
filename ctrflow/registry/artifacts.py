"""Finding a registered version's files. They are read in place if local, and otherwise downloaded once."""

import fcntl
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from ctrflow.environment import home
from ctrflow.registry.client import MlflowClient, explaining_errors
from ctrflow.registry.entries import artifact_uri
from ctrflow.registry.relocation import local_path
from ctrflow.stages import digest as digest_of
from ctrflow.stages import discard, publish, using_stages

KEPT_DOWNLOADS = 3  # for each model: enough for a champion, a challenger and the target of a rollback
_IN_USE = ".in-use"  # a file in each download, on which its users hold a shared lock

# For each model, the open lock files of the downloads that this process asked for last, oldest first.
_held: defaultdict[str, dict[Path, IO[bytes]]] = defaultdict(dict)
_holding = threading.Lock()


def artifact_store(client: MlflowClient, uri: str) -> Any:
    """Open MLflow's repository of the artifacts at `uri`.

    This is the one use of `mlflow.store`, which MLflow does not document. Its client cannot do the job. The
    client deletes no artifacts, and it caches a repository for each run id. A copy of a home has the same
    ids, so in a process that has used both homes, the client would write to the wrong home.
    """
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(uri, client.tracking_uri)


def fetch(
    client: MlflowClient, version: Any, path: str, digest: str, check: Callable[[Path], object]
) -> Path:
    """Return a local folder that holds `path` among the artifacts of `version`, which is MLflow's record.

    A download is kept under its `digest`, once `check` has not raised. Each call also deletes the
    model's downloads that are no longer used, so a server needs no cleaning.
    """
    if local := local_path(artifact_uri(version, path)):
        return local
    model = digest_of(version.name)[:12]
    download, name = home() / "downloads" / f"{model}-{digest}", Path(path).name

    def build(draft: Path) -> None:
        with explaining_errors():  # a server logs this error while it is still connected
            files = Path(client.download_artifacts(version.run_id, path, str(draft)))
        check(files.rename(draft / name))  # stores differ in how much of the path they repeat

    if not publish(download, build):
        os.utime(download)  # cleaning goes by the time of last use
    _hold(model, download)
    with suppress(FileNotFoundError):  # another process is deleting downloads too
        _delete_unused(model)
    return download / name


def _hold(model: str, download: Path) -> None:
    """Keep other processes from deleting the download, until this one has fetched three newer ones."""
    lock = (download / _IN_USE).open("ab")
    fcntl.flock(lock, fcntl.LOCK_SH)
    with _holding:
        held = _held[model]
        if earlier := held.pop(download, None):
            earlier.close()
        held[download] = lock
        if len(held) > KEPT_DOWNLOADS:
            held.pop(next(iter(held))).close()


def _delete_unused(model: str) -> None:
    """Delete all but the model's newest downloads, unless a process holds them or a run is under way."""
    # 0.1.0 did not put the model in the name, and nothing reads those downloads any more.
    ours = [*(folder := home() / "downloads").glob(f"{model}-*"), *folder.glob("[0-9a-f]" * 64)]
    ours.sort(key=lambda download: download.stat().st_mtime_ns)
    for download in ours[:-KEPT_DOWNLOADS]:
        with (download / _IN_USE).open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            with using_stages(alone=True) as is_alone:
                if not is_alone:  # a run may read its parent's files hours after it asked for them
                    return
                discard(download)
                download.with_name(f".{download.name}.lock").unlink(missing_ok=True)
