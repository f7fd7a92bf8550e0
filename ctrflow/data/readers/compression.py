"""Decompressing files. The codec is recognised by the first bytes, and not by the file's name."""

import io
import re
from typing import Any

import pyarrow as pa

START_BYTES = 8

_CODECS = {
    rb"\x1f\x8b": "gzip",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"[\x50-\x5f]\x2a\x4d\x18": "zstd",  # a skippable frame, with which pzstd starts
    rb"BZh\d1AY": "bz2",
    rb"\x04\x22\x4d\x18": "lz4",
}


def codec_of(start: bytes) -> str | None:
    """Returns Arrow's name for the codec that a file's first START_BYTES show, or None."""
    return next((codec for magic, codec in _CODECS.items() if re.match(magic, start)), None)


def decompressed(file: Any) -> io.BufferedIOBase:
    """Returns a stream of a file's decompressed bytes. A file that is not compressed is read as it is."""
    raw = io.BufferedReader(_Forwards(file))
    if codec := codec_of(raw.peek(START_BYTES)):
        return io.BufferedReader(_Forwards(pa.CompressedInputStream(raw, codec)))
    return raw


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
