"""Finding the raw files that a name, a folder, a glob, a URL, a table or a query stands for."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ctrflow.config.location import Location
from ctrflow.data.notices import tell_once
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.listing import list_local, list_remote
from ctrflow.data.sources.tables.delta import DeltaSnapshot
from ctrflow.data.sources.tables.folders import DELTA
from ctrflow.data.sources.tables.iceberg import IcebergSnapshot
from ctrflow.data.sources.tables.query import QueryResult
from ctrflow.data.sources.urls import file_system, is_url, without_secrets
from ctrflow.errors import InputError, suggest
from ctrflow.wording import counted

_UNFINISHED = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".inprogress", "._copying_")


class NoFiles(InputError):
    """No data file matches the path."""


def find_data(location: Location, base: Path) -> list[DataFile]:
    """Returns the files, or the parts of a table, that hold a location's rows. Paths start from `base`."""
    if location.sql:
        return [QueryResult.of(location.sql, base)]
    if location.iceberg:
        return _parts(IcebergSnapshot(location.iceberg))
    assert location.path
    return find_files(location.path, base)


def find_files(pattern: str, base: Path) -> list[DataFile]:
    """Returns the files that a name, folder, glob or URL stands for, in natural order.

    A relative path starts from `base`. Empty files, and files named as unfinished, are skipped unless there
    are no others. The folder of a Delta Lake table gives the table's parts.
    """
    root = pattern if is_url(pattern) else str(base / os.path.expanduser(pattern))  # noqa: PTH111
    if _is_delta_table(root):
        return _parts(DeltaSnapshot(root))
    sizes = _find_remote(pattern) if is_url(pattern) else dict.fromkeys(_find_local(pattern, base))
    files = [DataFile(url) for url in sorted(sizes, key=lambda url: (natural_sort_key(url), url))]
    if 0 < len(drafts := [file for file in files if file.name.lower().endswith(_UNFINISHED)]) < len(files):
        tell_once(f"passing over {counted(len(drafts), 'file')} named as unfinished, such as {drafts[0]}")
        files = [file for file in files if file not in drafts]
    maybe_empty = [file for file in files if not sizes[file.url]] if len(files) > 1 else []
    empty = {file for file in maybe_empty if file.size() == 0}
    if 0 < len(empty) < len(files):  # as Spark leaves for a task without rows
        tell_once(f"passing over {counted(len(empty), 'empty file')}, such as {min(map(str, empty))}")
        return [file for file in files if file not in empty]
    return files


def natural_sort_key(text: str) -> list[int | str]:
    """Returns a sort key that compares digits as numbers, so that day_2 comes before day_10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", text))]


def _parts(table: DeltaSnapshot | IcebergSnapshot) -> list[DataFile]:
    if not (parts := table.parts()):
        raise NoFiles(f"The table {table.name} has no rows.")
    return [*parts]


def _is_delta_table(root: str) -> bool:
    if not is_url(root):
        return os.path.isdir(f"{root}/{DELTA.log_folder}")  # noqa: PTH112 (Path's raises on a long name)
    if DataFile(root).is_on_the_web or "::" in root or re.search(r"[*?[]", root):
        return False
    with DataFile(root).naming_faults(), suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        system, path = file_system(root)
        system.invalidate_cache()
        return bool(system.ls(f"{path.rstrip('/')}/{DELTA.log_folder}"))
    return False


def _find_local(pattern: str, base: Path) -> list[str]:
    relative = Path(os.path.expanduser(pattern))  # noqa: PTH111 (Path's raises on an unknown user)
    if not (files := list_local(relative, base)):
        path = base / relative
        beside = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggest(path.name, beside) if beside and not path.is_dir() else ""
        raise NoFiles(f"No data file is at {path}. {hint}".strip())
    return files


def _find_remote(url: str) -> dict[str, int | None]:
    """Returns each matching URL with its size, if known. As on a disk, an exact name wins over a glob."""
    named, exact_match = DataFile(url), {}
    if named.is_on_the_web and not (url.endswith("/") or re.match(r"[^?]*//[^/]*/[^?]*[*[]", url)):
        return {url: None}
    with named.naming_faults():
        system, path = file_system(url)
        system.invalidate_cache()
        # Keys may be allowed to list a folder, and not to ask for a file of its name.
        with suppress(FileNotFoundError, PermissionError):
            if not named.is_on_the_web and (details := system.info(path))["type"] == "file":
                exact_match = {url: details["size"]}
        if any(exact_match.values()):  # an empty one may be the marker of a folder
            return exact_match
        try:
            sizes = list_remote(system, path)
        except (PermissionError, NotADirectoryError):
            if not exact_match:
                raise
            sizes = {}
        finally:
            system.invalidate_cache()  # or a file would later be opened with the size that it has now
    if not sizes:
        if not exact_match:
            raise NoFiles(f"No data file is at {without_secrets(url)}.")
        return exact_match
    if named.is_on_the_web:
        return sizes
    # The URL may hold a host before the path, and another URL after it, as in zip://*.csv::s3://logs.zip.
    first, chain, rest = url.partition("::")
    stem = path.strip("/")
    start = first[: first.rindex(stem)] if stem and stem in first else first.split("://")[0] + "://"
    return {f"{start}{found.lstrip('/')}{chain}{rest}": size for found, size in sizes.items()}
