"""The keys of a config that hold paths, and rewriting them in a config that is still plain data."""

from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any

from ctrflow.data.sources.urls import is_url

SQLITE = "sqlite:///"  # what comes before the file's path in a URL
# In these keys, * stands for every entry of a list or a mapping.
_LOCATIONS = ("data", "data.join.*", "data.events.*", "score")
_DATABASE_KEYS = tuple(f"{location}.sql.url" for location in _LOCATIONS)
_PATH_KEYS = (
    *(f"{location}.path" for location in _LOCATIONS),
    *("features.*.*.pretrained.path", "model.file", "score.output", "serving.store"),
    *("monitor.request_log", "monitor.labels", "monitor.traffic"),
)


def with_paths(
    fields: dict[str, Any], change: Callable[[str], str], in_databases: bool = True
) -> dict[str, Any]:
    """Returns a copy of an unchecked config, with `change` applied to each path and each URL.

    `in_databases` says whether that includes the URLs of databases.
    """
    keys = (*_PATH_KEYS, *(_DATABASE_KEYS if in_databases else ()))
    return reduce(lambda result, key: _changed(result, key.split("."), change), keys, fields)


def with_absolute_paths(fields: dict[str, Any], base: Path) -> dict[str, Any]:
    """Returns a copy of an unchecked config that means the same in any folder as it does in `base`."""
    return with_paths(fields, partial(moved_path, move=lambda path: str(base / path)))


def moved_path(path: str, move: Callable[[str], str]) -> str:
    """Applies `move` to a relative path, or to one in SQLite's URL. Any other path is returned as it is."""
    if path.startswith(SQLITE):
        return SQLITE + moved_path(path.removeprefix(SQLITE), move)
    return path if not path or is_url(path) or path.startswith(("/", "~", "${")) else move(path)


def _changed(value: Any, keys: list[str], change: Callable[[str], str]) -> Any:
    if not keys:
        return change(value) if isinstance(value, str) else value
    if isinstance(value, dict):
        return {k: _changed(v, keys[1:], change) if keys[0] in ("*", k) else v for k, v in value.items()}
    if isinstance(value, list) and keys[0] == "*":
        return [_changed(entry, keys[1:], change) for entry in value]
    return value
