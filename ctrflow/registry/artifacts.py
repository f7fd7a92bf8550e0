"""The files of a registered version: in place if the artifact store is local, otherwise downloaded once."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from ctrflow.environment import home
from ctrflow.registry.client import MlflowClient
from ctrflow.stages import publish

MODEL, BUNDLE, HANDOVER = "model", "model/data/bundle", "handover"  # among a run's artifacts


def fetch(
    client: MlflowClient, version: Any, path: str, digest: str, check: Callable[[Path], object]
) -> Path:
    """A download is kept under its `digest`, once `check` has not raised."""
    uri = f"{version.source.removesuffix(MODEL)}{path}"
    if (parts := urlparse(uri)).scheme in ("", "file"):
        return Path(url2pathname(parts.path) if parts.scheme else uri)
    download, name = home() / "downloads" / digest, Path(path).name

    def build(draft: Path) -> None:
        # Stores differ in how much of the path they repeat under the destination.
        check(Path(client.download_artifacts(version.run_id, path, str(draft))).rename(draft / name))

    if not publish(download, build):
        os.utime(download)  # cleaning goes by when it was last used
    return download / name
