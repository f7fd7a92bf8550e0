"""Listing the data files under a folder or a glob, on this machine or in an fsspec file system."""

import errno
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from fsspec.archive import AbstractArchiveFileSystem

from ctrflow.data.sources.tables.folders import refuse_table
from ctrflow.errors import InputError, quote

# A web server's index also links to itself in other orders, and to its owner.
_NO_FILE = re.compile(r"[?#]|mailto:")
_WEB_SERVER = re.compile(r"https?://[^/]*")


def list_local(pattern: Path, base: Path) -> list[str]:
    """Returns the files that a path, folder or glob stands for. A relative pattern starts from `base`."""
    try:
        files = _match_local(pattern, base)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        raise InputError(
            f"The path {quote(pattern)} is longer than the file system allows. Check it."
        ) from None
    # A link may lead into a table, and a table's folder may hold links.
    places = {resolve(file) for file in files for resolve in (os.path.abspath, os.path.realpath)}
    for folder in sorted({folder for place in places for folder in Path(place).parents}):
        refuse_table(str(folder), partial(_local_names, folder))
    return files


def _match_local(pattern: Path, base: Path) -> list[str]:
    path = base / pattern
    if path.exists() and not path.is_dir():
        return [str(path)]
    # Path.glob takes no absolute pattern.
    matches = [pattern] if path.is_dir() else glob.glob(str(pattern), root_dir=base, recursive=True)  # noqa: PTH207
    wanted = [match for match in matches if not _is_bookkeeping(str(match), str(pattern))]
    seen: set[Path] = set()
    starts = sorted((base / match for match in wanted), key=lambda start: (start != start.resolve(), start))
    return [str(file) for start in starts for file in _files_under(start, seen)]


def list_remote(system: Any, pattern: str) -> dict[str, int | None]:
    """Returns the files that a folder or glob stands for, each with its size if the listing gives it.

    fsspec's own glob and find pass over a folder that they fail to list, and its isfile takes an outage for a
    missing file. A model would then be trained on the other files without a warning.
    """
    parts = pattern.rstrip("/").split("/")
    fixed = next((n for n, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    children: dict[str, set[str]] = {}  # of the folders that were listed

    def entries(folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
        listed = []
        with suppress(FileNotFoundError):
            listed = system.ls(folder, detail=True)
        names = children[folder.strip("/")] = set()
        for entry in listed:
            # An object store may list the folder's own marker, which has no name within it.
            name = entry["name"].strip("/").removeprefix(folder.strip("/")).strip("/")
            names.add(name)
            is_link = folder.startswith(("http://", "https://")) and _NO_FILE.match(name)
            if name and not is_link and not _is_bookkeeping(name, pattern):
                yield name, entry

    def walk(folder: str, rest: Sequence[str]) -> Iterator[tuple[str, int | None]]:
        """Yields the files that match the `rest` of the pattern. Once that is used up, every file matches."""
        is_deep = bool(rest) and rest[0] == "**"
        wanted = rest[is_deep:]
        for name, entry in entries(folder):
            is_match = not wanted or name == wanted[0] or fnmatchcase(name, wanted[0])
            if entry["type"] != "directory":
                if is_match and len(wanted) <= 1:
                    yield entry["name"], entry.get("size")
                continue
            if is_match:
                yield from walk(entry["name"], wanted[1:])
            if is_deep and wanted:
                yield from walk(entry["name"], rest)

    sizes = dict(walk("/".join(parts[:fixed]) or system.root_marker, parts[fixed:]))
    refuse_remote_tables(system, sizes, children)
    return sizes


def refuse_remote_tables(system: Any, files: Iterable[str], children: Mapping[str, set[str]] = {}) -> None:
    """Raises InputError if any folder above the files is a Delta Lake, Iceberg or Hudi table.

    `children` has the names in the folders that were listed already, which saves requests.
    """

    def names_in(folder: str, subfolder: str) -> list[str]:
        # A web server's index may leave out the names that start with a dot.
        is_hidden = subfolder.startswith(".") and _WEB_SERVER.match(folder)
        if subfolder not in children.get(folder.strip("/"), [subfolder]) and not is_hidden:
            return []
        try:
            entries = system.ls(folder + subfolder, detail=True)
        except Exception as error:  # keys often reach no further than the data's own folder
            is_absent = isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError)
            if not (is_absent or getattr(error, "status", None) in (400, 401, 403, 405, 410)):
                raise
            return []
        return [PurePosixPath(entry["name"]).name for entry in entries]

    # An archive's top may be a table, while above a bucket there are only other people's buckets.
    folders = {""} if isinstance(system, AbstractArchiveFileSystem) else set()
    for file in files:
        start = server.end() if (server := _WEB_SERVER.match(file)) else 0
        folders.update(file[: at + 1] for at in range(start, len(file)) if file[at] == "/")
    for folder in sorted(folders):
        shown = _WEB_SERVER.sub("", folder).strip("/")  # the server's part may hold a password
        refuse_table(f"The folder {shown or '/'}", partial(names_in, folder))


def _local_names(folder: Path, subfolder: str) -> list[str]:
    try:
        return [path.name for path in (folder / subfolder).iterdir()]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _files_under(path: Path, seen: set[Path]) -> Iterator[Path]:
    """Yields each file once, even if a link such as `latest` leads to it again."""
    if (real := Path(os.path.realpath(path))) in seen:
        return
    seen.add(real)
    if path.is_dir():
        for child in sorted(path.iterdir(), key=lambda child: (child.is_symlink(), child)):
            if not _is_bookkeeping(child.name, ""):
                yield from _files_under(child, seen)
    else:
        yield path


def _is_bookkeeping(path: str, pattern: str) -> bool:
    """Returns whether a path is no data, as Spark's _SUCCESS is. A name in the pattern is always data."""
    parts = set(PurePosixPath(path).parts) - set(PurePosixPath(pattern).parts)
    return any(part == "schema.pbtxt" or (part.startswith((".", "_")) and "=" not in part) for part in parts)
