"""Turning a user's name for a model into the folder of its bundle, if possible without importing MLflow."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from ctrflow.bundle.format.manifest import Manifest
from ctrflow.config.schema import is_model_name
from ctrflow.errors import InputError, quote
from ctrflow.registry.entries import ModelReader
from ctrflow.registry.snapshot import take_snapshot

_REGISTERED = re.compile(r"(?P<name>[^@/]+)(@(?P<alias>[\w-]+)|/(?P<version>[0-9]{1,9}))?")


class NotRegistered(InputError):
    """The registry lacks a model or an alias. The next run may create it."""


class NoSuchModel(NotRegistered):
    """The registry has no model of this name, or there is no registry yet."""


class Reference(NamedTuple):
    """A version of a registered model, named by an alias or by its number."""

    name: str
    alias: str
    version: int | None  # a fixed number, which takes the place of the alias

    def resolve(self, model: ModelReader) -> int:
        """The number that this reference means now. Raises `NotRegistered` if no version has the alias."""
        if (version := model.alias(self.alias) if self.version is None else self.version) is None:
            raise NotRegistered(
                f"{self.name} has no version with the alias {quote(self.alias)}. "
                f"See: ctrflow status {self.name}"
            )
        return version


class Location(NamedTuple):
    """A bundle's local folder, and its version if the bundle came from the registry."""

    folder: Path
    version: int | None = None


def parse_model(model: str | PathLike[str]) -> Reference | Path:
    """Parse a bundle's folder, a registered name (meaning its champion), `name@alias` or `name/version`."""
    match = _REGISTERED.fullmatch(model) if isinstance(model, str) else None
    if match and is_model_name(match["name"]) and not (Path(model) / Manifest.FILE).is_file():
        return Reference(
            match["name"], match["alias"] or "champion", int(match["version"]) if match["version"] else None
        )
    if not Path(model).exists():
        raise InputError(f"{quote(model, 200)} is no folder, and no name, name@alias or name/version.")
    return Path(model).resolve()


@contextmanager
def read_model(name: str) -> Iterator[ModelReader]:
    """Open a model for one look at how it stands now, or raise `NoSuchModel`.

    To change the model, or to follow its changes, use `open_model`, which has to import MLflow.
    """
    if snapshot := take_snapshot(name):
        snapshot.read()  # which refuses a newer format
        yield snapshot
        return

    from ctrflow.registry.versions import open_model

    with open_model(name) as model:
        yield model


def locate(model: str | PathLike[str]) -> Location:
    """Find the bundle that `model` names, as `parse_model` reads it, and download the bundle if needed."""
    if isinstance(reference := parse_model(model), Path):
        return Location(reference)
    with read_model(reference.name) as registered:
        return Location(registered.bundle(version := reference.resolve(registered)), version)
