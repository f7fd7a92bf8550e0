"""From what a user calls a model to its bundle. A folder needs no MLflow."""

import re
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from ctrflow.bundle.manifest import Manifest
from ctrflow.config.schema import is_model_name
from ctrflow.errors import InputError, quote

_REGISTERED = re.compile(r"(?P<name>[^@/]+)(@(?P<alias>[\w-]+)|/(?P<version>[0-9]{1,9}))?")


class Location(NamedTuple):
    folder: Path
    version: int | None = None
    can_move: bool = False  # it was found through an alias


def locate(model: str | PathLike[str]) -> Location:
    """`model` is a bundle folder, a registered name (its champion), `name@alias` or `name/version`."""
    match = _REGISTERED.fullmatch(model) if isinstance(model, str) else None
    if not match or not is_model_name(match["name"]) or (Path(model) / Manifest.FILE).is_file():
        if not Path(model).exists():
            raise InputError(f"{quote(model, 200)} is no folder, and no name, name@alias or name/version.")
        return Location(Path(model).resolve())

    from ctrflow.registry.versions import CHAMPION, open_model

    name, alias = match["name"], match["alias"] or CHAMPION
    with open_model(name) as registered:
        version = int(match["version"]) if match["version"] else registered.alias(alias)
        if version is None:
            raise InputError(
                f"{name} has no version with the alias {quote(alias)}. See: ctrflow status {name}"
            )
        return Location(registered.bundle(version), version, can_move=not match["version"])
