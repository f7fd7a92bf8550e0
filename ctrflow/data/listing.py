"""The data files under a folder or a glob, here or in an fsspec file system."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

# A web server's index also links to itself in other orders, and to its owner.
_NO_FILE = re.compile(r"[?#]|mailto:")


def list_local(pattern: Path, base: Path) -> list[str]:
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
    """Each file's size, if the listing gives it.

    fsspec's own glob and find pass over a folder that they fail to list, and its isfile takes an outage for a
    missing file. A model would be trained on the rest without a word.
    """
    parts = pattern.rstrip("/").split("/")
    fixed = next((n for n, part in enumerate(parts) if glob.has_magic(part)), len(parts))

    def entries(folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
        listed = []
        with suppress(FileNotFoundError):
            listed = system.ls(folder, detail=True)
        for entry in listed:
            # An object store may list the folder's own marker, which has no name within it.
            name = entry["name"].strip("/").removeprefix(folder.strip("/")).strip("/")
            is_link = folder.startswith(("http://", "https://")) and _NO_FILE.match(name)
            if name and not is_link and not _is_bookkeeping(name, pattern):
                yield name, entry

    def walk(folder: str, rest: Sequence[str]) -> Iterator[tuple[str, int | None]]:
        """Once the `rest` of the pattern is used up, all below is wanted."""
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

    return dict(walk("/".join(parts[:fixed]) or system.root_marker, parts[fixed:]))


def _files_under(path: Path, seen: set[Path]) -> Iterator[Path]:
    """Each once, also if a link such as `latest` leads to it again."""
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
    """Such as Spark's _SUCCESS and _temporary, and Merlin's schema, unless the pattern names them."""
    parts = set(PurePosixPath(path).parts) - set(PurePosixPath(pattern).parts)
    return any(part == "schema.pbtxt" or (part.startswith((".", "_")) and "=" not in part) for part in parts)
