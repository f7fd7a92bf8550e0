"""Finding raw files, here or at any fsspec URL, and opening them."""

import glob
import hashlib
import io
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

from ctrflow.environment import home
from ctrflow.errors import CtrflowError, InputError, TransientError, suggest

_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY": "bz2", b"\x04\x22\x4d\x18": "lz4"}
_CHECKSUMS = ("ETag", "etag", "md5Hash")
_STAMPS = (*_CHECKSUMS, "size", "mtime", "LastModified", "last_modified", "updated")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_UNFINISHED = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".inprogress", "._copying_")
_NOTED_BYTES, _NOTED_AGE = 1 << 20, 2.0  # a file's clock is coarse, so a write just now might not show


class NoFiles(InputError):
    pass


@dataclass(frozen=True)
class DataFile:
    url: str  # or a local path

    def __str__(self) -> str:
        return without_secrets(self.url)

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
            raw = io.BufferedReader(_Forwards(file))
            if codec := _codec(raw.peek(8)):
                raw = io.BufferedReader(_Forwards(pa.CompressedInputStream(raw, codec)))
            yield raw

    @contextmanager
    def seekable(self) -> Iterator[Any]:
        """Copied to a temporary file if it is compressed, or on a web server, which may not serve ranges."""
        with self.naming_faults():
            with self._open() as file:
                is_plain = not self._is_on_the_web and not _codec(file.read(8))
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
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            raise InputError(f"{self} cannot be {done}: {_reason(error)}.") from None
        except Exception as error:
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

    def _is_empty(self) -> bool:
        with self.naming_faults():
            system, path = _resolve(self.url) if is_url(self.url) else (None, "")
            return bool((system.size(path) if system else Path(self.url).stat().st_size) == 0)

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
    def _open(self) -> Iterator[Any]:
        if is_url(self.url):
            system, name = _resolve(self.url)  # an archive closes when this is dropped
            file = system.open(name, "rb", **({"block_size": 0} if self._is_on_the_web else {}))
        elif (path := Path(self.url)).exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{self} is a pipe or a device, which cannot be read twice. Save it to a file.")
        else:
            file = path.open("rb")
        with file:
            yield file


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]*(://|::)", path) is not None


def without_secrets(text: str) -> str:
    """URLs in `text` lose their passwords and queries, which is where signed URLs keep theirs."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(https?://[^\s?]*)\?[^\s'\"]*", r"\1", text)


def find_files(pattern: str, base: Path) -> list[DataFile]:
    """The files that a name, folder, glob or URL means, in natural order: day_2 comes before day_10."""
    found = _find_remote(pattern) if is_url(pattern) else _find_local(pattern, base)
    files = [DataFile(url) for url in sorted(set(found), key=lambda url: (natural(url), url))]
    if 0 < len(drafts := [file for file in files if file.name.lower().endswith(_UNFINISHED)]) < len(files):
        tell_once(f"passing over {len(drafts):,} file(s) named as unfinished, such as {drafts[0]}")
        files = [file for file in files if file not in drafts]
    empty = {file for file in files if file._is_empty()} if len(files) > 1 else set()
    if 0 < len(empty) < len(files):  # as Spark leaves for a task without rows
        tell_once(f"passing over {len(empty):,} empty file(s), such as {min(map(str, empty))}")
        return [file for file in files if file not in empty]
    return files


@lru_cache(maxsize=1024)
def tell_once(message: str) -> None:
    """Files are read both before a run and in it."""
    logging.getLogger(__name__).info("%-9s %s", "read", message)


def _find_local(pattern: str, base: Path) -> list[str]:
    relative = Path(os.path.expanduser(pattern))  # noqa: PTH111 (Path's raises on an unknown user)
    path = base / relative
    if path.exists() and not path.is_dir():
        return [str(path)]
    # Path.glob takes no absolute pattern.
    matches = [relative] if path.is_dir() else glob.glob(str(relative), root_dir=base, recursive=True)  # noqa: PTH207
    wanted = [match for match in matches if not _is_bookkeeping(str(match), str(relative))]
    seen: set[Path] = set()
    starts = sorted((base / match for match in wanted), key=lambda start: (start != start.resolve(), start))
    if not (files := [str(file) for start in starts for file in _files_under(start, seen)]):
        beside = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggest(path.name, beside) if beside and not path.is_dir() else ""
        raise NoFiles(f"No data file is at {path}. {hint}".strip())
    return files


def _find_remote(url: str) -> list[str]:
    named = DataFile(url)
    with named.naming_faults():
        system, path = _resolve(url)
        system.invalidate_cache()
        is_glob = glob.has_magic(path.split("?")[0] if named._is_on_the_web else path)
        if not is_glob and (system.isfile(path) if not named._is_on_the_web else not path.endswith("/")):
            return [url]
        matches = system.glob(path) if is_glob else [path]
        paths = [file for match in matches for file in system.find(match) or [match] if system.isfile(file)]
    if not (paths := [found for found in paths if not _is_bookkeeping(found, path)]):
        raise NoFiles(f"No data file is at {named}.")
    if named._is_on_the_web:
        return paths
    # The URL may hold a host before the path, and another URL after it, as in zip://*.csv::s3://logs.zip.
    first, chain, rest = url.partition("::")
    stem = path.strip("/")
    start = first[: first.rindex(stem)] if stem and stem in first else first.split("://")[0] + "://"
    return [f"{start}{found.lstrip('/')}{chain}{rest}" for found in paths]


def _resolve(url: str) -> tuple[Any, str]:
    try:
        system, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise InputError(f"{without_secrets(url)} cannot be opened: {_reason(error)}.") from None
    return system, path


def _reason(error: BaseException) -> str:
    if isinstance(error, FileNotFoundError) and not error.strerror:  # also fsspec's word for "no answer"
        return _reason(error.__cause__) if error.__cause__ else "No such file"
    return without_secrets(getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")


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


def natural(text: str) -> list[int | str]:
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", text))]


def _codec(start: bytes) -> str | None:
    start = re.sub(rb"^BZh\d", b"BZh9", start)
    if re.match(rb"[\x50-\x5f]\x2a\x4d\x18", start):  # a skippable frame, with which pzstd starts
        return "zstd"
    return next((codec for magic, codec in _CODECS.items() if start.startswith(magic)), None)


class _Forwards(io.RawIOBase):
    """Lets BufferedReader peek into any file that can only be read."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
