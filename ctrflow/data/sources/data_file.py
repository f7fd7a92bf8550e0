"""One raw file, on this machine or at an fsspec URL: its bytes, its digest and its age."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import fsspec.config
import pyarrow as pa

from ctrflow.data.readers.compression import START_BYTES, codec_of, decompressed
from ctrflow.data.sources.urls import failure_reason, file_system, is_refusal, is_url, without_secrets
from ctrflow.environment import home
from ctrflow.errors import CtrflowError, InputError, Remedy, TransientError

# What to do about a file that is damaged or cut short.
COPY_AGAIN = Remedy(
    "Copy or export the whole file again, or move it out of the data to go on without it.",
    flags="Copy or export the whole file again.",
)
_CHECKSUMS = ("md5Hash", "ETag", "etag")  # an ETag may also depend on how the bytes were uploaded
_STAMPS = (*_CHECKSUMS, "size", "mtime", "LastModified", "last_modified", "updated")
_STORES = ("s3://", "s3a://", "gs://", "gcs://", "az://", "abfs://", "abfss://", "http://", "https://")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# A digest is cached for a file of this many bytes and seconds. The clock of a file system is coarse, so a
# second write to a younger file might not show.
_MIN_CACHED_BYTES, _MIN_CACHED_AGE = 1 << 20, 2.0
# What a store is asked for beyond each read. s3fs would fetch 50 MB for a header, and after each seek.
_AHEAD_IN_ORDER, _AHEAD_OF_SEEKS = 8 << 20, 1 << 20


@dataclass(frozen=True)
class DataFile:
    """A raw file. `str(file)` is its path or URL without secrets, and so is safe to show."""

    url: str  # or a local path

    def __str__(self) -> str:
        return without_secrets(self.url) if is_url(self.url) else self.url

    @property
    def name(self) -> str:
        """The last part of the file's path."""
        return PurePosixPath(str(self).split("::")[0]).name

    @property
    def is_on_the_web(self) -> bool:
        """Whether the file is on a web server, and not on a disk or in an object store."""
        return self.url.startswith(("http://", "https://"))

    @property
    def opens_in_any_process(self) -> bool:
        """Whether a new process finds the same file, without a script's own file systems and settings."""
        return not is_url(self.url) or (self.url.startswith(_STORES) and not fsspec.config.conf)

    @property
    def partition(self) -> dict[str, str | None]:
        """The columns that folders named `key=value` give to every row of the file."""
        path = unquote(str(self)) if self.is_on_the_web else str(self).split("::")[0]
        folders = PurePosixPath(path).parent.parts
        pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
        return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}

    def size(self) -> int | None:
        """Returns the file's size in bytes, or None if a web server does not give it."""
        size: int | None = self._details()["size"]
        return size

    def stamp(self) -> str:
        """Returns a text that changes when the file is written to. The file is not read."""
        return str(list(map(self._details().get, _STAMPS)))

    def digest(self) -> str:
        """Returns the SHA-256 of the file's bytes, or, to save a download, of its store's checksum."""
        if is_url(self.url) and not self.is_on_the_web:
            details = self._details()
            if checksum := next(filter(None, map(details.get, _CHECKSUMS)), None):
                return hashlib.sha256(f"{details['size']} {checksum}".encode()).hexdigest()
        cache = self._digest_cache()
        if cache:
            with suppress(OSError):
                if len(known := cache.read_text()) == 64:
                    cache.touch()
                    return known
        with self.naming_faults(), self._open() as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        if cache and cache == self._digest_cache():
            with suppress(OSError):
                cache.parent.mkdir(parents=True, exist_ok=True)
                cache.write_text(found)
        return found

    def age(self) -> float:
        """Returns the seconds since the file was last written to, or infinity if its store does not say."""
        details = self._details()
        if not is_url(self.url):
            return float(time.time() - details["mtime"] / 1e9)
        written = next(filter(None, map(details.get, ("mtime", "LastModified", "last_modified"))), None)
        written = written.timestamp() if isinstance(written, datetime) else written
        return time.time() - written if isinstance(written, int | float) else float("inf")

    def start(self, size: int) -> tuple[bytes, int]:
        """Returns the decompressed file's first `size` bytes, and about how many stored bytes they took."""
        with self.naming_faults(), self._open() as file:
            stream = decompressed(file)
            return stream.read(size), file.tell()

    def ends(self) -> tuple[bytes, bytes]:
        """Returns the first four and the last four bytes of the decompressed file."""
        with self.seekable() as file:
            file.seek(0)
            start = file.read(4)
            file.seek(0, os.SEEK_END)
            file.seek(max(file.tell() - 4, 0))
            return start, file.read(4)

    @contextmanager
    def stream(self) -> Iterator[Any]:
        """Opens the file for reading in order. A compressed file is decompressed."""
        with self.naming_faults(), self._open() as file:
            yield decompressed(file)

    @contextmanager
    def stream_of(self, span: range) -> Iterator[Any]:
        """Opens these bytes of a file that `is_plain_and_local`, for reading in order."""
        with self.naming_faults(), pa.OSFile(self.url) as file:
            yield file.get_stream(span.start, len(span))

    def is_plain_and_local(self) -> bool:
        """Returns whether the file is on this machine, and is not compressed."""
        if is_url(self.url):
            return False
        with self.naming_faults(), self._open() as file:
            return not codec_of(file.read(START_BYTES))

    @contextmanager
    def seekable(self) -> Iterator[Any]:
        """Opens the decompressed file for reading in any order.

        A compressed file is first copied to a temporary one. So is a file on a web server, which may not
        serve ranges.
        """
        with self.naming_faults():
            with self._open(_AHEAD_OF_SEEKS) as file:
                is_plain = not self.is_on_the_web and not codec_of(file.read(START_BYTES))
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
        """Turns a library's errors into errors that name this file. `done` is the message's verb.

        A refusal or a damaged file becomes an InputError, and any other failure of a URL becomes a
        TransientError.
        """
        try:
            yield
        except CtrflowError:
            raise
        except Exception as error:
            if is_refusal(error):
                advice = " Check the URL and the credentials." * is_url(self.url)
                raise InputError(f"{self} cannot be {done}: {failure_reason(error)}.{advice}") from None
            is_arrows = isinstance(error, pa.ArrowException) or (type(error) is OSError and not error.errno)
            if is_arrows or isinstance(error, EOFError):
                cause = f"{self} is damaged or cut short: {str(error).strip().rstrip('.')}."
                raise InputError(cause, COPY_AGAIN) from error
            if is_url(self.url):  # each store's client has exceptions of its own
                raise TransientError(f"{self} cannot be {done}: {failure_reason(error)}.") from None
            raise

    def _digest_cache(self) -> Path | None:
        """Returns where this content's digest is cached, so that a run need not read all the old logs."""
        if is_url(self.url):
            return None
        with self.naming_faults():
            status = Path(self.url).stat()
        if status.st_size < _MIN_CACHED_BYTES or time.time() - status.st_ctime < _MIN_CACHED_AGE:
            return None
        identity = (self.url, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return home() / "digests" / hashlib.sha256(ascii(identity).encode()).hexdigest()

    def _details(self) -> dict[str, Any]:
        with self.naming_faults():
            if not is_url(self.url):
                status = Path(self.url).stat()
                return {"size": status.st_size, "mtime": status.st_mtime_ns}
            system, path = file_system(self.url)
            system.invalidate_cache()
            return dict(system.info(path))

    @contextmanager
    def _open(self, ahead: int = _AHEAD_IN_ORDER) -> Iterator[Any]:
        if is_url(self.url):
            system, name = file_system(self.url)  # an archive closes when this is dropped
            file = system.open(name, "rb", block_size=0 if self.is_on_the_web else ahead)
        elif (path := Path(self.url)).exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{self} is a pipe or a device, which cannot be read twice. Save it to a file.")
        else:
            file = path.open("rb")
        with file:
            yield file
