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
from ctrflow.stages import file_digest, run_stage

log = logging.getLogger(__name__)

DEFAULT_NAME = "model"
FRAME_FILE, PANDAS_FILE = "data-frame.parquet", "pandas-data-frame.parquet"  # the copies of frames
_ROLES = (*get_args(RoleName), "live")

ConfigLike = Mapping[str, Any] | str | PathLike[str]


@dataclass(frozen=True)
class Recipe:
    """All that decides an experiment."""

    fields: dict[str, Any]  # the config as plain data, in which every local path is absolute
    config: Config  # the same, checked
    base: Path  # the folder in which a custom model's code is found

    @property
    def is_from_pandas(self) -> bool:
        """Whether the logs were given as a pandas frame, here or to the experiment whose config this is."""
        return Path(self.config.data.path or "").name == PANDAS_FILE


def make_recipe(config: ConfigLike, data: Any = None) -> Recipe:
    """Returns the recipe for the arguments of `ctrflow.fit`. Call it while holding `using_stages`."""
    if isinstance(config, Mapping):
        fields, base, source = _plain(config), Path.cwd(), "The config"
    elif isinstance(config, str | PathLike):
        fields, base, source = read_fields(Path(config)), Path(config).absolute().parent, fspath(config)
    else:
        raise InputError(
            f"The config is a dict or the path of a YAML file, not a {type(config).__name__}.",
            'Write it as in fit({"data": {"label": "clicked"}}, data=frame).',
        )
    fields = with_absolute_paths({"name": DEFAULT_NAME, **fields}, base)
    if data is not None and isinstance(section := fields.get("data") or {}, dict):
        replaced = {*Location.model_fields, *(FileFormat.model_fields if is_frame(data) else ())}
        kept = {key: value for key, value in section.items() if key not in replaced}
        fields = with_absolute_paths(fields | {"data": {"path": _path_of(data), **kept}}, Path.cwd())
    features = fields.get("features") or {}
    if isinstance(features, dict) and not any(map(features.get, _ROLES)):
        fields = _with_drafted_roles(fields, source)
    return Recipe(fields, check_config(fields, source), base)


def _plain(value: Any) -> Any:
    """Returns a copy that YAML can hold. A frame is written to a file, and its path takes its place."""
    if is_frame(value) or isinstance(value, PathLike):
        return _path_of(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(inner) for key, inner in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's values, and a frame's `columns`
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _path_of(data: Any) -> str:
    """Returns the path of the data. A frame is first stored as a stage, so that it is read as any file is."""
    if isinstance(data, str | PathLike):
        return str(fspath(data))
    if not is_frame(data):
        raise InputError(
            f"The data is a pandas, Polars or Arrow frame, or one path, not a {type(data).__name__}.",
            "Collect a lazy frame first, and name several files by their folder or by a glob.",
        )
    name = PANDAS_FILE if is_pandas(data) else FRAME_FILE
    with tempfile.TemporaryDirectory(prefix=".upload-", dir=home()) as scratch:
        pq.write_table(as_table(data), file := Path(scratch, name))

        def build(folder: Path) -> None:
            file.rename(folder / name)

        return str(run_stage("frame", [name, file_digest(file)], build) / name)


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
    merged = draft.fields()
    for key, value in fields.items():
        is_section = isinstance(value, dict | None) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | (value or {}) if is_section else value
    for role in (role for role in _ROLES if merged["features"].get(role)):
        own = merged["features"][role]
        names = [key for key in ("counters", "histories") if key in own] if role == "live" else list(own)
        log.info("%-9s %s: %s", "roles", role, ", ".join(names))
    return merged
