"""Finding raw files, here or at any fsspec URL, and opening them."""

import hashlib
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import fsspec
import pyarrow as pa

from ctrflow.data.readers.compression import START_BYTES, codec_of, decompressed
from ctrflow.data.sources.listing import list_local, list_remote
from ctrflow.environment import home
from ctrflow.errors import CtrflowError, InputError, TransientError, suggest

_CHECKSUMS = ("md5Hash", "ETag", "etag")  # an ETag may also depend on how the bytes were uploaded
_STAMPS = (*_CHECKSUMS, "size", "mtime", "LastModified", "last_modified", "updated")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_UNFINISHED = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".inprogress", "._copying_")
_NOTED_BYTES, _NOTED_AGE = 1 << 20, 2.0  # a file's clock is coarse, so a write just now might not show
# What a store is asked for beyond each read. s3fs would fetch 50 MB for a header, and after each seek.
_AHEAD_IN_ORDER, _AHEAD_OF_SEEKS = 8 << 20, 1 << 20
_REFUSALS = (301, 400, 401, 403, 404, 405, 410)  # the HTTP statuses that another try would get again
_BAD_SETTINGS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError")
_DATABASE = r"\b(?:postgres(?:ql)?|mysql|mariadb|mssql)(?:\+\w+)?://"
_USER = r"[^/\s:@?\[]*:(?!:|\d+(?:[/?#\s'\"]|$))"  # a name and a colon, but not a host and its port
_QUERY = r"\?[\w.%-]+="  # any other "?" may belong to a glob
_REST = r"(?:[^\s'\"]|['\"](?=\w))*"  # of a URL, which may stand in quotes
# Each pattern's group is kept, and the rest of its match is secret. People do not escape their passwords.
_SECRETS = tuple(
    map(
        re.compile,
        [
            rf"({_DATABASE}){_USER}[^@\n]*@(?:(?:(?!{_QUERY})\S)*@)?",  # a password of any characters
            rf"({_DATABASE})(?:(?!{_QUERY})\S)*@",  # one that starts like a port
            rf"(://){_USER}(?:(?!://)[^\s@])*@(?:[^/\s?]*@)?",  # a password with a "/"
            rf"(://)(?:(?!{_QUERY})[^/\s])*@",  # any other login. A later "@" belongs to a file's name
            rf"(https?://[^\s?]*)\?{_REST}",
            rf"(\S){_QUERY}{_REST}",  # HTTP libraries quote a path and its query without the host
        ],
    )
)


class NoFiles(InputError):
    pass


