"""Writing scores as CSV, for `ctrflow predict`."""

import csv
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from ctrflow.bundle.files import ScoredTable
from ctrflow.bundle.format.signature import Signature
from ctrflow.data.sources.data_file import DataFile
from ctrflow.errors import InputError


def write_scores(signature: Signature, scored: Iterable[ScoredTable], out: TextIO) -> int:
    """Writes a header and a line for each scored row, with a column for each output. Counts the rows."""
    outputs, line = signature.output_names, io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(outputs)
    header = line.getvalue()  # held back, so that a file refused at once prints nothing
    written = 0
    for rows in scored:
        columns = (scores.astype(str) for scores in signature.by_name(rows.scores).values())
        out.write(header + "\n".join(map(",".join, zip(*columns, strict=True))) + "\n")
        header, written = "", written + len(rows.scores)
    out.write(header)
    return written


@contextmanager
def replacing(output: Path, sources: Sequence[DataFile]) -> Iterator[TextIO]:
    """Yields a temporary file, which replaces `output` only if the block succeeds.

    It raises an InputError if `output` is one of the `sources`, or is no fit name for a CSV file.
    """
    on_disk = (file.url for file in sources if os.path.exists(file.url))  # noqa: PTH110 (a URL may be too long)
    if output.exists() and any(map(output.samefile, on_disk)):
        raise InputError(f"{output} is the input file, and would be lost. Give -o another name.")
    if output.exists() and not output.is_file():
        raise InputError(f"{output} is a folder or a device. Give -o the name of a file.")
    if output.suffix in (".parquet", ".gz", ".zst", ".bz2"):
        raise InputError(
            f"Scores are written as plain CSV, so {output} would be misnamed. Use .csv, or `ctrflow score`."
        )
    draft = output.resolve().with_name(f".{output.name}.{os.getpid()}")
    try:
        out = draft.open("w")
    except OSError as error:
        raise InputError(f"{output} cannot be written: {error.strerror}.") from error
    try:
        with out:
            yield out
        draft.replace(output.resolve())
    finally:
        draft.unlink(missing_ok=True)
