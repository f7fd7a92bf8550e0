"""Reading a text file as batches of lines."""

import io
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ctrflow.data.readers.file_end import FileEnd, as_cut_short
from ctrflow.data.sources.data_file import DataFile
from ctrflow.errors import InputError, Remedy, quote
from ctrflow.wording import counted

MAX_ROW_BYTES = BATCH_CHARACTERS = 4 << 20
# A spreadsheet may end in a million empty rows. A small compressed file may hold billions.
MAX_EMPTY_LINES, MAX_EMPTY_BYTES = 2_000_000, 256 << 20
EMPTY_LINES_PER_ROW, EMPTY_BYTES_PER_ROW = 10, 1000  # allowed beyond those
_MARK = "\ufeff"  # the byte-order mark, which files that were joined end to end have in the middle too
_HALF_A_CHARACTER = ("truncated data", "unexpected end of data")  # the reasons that UTF-16 and UTF-32 give
_NAME_IT = "Name its encoding in {encoding}, such as cp1252 (Western Europe), cp1250 (Central) or utf-16."
_FORMATS = (
    "The formats are Parquet, ORC, Arrow, JSON Lines and delimited text such as CSV, either plain or "
    "compressed with gzip, zstd, bzip2 or LZ4. If this is delimited text without a header, name its columns "
    "in {columns}. For another separator, set {separator}, and for text that is not UTF-8, {encoding}."
)


def read_lines(
    file: DataFile,
    encoding: str | None,
    size: int = BATCH_CHARACTERS,
    span: range | None = None,
    before: int = 0,
    end: FileEnd | None = None,
) -> Iterator[pa.Array]:
    """Yields the lines in string arrays of about `size` characters. Each line ends with one line feed.

    With a `span`, only those bytes of a plain local file are read, and `before` lines come before them.
    `end` is told of a last line without a line end, before that line is yielded.
    """
    fault = f"is not {encoding or 'UTF-8'}"
    with file.stream() if span is None else file.stream_of(span) as stream:
        # A byte that the encoding lacks becomes a surrogate, so that `encode` tells which line has it.
        text = io.TextIOWrapper(stream, encoding or "utf-8", errors="surrogateescape")
        try:
            while block := text.read(size) + text.readline(MAX_ROW_BYTES + 1):
                block = block.removeprefix(_MARK).replace("\n" + _MARK, "\n")
                if not before and "\0" in block[: block.find("\n") + 1 or None]:
                    raise unsupported(file, fault)
                data = (block if block.endswith("\n") else block + "\n").encode()
                offsets = np.append(0, 1 + np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")))
                for line in np.flatnonzero(np.diff(offsets) > MAX_ROW_BYTES + 1):
                    raise InputError(f"{file}, line {before + line + 1}: the row is over the limit of 4 MB.")
                before += len(offsets) - 1
                if end and not block.endswith("\n"):
                    end.is_open = True
                yield pa.StringArray.from_buffers(
                    len(offsets) - 1, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data)
                )
        except UnicodeError as error:
            if isinstance(error, UnicodeEncodeError) and (line := before + block.count("\n", 0, error.start)):
                bad = InputError(f"{file}, line {line + 1}: the text {fault}.", Remedy.with_keys(_NAME_IT))
                is_last_character = error.end == len(block)  # so the block has no line end
                raise (as_cut_short(bad) if is_last_character else bad) from None
            if isinstance(error, UnicodeDecodeError) and error.reason in _HALF_A_CHARACTER:
                raise as_cut_short(InputError(f"{file} ends in the middle of a character.")) from None
            raise unsupported(file, fault) from None


def unsupported(file: DataFile, fault: str) -> InputError:
    """Returns the one error for a file without a table. `fault` is what else may be wrong with it."""
    with file.stream() as stream:
        start = re.sub(b"\0+", b"\0", stream.read(200)).decode(errors="backslashreplace")
    cause = f"{file} is in no format that ctrflow reads, or {fault}. It begins with {quote(start)}."
    return InputError(cause, Remedy.with_keys(_FORMATS))


def joined(lines: pa.Array) -> pa.Buffer:
    """Returns the bytes of a string array's lines, end to end and without a copy."""
    _, offsets, data = lines.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[lines.offset, lines.offset + len(lines)]]
    return data[start:stop]


class EmptyLines:
    """Counts one file's lines that hold no row, and refuses a file that has hardly any others."""

    def __init__(self, file: DataFile, earlier_rows: int = 0) -> None:
        """For a piece of a file, `earlier_rows` are the lines before the piece, which all count as rows."""
        self._file, self._rows, self._lines, self._bytes = file, earlier_rows, 0, 0

    def drop(self, lines: pa.Array, is_empty: np.ndarray) -> pa.Array:
        """Returns the lines of a batch that are not marked as empty."""
        rows = lines.filter(~is_empty) if is_empty.any() else lines
        self._rows, self._lines = self._rows + len(rows), self._lines + len(lines) - len(rows)
        self._bytes += len(joined(lines)) - len(joined(rows))
        if (
            self._lines > MAX_EMPTY_LINES + EMPTY_LINES_PER_ROW * self._rows
            or self._bytes > MAX_EMPTY_BYTES + EMPTY_BYTES_PER_ROW * self._rows
        ):
            raise InputError(
                f"{self._file} is almost empty: it starts with {counted(self._rows, 'row')} among "
                f"{self._lines:,} lines ({self._bytes >> 20:,} MB) that are blank or repeat the header. "
                "Remove those lines."
            )
        return rows
