"""The one message for a file in which no reader finds a table."""

from ctrflow.data.sources.data_file import DataFile
from ctrflow.errors import InputError, Remedy, quote

ENCODINGS = "Name its encoding in {}, such as cp1252 (Western Europe), cp1250 (Central Europe) or utf-16."
_FORMATS = (
    "ctrflow reads Parquet, ORC, Arrow, JSON Lines and delimited text such as CSV, either plain or "
    "compressed with gzip, zstd, bzip2 or LZ4. If this is delimited text without a header, name its columns "
    "in {0}columns. For another separator, set {0}separator, and for text that is not UTF-8, {0}encoding."
)


def unsupported(file: DataFile, fault: str = "is in no format that ctrflow reads") -> InputError:
    """Returns an error that shows how the file begins, and lists the formats that are read."""
    with file.stream() as stream:
        start = stream.read(200).decode(errors="backslashreplace")
    remedy = Remedy(_FORMATS.format("data."), flags=_FORMATS.format("--"))
    return InputError(f"{file} {fault}: it begins with {quote(start)}.", remedy)
