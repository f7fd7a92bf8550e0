"""Reading the small files that describe a pipeline."""

from pathlib import Path

MAX_BYTES = 1 << 20


def read_small(path: Path, kind: str) -> bytes:
    """Refuses a larger file without reading it all, as when a log was named by mistake."""
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise ValueError(f"it is over 1 MB, too large for a {kind}")
    return text
