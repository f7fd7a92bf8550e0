"""Saving an experiment as a bundle folder that also holds the config which trains it again."""

import io
import logging
import tempfile
from pathlib import Path

from ruamel.yaml import YAML

from ctrflow.bundle.format.copies import copy_folder
from ctrflow.bundle.format.manifest import Manifest, verify
from ctrflow.data.sources.config_paths import with_paths
from ctrflow.data.sources.urls import is_url, without_secrets
from ctrflow.errors import InputError
from ctrflow.experiments.recipe import Recipe

log = logging.getLogger(__name__)

CONFIG = "config.yaml"
_HEADING = (
    "# This config trained the model in this folder. `ctrflow run` trains it again, and registers it.\n"
)


def require_free(folder: Path) -> None:
    """Raises InputError unless `folder` is new or empty."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} exists, and is not an empty folder. Delete it, or choose another.")


def save_model(bundle: Path, recipe: Recipe, folder: Path) -> Path:
    """Copies a bundle to `folder`, with its config and a custom model's code, all or nothing.

    A folder that already holds all this is left as it is, so that a notebook's cell can run again.
    """
    folder = folder.expanduser().resolve()
    files = {Path(CONFIG): _config_text(recipe).encode(), **recipe.sources}
    expected = {**files, Path(Manifest.FILE): (bundle / Manifest.FILE).read_bytes()}
    if all(
        (folder / name).is_file() and (folder / name).read_bytes() == data for name, data in expected.items()
    ):
        verify(folder)
        return folder
    require_free(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
        copy_folder(bundle, draft := Path(scratch, "model"))
        for name, data in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(data)
        draft.rename(folder)
    return folder


def _config_text(recipe: Recipe) -> str:
    """Returns the config as YAML. A model's folder gets passed around, so URLs lose their secrets.

    A database's URL stays as it is, since a config in which that holds a secret is refused.
    """
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]  # the columns' order counts
    yaml.width = 4096
    yaml.dump(with_paths(recipe.fields, _without_secrets, in_databases=False), text)
    return _HEADING + text.getvalue()


def _without_secrets(path: str) -> str:
    if not is_url(path) or (shown := without_secrets(path)) == path:
        return path
    log.warning("Warning: %s names %s without its login and its query, which may be secret.", CONFIG, shown)
    return shown
