"""Reading the small files that describe a pipeline, such as its config or a HugeCTR model file."""

from pathlib import Path

MAX_BYTES = 1 << 20


def read_small(path: Path, kind: str) -> bytes:
    """Returns a file's bytes, or raises a ValueError that names its `kind` if it has over MAX_BYTES.

    A larger file is not read to its end, since it may be a log that was named by mistake.
    """
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise ValueError(f"it is over 1 MB, too large for a {kind}")
    return text
