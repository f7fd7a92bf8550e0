"""From what a user calls a model to its bundle. A folder needs no MLflow."""

import re
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ctrflow.bundle.format.manifest import Manifest
from ctrflow.config.schema import is_model_name
from ctrflow.errors import InputError, quote

if TYPE_CHECKING:
    from ctrflow.registry.versions import RegisteredModel

_REGISTERED = re.compile(r"(?P<name>[^@/]+)(@(?P<alias>[\w-]+)|/(?P<version>[0-9]{1,9}))?")


class NotRegistered(InputError):
    """A model or an alias that is not there, which the next run may change."""


class Reference(NamedTuple):
    name: str
    alias: str
    version: int | None  # if it is fixed

    def resolve(self, model: "RegisteredModel") -> int:
        if (version := model.alias(self.alias) if self.version is None else self.version) is None:
            raise NotRegistered(
                f"{self.name} has no version with the alias {quote(self.alias)}. "
                f"See: ctrflow status {self.name}"
            )
        return version


class Location(NamedTuple):
    folder: Path
    version: int | None = None


def parse_model(model: str | PathLike[str]) -> Reference | Path:
    """`model` is a bundle folder, a registered name (its champion), `name@alias` or `name/version`."""
    match = _REGISTERED.fullmatch(model) if isinstance(model, str) else None
    if match and is_model_name(match["name"]) and not (Path(model) / Manifest.FILE).is_file():
        return Reference(
            match["name"], match["alias"] or "champion", int(match["version"]) if match["version"] else None
        )
    if not Path(model).exists():
        raise InputError(f"{quote(model, 200)} is no folder, and no name, name@alias or name/version.")
    return Path(model).resolve()


def locate(model: str | PathLike[str]) -> Location:
    if isinstance(reference := parse_model(model), Path):
        return Location(reference)

    from ctrflow.registry.versions import open_model

    with open_model(reference.name) as registered:
        return Location(registered.bundle(version := reference.resolve(registered)), version)
