"""Choosing the folder for compiled code and other caches. This module is private.

Cached code is run as it is found, so it must be in a folder that no other account can change.
"""

import os
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def cache_folder() -> Path | None:
    """Returns this account's folder for ctrflow's caches, or None if no folder at all can be written."""
    for parent in (os.environ.get("NUMBA_CACHE_DIR"), _in_home("XDG_CACHE_HOME", ".cache")):
        if parent and (folder := _claim(Path(parent), "ctrflow")):
            return folder
    with suppress(OSError):
        lasting = _claim(Path(tempfile.gettempdir()), f"ctrflow-cache-{os.geteuid()}")
        return lasting or Path(_folder_of_this_process().name)
    return None


def redirect_library_caches() -> None:
    """Points Triton and matplotlib at `cache_folder`, if their usual folders are unwritable or unsafe.

    Otherwise Triton would fail, and matplotlib would warn and list the system's fonts in every process.
    """
    if not {"TRITON_CACHE_DIR", "TRITON_HOME"} & os.environ.keys():
        usual = _in_home("TRITON_HOME", "", ".triton/cache")
        if not (usual and _can_write(usual) and _is_private(Path(os.path.realpath(usual)))):
            _redirect("TRITON_CACHE_DIR", "triton")
    if "MPLCONFIGDIR" not in os.environ:
        settings = _in_home("XDG_CONFIG_HOME", ".config", "matplotlib")
        fonts = _in_home("XDG_CACHE_HOME", ".cache", "matplotlib")
        if not (settings and fonts and _can_write(settings) and _can_write(fonts)):
            _redirect("MPLCONFIGDIR", "matplotlib")


def _redirect(variable: str, name: str) -> None:
    if folder := cache_folder():
        os.environ[variable] = str(folder / name)


def _in_home(variable: str, default: str, name: str = "") -> Path | None:
    """Returns `name` in the folder that the environment `variable` gives, or else in `~/default`.

    It returns None if the account has no home folder.
    """
    with suppress(RuntimeError):
        return Path(os.environ.get(variable) or Path.home() / default, name)
    return None


def _claim(parent: Path, name: str) -> Path | None:
    """Returns the folder `name` in `parent`, made if need be, or None unless only this account can write to
    it.
    """
    folder = Path(os.path.realpath(parent), name)
    if not (_can_write(folder) and _is_private(folder)):
        return None
    with suppress(OSError):
        for part in reversed([folder, *folder.parents]):
            if not part.exists():
                part.mkdir(mode=0o700, exist_ok=True)
        if _is_private(folder):  # again, since another account may have made it first
            return folder
    return None


def _existing(path: Path) -> list[Path]:
    """Returns the path and its parents, as far as they exist, deepest first."""
    return [part for part in (path.absolute(), *path.absolute().parents) if os.path.lexists(part)]


def _can_write(folder: Path) -> bool:
    deepest = _existing(folder)[0]
    return os.access(deepest, os.W_OK | os.X_OK) and deepest.is_dir()


def _is_private(folder: Path) -> bool:
    """Whether only this account and the system's can write to the folder, or put another in its place."""
    owners = os.geteuid(), 0, Path("/").stat().st_uid  # in a user namespace, root has another number
    for part in _existing(folder):
        found = part.lstat()
        # In a sticky folder such as /tmp, others can add entries, but cannot move ours.
        is_guarded = found.st_mode & stat.S_ISVTX and part != folder
        is_open = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not is_guarded
        if is_open or found.st_uid not in owners or not stat.S_ISDIR(found.st_mode):
            return False
    return True


@cache
def _folder_of_this_process() -> tempfile.TemporaryDirectory[str]:
    """Returns a temporary folder that lasts until this process exits."""
    return tempfile.TemporaryDirectory(prefix="ctrflow-cache-")
