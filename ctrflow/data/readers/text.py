"""Reading a text file of any encoding and line end as blocks of whole UTF-8 lines."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain, pairwise

from ctrflow.data.sources.data_file import DataFile
from ctrflow.errors import InputError, Remedy

MAX_ROW_BYTES = 4 << 20
BLOCK_BYTES = MAX_ROW_BYTES  # no more, so that only a block's first line can be over the limit
TOO_LONG = "the row is over the limit of 4 MB, or has a quote that is never closed."
# A spreadsheet may end in a million empty rows. A small compressed file may hold billions.
MAX_EMPTY_LINES, MAX_EMPTY_BYTES = 2_000_000, 256 << 20
EMPTY_LINES_PER_ROW, EMPTY_BYTES_PER_ROW = 10, 1000  # allowed beyond those

# UTF-32's come first, since one of them starts with one of UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class LineTooLong(Exception):
    """The line after the last block is over the limit. The caller knows which row that is, and reports it."""


def refuse_emptiness(file: DataFile, rows: int, empty_lines: int, empty_bytes: int) -> None:
    """Raises InputError if a file's counts so far are nearly all empty lines. Call it after each block."""
    if (
        empty_lines > MAX_EMPTY_LINES + EMPTY_LINES_PER_ROW * rows
        or empty_bytes > MAX_EMPTY_BYTES + EMPTY_BYTES_PER_ROW * rows
    ):
        raise InputError(
            f"{file} is almost empty: it starts with {rows:,} row(s) among {empty_lines:,} lines "
            f"({empty_bytes >> 20:,} MB) that are blank or repeat the header. Remove those lines."
        )


def blocks(file: DataFile, encoding: str | None, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    """Yields the file as UTF-8, in blocks of about `size` bytes. Every line ends with a single line feed."""
    rest = b""
    for piece, following in pairwise(chain(_pieces(file, encoding, size), [b""])):
        data = rest + piece
        if b"\r" in data:
            held = b"\r" if following and data.endswith(b"\r") else b""  # it may be half of a CRLF
            data = data.removesuffix(held).replace(b"\r\n", b"\n").replace(b"\r", b"\n") + held
        if not following and not data.endswith(b"\n"):
            data += b"\n"
        end = data.rfind(b"\n") + 1
        if (data.find(b"\n") if end else len(data)) > MAX_ROW_BYTES:
            raise LineTooLong
        if end:
            yield _as_utf8(data[:end], file, encoding)
        rest = data[end:]


def _pieces(file: DataFile, encoding: str | None, size: int) -> Iterator[bytes]:
    with file.stream() as stream:
        if wide := _wide_encoding(stream.peek(64)[:64], encoding):
            text = io.TextIOWrapper(stream, wide, newline="")
            try:
                while piece := text.read(size // 4):
                    yield piece.encode()
            except UnicodeError as error:
                remedy = Remedy("Check data.encoding.", flags="Check --encoding.")
                raise InputError(f"{file} is not {wide} throughout: {error}.", remedy) from None
        else:
            while data := stream.read(size):
                yield data


def _wide_encoding(start: bytes, named: str | None) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if named and _is_wide(named) and named.endswith(("le", "be")) and b"\0" in start:
        return named
    if re.match(rb"([^\0]\0){3}", start):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(\0[^\0]){3}", start) else None


def _is_wide(encoding: str) -> bool:
    return encoding.startswith(("utf-16", "utf-32"))


def _as_utf8(block: bytes, file: DataFile, encoding: str | None) -> bytes:
    """Converts a block to UTF-8. If it is mostly UTF-8, its stray bytes are left to be reported by row."""
    if block.isascii():
        return block
    block = block.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
    valid = block.decode(errors="ignore")
    stray = len(block) - len(valid.encode())
    if not stray or encoding in ("utf-8", "utf-8-sig"):
        return block
    if not encoding or _is_wide(encoding):
        accents = len(valid) - len(valid.encode("ascii", "ignore"))
        if stray <= accents or (accents and any(map(_is_utf8_with_accents, block.split(b"\n")))):
            return block
        encoding = "UTF-8"  # no other is guessed, since the same bytes are valid in many
    try:
        return block.decode(encoding).encode()
    except UnicodeDecodeError as error:
        near = block[max(error.start - 20, 0) : error.start + 20]
        examples = "such as cp1252 for Western Europe and Latin-1, or cp1250 for Central Europe"
        remedy = Remedy(
            f"Name its encoding in data.encoding, {examples}.",
            flags=f"Name its encoding in --encoding, {examples}.",
        )
        raise InputError(f"{file} is not {encoding}, near {near!r}.", remedy) from None


def _is_utf8_with_accents(line: bytes) -> bool:
    return not line.isascii() and line.decode(errors="ignore").encode() == line
