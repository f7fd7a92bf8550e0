"""Saving an experiment as a bundle folder that also holds the config which trains it again."""

import io
import shutil
import tempfile
from pathlib import Path

from ruamel.yaml import YAML

from ctrflow.bundle.format.copies import copy_folder
from ctrflow.bundle.format.manifest import Manifest, bundle_digest, verify
from ctrflow.data.sources.config_paths import with_paths
from ctrflow.data.sources.urls import without_secrets
from ctrflow.errors import InputError
from ctrflow.experiments.recipe import FRAME_FILE, Recipe
from ctrflow.training.custom.importing import own_sources

CONFIG = "config.yaml"
_HEADING = (
    "# This config trained the model in this folder. `ctrflow run` trains it again, and registers it.\n"
)
_ABOUT_FRAMES = f"# A path that ends in {FRAME_FILE} is a copy of a frame, which `ctrflow clean` deletes.\n"


def refuse_other_files(folder: Path) -> None:
    """Raises InputError if `folder` holds anything but a saved model, so that no training is spent on it."""
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not (is_free or (folder / Manifest.FILE).is_file()):
        raise InputError(f"{folder} exists, and is not an empty folder. Choose another.")


def save_model(bundle: Path, recipe: Recipe, folder: Path) -> Path:
    """Copies a bundle to `folder`, with its config and a custom model's code, all or nothing."""
    folder = folder.expanduser().resolve()
    refuse_other_files(folder)
    if (folder / Manifest.FILE).is_file():
        if bundle_digest(folder) != bundle_digest(bundle):
            raise InputError(f"{folder} holds another model. Delete that folder, or choose another.")
        verify(folder)
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
        copy_folder(bundle, draft := Path(scratch, "model"))
        (draft / CONFIG).write_text(_config_text(recipe), encoding="utf-8")
        model = recipe.config.model
        for source in own_sources(model.type, recipe.base) if model.is_custom else ():
            (target := draft / source.relative_to(recipe.base)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        draft.rename(folder)
    return folder


def _config_text(recipe: Recipe) -> str:
    """Returns the config as YAML. A model's folder gets passed around, so URLs lose their secrets."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]  # the columns' order counts
    yaml.width = 4096
    yaml.dump(with_paths(recipe.fields, _without_secrets), text)
    return _HEADING + _ABOUT_FRAMES * (FRAME_FILE in text.getvalue()) + text.getvalue()


def _without_secrets(path: str) -> str:
    return path if "${" in path else without_secrets(path)  # a database's password is only named there
