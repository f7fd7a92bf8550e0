"""The one message for a file in which no reader finds a table."""

import re

from ctrflow.data.sources.data_file import DataFile
from ctrflow.errors import InputError, Remedy, quote

ENCODINGS = "Name its encoding in {}, such as cp1252 (Western Europe), cp1250 (Central Europe) or utf-16."
_FORMATS = (
    "The formats are Parquet, ORC, Arrow, JSON Lines and delimited text such as CSV, either plain or "
    "compressed with gzip, zstd, bzip2 or LZ4. If this is delimited text without a header, name its columns "
    "in {0}columns. For another separator, set {0}separator, and for text that is not UTF-8, {0}encoding."
)


def unsupported(file: DataFile, fault: str = "") -> InputError:
    """Returns an error that shows how the file begins, and lists the formats that are read.

    `fault` says what is wrong with the file if it is delimited text after all.
    """
    with file.stream() as stream:
        start = re.sub(b"\0+", b"\0", stream.read(200)).decode(errors="backslashreplace")
    remedy = Remedy(_FORMATS.format("data."), flags=_FORMATS.format("--"))
    cause = f"{file} is in no format that ctrflow reads" + (f", or {fault}" if fault else "")
    return InputError(f"{cause}. It begins with {quote(start)}.", remedy)