@dataclass(frozen=True)
class DataFile:
    url: str  # or a local path

    def __str__(self) -> str:
        return without_secrets(self.url) if is_url(self.url) else self.url

    @property
    def name(self) -> str:
        return PurePosixPath(str(self).split("::")[0]).name

    @property
    def partition(self) -> dict[str, str | None]:
        """The columns that folders named `key=value` give to every row."""
        path = unquote(str(self)) if self._is_on_the_web else str(self).split("::")[0]
        folders = PurePosixPath(path).parent.parts
        pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
        return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}

    def stamp(self) -> str:
        """What changes when the file is written to."""
        return str(list(map(self._details().get, _STAMPS)))

    def digest(self) -> str:
        """The SHA-256 of its bytes, or of an object store's own checksum, which saves a download."""
        if is_url(self.url) and not self._is_on_the_web:
            details = self._details()
            if checksum := next(filter(None, map(details.get, _CHECKSUMS)), None):
                return hashlib.sha256(f"{details['size']} {checksum}".encode()).hexdigest()
        note = self._digest_note()
        if note:
            with suppress(OSError):
                if len(known := note.read_text()) == 64:
                    note.touch()
                    return known
        with self.naming_faults(), self._open() as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        if note and note == self._digest_note():
            with suppress(OSError):
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_text(found)
        return found

    def age(self) -> float:
        """Seconds since it was last written to, or infinity if its store does not say."""
        details = self._details()
        if not is_url(self.url):
            return float(time.time() - details["mtime"] / 1e9)
        written = next(filter(None, map(details.get, ("mtime", "LastModified", "last_modified"))), None)
        written = written.timestamp() if isinstance(written, datetime) else written
        return time.time() - written if isinstance(written, int | float) else float("inf")

    def ends(self) -> tuple[bytes, bytes]:
        """Its first four bytes and its last four, once it is decompressed."""
        with self.seekable() as file:
            file.seek(0)
            start = file.read(4)
            file.seek(0, os.SEEK_END)
            file.seek(max(file.tell() - 4, 0))
            return start, file.read(4)

    @contextmanager
    def stream(self) -> Iterator[Any]:
        """Its bytes in order, decompressed if they start as compressed data does."""
        with self.naming_faults(), self._open() as file:
            yield decompressed(file)

    @contextmanager
    def seekable(self) -> Iterator[Any]:
        """Copied to a temporary file if it is compressed, or on a web server, which may not serve ranges."""
        with self.naming_faults():
            with self._open(_AHEAD_OF_SEEKS) as file:
                is_plain = not self._is_on_the_web and not codec_of(file.read(START_BYTES))
                if is_plain and is_url(self.url):
                    yield file
                    return
            if is_plain:
                with pa.OSFile(self.url) as native:
                    yield native
                return
            with self.stream() as source, tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(source, copy)
                yield copy

    @contextmanager
    def naming_faults(self, done: str = "read") -> Iterator[None]:
        try:
            yield
        except CtrflowError:
            raise
        except Exception as error:
            if _is_refusal(error):
                advice = " Check the URL and the credentials." * is_url(self.url)
                raise InputError(f"{self} cannot be {done}: {_reason(error)}.{advice}") from None
            is_arrows = isinstance(error, pa.ArrowException) or (type(error) is OSError and not error.errno)
            if is_arrows or isinstance(error, EOFError):
                raise InputError(f"{self} is damaged or cut short: {str(error).strip()}") from error
            if is_url(self.url):  # each store's client has exceptions of its own
                raise TransientError(f"{self} cannot be {done}: {_reason(error)}.") from None
            raise

    def _digest_note(self) -> Path | None:
        """Where the digest of this very content is kept, so that a long history is not read by every run."""
        if is_url(self.url):
            return None
        with self.naming_faults():
            status = Path(self.url).stat()
        if status.st_size < _NOTED_BYTES or time.time() - status.st_ctime < _NOTED_AGE:
            return None
        identity = (self.url, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return home() / "digests" / hashlib.sha256(ascii(identity).encode()).hexdigest()

    def _details(self) -> dict[str, Any]:
        with self.naming_faults():
            if not is_url(self.url):
                status = Path(self.url).stat()
                return {"size": status.st_size, "mtime": status.st_mtime_ns}
            system, path = _resolve(self.url)
            system.invalidate_cache()
            return dict(system.info(path))

    @property
    def _is_on_the_web(self) -> bool:
        return self.url.startswith(("http://", "https://"))

    @contextmanager
    def _open(self, ahead: int = _AHEAD_IN_ORDER) -> Iterator[Any]:
        if is_url(self.url):
            system, name = _resolve(self.url)  # an archive closes when this is dropped
            file = system.open(name, "rb", block_size=0 if self._is_on_the_web else ahead)
        elif (path := Path(self.url)).exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{self} is a pipe or a device, which cannot be read twice. Save it to a file.")
        else:
            file = path.open("rb")
        with file:
            yield file


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]*(://|::)", path) is not None


def without_secrets(text: str) -> str:
    """URLs in `text` lose their logins and their queries, where signed URLs and databases keep secrets."""
    for pattern in _SECRETS:
        text = pattern.sub(r"\1", text)
    return text


def find_files(pattern: str, base: Path) -> list[DataFile]:
    """The files that a name, folder, glob or URL means, in natural order: day_2 comes before day_10."""
    sizes = _find_remote(pattern) if is_url(pattern) else dict.fromkeys(_find_local(pattern, base))
    files = [DataFile(url) for url in sorted(sizes, key=lambda url: (natural(url), url))]
    if 0 < len(drafts := [file for file in files if file.name.lower().endswith(_UNFINISHED)]) < len(files):
        tell_once(f"passing over {len(drafts):,} file(s) named as unfinished, such as {drafts[0]}")
        files = [file for file in files if file not in drafts]
    unsure = [file for file in files if not sizes[file.url]] if len(files) > 1 else []
    empty = {file for file in unsure if file._details()["size"] == 0}
    if 0 < len(empty) < len(files):  # as Spark leaves for a task without rows
        tell_once(f"passing over {len(empty):,} empty file(s), such as {min(map(str, empty))}")
        return [file for file in files if file not in empty]
    return files


@lru_cache(maxsize=1024)
def tell_once(message: str) -> None:
    """Files are read both before a run and in it."""
    logging.getLogger(__name__).info("%-9s %s", "read", message)


def natural(text: str) -> list[int | str]:
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", text))]


def _find_local(pattern: str, base: Path) -> list[str]:
    relative = Path(os.path.expanduser(pattern))  # noqa: PTH111 (Path's raises on an unknown user)
    if not (files := list_local(relative, base)):
        path = base / relative
        beside = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggest(path.name, beside) if beside and not path.is_dir() else ""
        raise NoFiles(f"No data file is at {path}. {hint}".strip())
    return files


def _find_remote(url: str) -> dict[str, int | None]:
    """As on a disk, a file of this very name comes before a glob."""
    named, own = DataFile(url), {}
    if named._is_on_the_web and not (url.endswith("/") or re.match(r"[^?]*//[^/]*/[^?]*[*[]", url)):
        return {url: None}
    with named.naming_faults():
        system, path = _resolve(url)
        system.invalidate_cache()
        # Keys may be allowed to list a folder, and not to ask for a file of its name.
        with suppress(FileNotFoundError, PermissionError):
            if not named._is_on_the_web and (details := system.info(path))["type"] == "file":
                own = {url: details["size"]}
        if any(own.values()):  # an empty one may be the marker of a folder
            return own
        try:
            sizes = list_remote(system, path)
        except (PermissionError, NotADirectoryError):
            if not own:
                raise
            sizes = {}
        finally:
            system.invalidate_cache()  # or a file would later be opened with the size that it has now
    if not sizes:
        if not own:
            raise NoFiles(f"No data file is at {named}.")
        return own
    if named._is_on_the_web:
        return sizes
    # The URL may hold a host before the path, and another URL after it, as in zip://*.csv::s3://logs.zip.
    first, chain, rest = url.partition("::")
    stem = path.strip("/")
    start = first[: first.rindex(stem)] if stem and stem in first else first.split("://")[0] + "://"
    return {f"{start}{found.lstrip('/')}{chain}{rest}": size for found, size in sizes.items()}


def _resolve(url: str) -> tuple[Any, str]:
    try:
        system, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise InputError(f"{without_secrets(url)} cannot be opened: {_reason(error)}.") from None
    return system, path


def _is_refusal(error: BaseException) -> bool:
    """Whether the name or the keys are at fault, and not the store or the way to it."""
    if isinstance(error, FileNotFoundError) and error.__cause__:  # on the web, fsspec's word for any failure
        return _is_refusal(error.__cause__)
    if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
        return True
    if isinstance(error, TimeoutError):  # for which S3 has status 400
        return False
    # botocore's, which is optional, and so known by its names. aiohttp's errors have a status.
    answer = getattr(error.__cause__ or error, "response", None)
    status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(answer, dict) else None
    return getattr(error, "status", status) in _REFUSALS or type(error).__name__ in _BAD_SETTINGS


def _reason(error: BaseException) -> str:
    if isinstance(error, FileNotFoundError) and not error.strerror:
        return _reason(error.__cause__) if error.__cause__ else "No such file"
    return without_secrets(getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
