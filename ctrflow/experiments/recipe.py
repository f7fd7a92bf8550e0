"""Turning what a user gives `ctrflow.fit` into a whole config, which can be saved and run again."""

import logging
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any, get_args

import pyarrow.parquet as pq
from pydantic import ValidationError

from ctrflow.config.data import DataConfig, FileFormat
from ctrflow.config.features import RoleName
from ctrflow.config.loading import check_config, explain, read_fields
from ctrflow.config.location import Location
from ctrflow.config.schema import Config
from ctrflow.data.frames import as_table, is_frame
from ctrflow.data.inference.draft import make_draft
from ctrflow.data.readers.frames import is_pandas
from ctrflow.data.sources.config_paths import with_absolute_paths
from ctrflow.environment import home
from ctrflow.errors import InputError, quote
from ctrflow.stages import file_digest, publish
from ctrflow.training.custom.importing import own_sources

log = logging.getLogger(__name__)

DEFAULT_NAME = "experiment"
FRAME_FILE = "data-frame.parquet"
_OF_PANDAS = "-pandas"  # ends the name of the folder that holds a pandas frame
_LIVE_KINDS = ("counters", "histories")

ConfigLike = Mapping[str, Any] | str | PathLike[str]


@dataclass(frozen=True)
class Recipe:
    """An experiment's whole config, and the code that it names."""

    fields: dict[str, Any]  # the config as plain data, in which every local path is absolute
    config: Config  # the same, checked
    base: Path  # the folder in which a custom model's code is found
    sources: dict[Path, bytes]  # that code as it was before training, by each file's path within `base`

    @property
    def is_from_pandas(self) -> bool:
        """Whether the logs were given as a pandas frame, here or to the experiment whose config this is."""
        return (self.config.data.path or "").endswith(f"{_OF_PANDAS}/{FRAME_FILE}")


def make_recipe(config: ConfigLike, data: Any = None) -> Recipe:
    """Returns the recipe for the arguments of `ctrflow.fit`. Call it while holding `using_stages`."""
    if isinstance(config, Mapping):
        fields, base, source = _plain(config), Path.cwd(), "The config"
    elif isinstance(config, str | PathLike):
        fields, base, source = read_fields(Path(config)), Path(config).absolute().parent, fspath(config)
    else:
        raise InputError(
            f"The config has the type {type(config).__name__}.",
            'Give the path of a YAML file, or a dict as in fit({"data": {"label": "clicked"}}, data=frame).',
        )
    fields = with_absolute_paths({"name": DEFAULT_NAME, **fields}, base)
    if data is not None and isinstance(section := fields.get("data") or {}, dict):
        replaced = {*Location.model_fields, *(FileFormat.model_fields if is_frame(data) else ())}
        kept = {key: value for key, value in section.items() if key not in replaced}
        fields = with_absolute_paths(fields | {"data": {"path": _path_of(data), **kept}}, Path.cwd())
    features = fields.get("features") or {}
    if isinstance(features, dict) and not _lists_features(features):
        fields = _with_drafted_roles(fields, source)
    checked = check_config(fields, source)
    files = own_sources(checked.model.type, base) if checked.model.is_custom else []
    return Recipe(fields, checked, base, {file.relative_to(base): file.read_bytes() for file in files})


def _lists_features(features: dict[str, Any]) -> bool:
    live = features.get("live")
    has_live = isinstance(live, dict) and any(map(live.get, _LIVE_KINDS))
    return has_live or any(map(features.get, get_args(RoleName)))


def _merged(guessed: Any, written: Any) -> Any:
    """Merges two configs key by key. Where both have a value, the one that the user has written wins."""
    if not (isinstance(guessed, dict) and isinstance(written, dict)):
        return written
    return guessed | {key: _merged(guessed.get(key), value) for key, value in written.items()}


def _plain(value: Any) -> Any:
    """Returns a copy that YAML can hold. A frame is written to a file, and its path takes its place."""
    if is_frame(value) or isinstance(value, PathLike):
        return _path_of(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(inner) for key, inner in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's values, and a frame's `columns`
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _path_of(data: Any) -> str:
    """Returns the path of the data. A frame is first written to a file, so that it is read as any file is.

    Saved configs name that file, and nothing could make it again, so it lies outside the stages.
    """
    if isinstance(data, str | PathLike):
        return str(fspath(data))
    if not is_frame(data):
        raise InputError(
            f"The data has the type {type(data).__name__}.",
            "Give a pandas, Polars or Arrow frame that is not lazy, or the path of a file, folder or glob.",
        )
    with tempfile.TemporaryDirectory(prefix=".upload-", dir=home()) as scratch:
        pq.write_table(as_table(data), file := Path(scratch, FRAME_FILE))

        def build(folder: Path) -> None:
            file.rename(folder / FRAME_FILE)

        folder = home() / "frames" / (file_digest(file)[:16] + (_OF_PANDAS if is_pandas(data) else ""))
        publish(folder, build)
        return str(folder / FRAME_FILE)


def _with_drafted_roles(fields: dict[str, Any], source: str) -> dict[str, Any]:
    """Fills in what `ctrflow init` would write. Every key that the user has set keeps its value."""
    try:
        data = DataConfig.model_validate(fields.get("data") or {})
    except ValidationError as error:
        raise InputError(f"{source}: {explain(error, 'data')}") from None
    if data.join or data.labels[0] in data.events:
        raise InputError(
            f"{source}: roles can be guessed only from logs that hold the main label and all the features.",
            "List the columns under features.",
        )
    written = data.model_fields_set
    # The draft takes `positive` only for the main label, and cannot read a label from click files.
    labels = [
        data.labels[0],
        *(n for n in data.labels[1:] if n not in data.events and not data.positive_of(n)),
    ]
    draft = make_draft(
        Location(**{key: getattr(data, key) for key in Location.model_fields}),
        labels,
        list(data.positive_of(labels[0]) or ()) or None,
        data.file_format,
        times=[*filter(None, [data.time])] if "time" in written else None,
        reserved=[*filter(None, [data.weight]), *(label for label in data.labels if label not in labels)],
    )
    for key in ("positive", "time_format", "max_bad_rows"):
        value, comment = draft.data.get(key, (None, ""))
        if comment and key not in written:
            log.warning("Warning: data.%s was set to %s (%s).", key, quote(value), comment)
    merged: dict[str, Any] = _merged(draft.fields(), {k: v for k, v in fields.items() if v is not None})
    features = merged["features"]
    for role in filter(features.get, get_args(RoleName)):
        log.info("%-9s %s: %s", "roles", role, ", ".join(features[role]))
    if isinstance(live := features.get("live"), dict):
        log.info("%-9s live: %s", "roles", ", ".join(filter(live.get, _LIVE_KINDS)))
    return merged
