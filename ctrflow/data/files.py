"""Finding raw files, and reading them as checked tables."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.data import delimited
from ctrflow.data.columns import Column, check, require
from ctrflow.errors import InputError, suggest

PARQUET_BATCH_ROWS = 65_536


def find_files(pattern: str, base: Path) -> list[Path]:
    """The files that a file name, folder or glob means, in natural order: day_2 comes before day_10."""
    if "://" in pattern:
        raise InputError("data.path is a URL, but only local files can be read. Copy the data here.")
    relative = Path(os.path.expanduser(pattern))  # noqa: PTH111 (Path's raises on an unknown user)
    path = base / relative
    if path.is_file():
        return [path]
    # Path.glob takes no absolute pattern.
    matches = [relative] if path.is_dir() else glob.glob(str(relative), root_dir=base, recursive=True)  # noqa: PTH207
    named = set(relative.parts)
    wanted = [match for match in matches if not any(map(_is_bookkeeping, set(Path(match).parts) - named))]
    files = {file for match in wanted for file in _files_under(base / match)}
    if not files:
        beside = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggest(path.name, beside) if beside and not path.is_dir() else ""
        raise InputError(
            f"No data file is at {path}. data.path counts from the config's folder. {hint}".strip()
        )
    return sorted(files, key=lambda file: (_natural(str(file)), file))


def check_header(path: Path, columns: Sequence[Column]) -> None:
    with _naming(path):
        wanted = [column.name for column in columns]
        names = pq.read_schema(path).names if _is_parquet(path) else delimited.header(path, wanted)[0]
    require(columns, names, str(path))


def read_file(path: Path, columns: Sequence[Column]) -> Iterator[pa.Table]:
    """Every row of a CSV, TSV or Parquet file, in order, a checked table at a time."""
    check_header(path, columns)
    names = list(dict.fromkeys(column.name for column in columns))
    rows = 0
    with _naming(path):
        if _is_parquet(path):
            batches = pq.ParquetFile(path).iter_batches(PARQUET_BATCH_ROWS, columns=names)
        else:
            batches = delimited.batches(path, names, [c.name for c in columns if c.role == "dense"])
        for batch in filter(len, batches):
            yield check({name: batch[name] for name in names}, columns, str(path), rows)
            rows += len(batch)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except (OSError, pa.ArrowInvalid) as error:
        raise InputError(f"{path} is damaged or cut short: {str(error).strip()}") from error


def _is_parquet(path: Path) -> bool:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file.")
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _files_under(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for child in path.iterdir():
            if not _is_bookkeeping(child.name):
                yield from _files_under(child)
    else:
        yield path


def _is_bookkeeping(name: str) -> bool:
    """Such as Spark's _SUCCESS and _temporary."""
    return name.startswith((".", "_"))


def _natural(text: str) -> list[int | str]:
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", text))]
