"""The task that scores files into one Parquet file."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from ctrflow.bundle.files import score_files
from ctrflow.bundle.replaying import replay_files
from ctrflow.bundle.scoring import Bundle, Device
from ctrflow.config.data import DataConfig, FileFormat
from ctrflow.config.location import Location
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.sources.locations import find_data
from ctrflow.data.sources.source import open_clicks
from ctrflow.data.sources.urls import is_url
from ctrflow.data.values.columns import Column
from ctrflow.environment import home
from ctrflow.errors import InputError, quote
from ctrflow.registry.reference import Reference
from ctrflow.registry.versions import CHAMPION, open_model
from ctrflow.tasks.results import ScoreResult
from ctrflow.tasks.task import stage
from ctrflow.wording import counted

PLACE = pa.schema({"file": pa.string(), "row": pa.int64()})  # the columns that say where a row came from


@stage
def score_to_parquet(
    name: str,
    version: int | None,
    data: Location,
    output: str,
    keep: Sequence[str],
    base: Path,
    replay: bool,
    device: Device,
    logs: DataConfig,
) -> ScoreResult:
    """Scores the files at `data` with a version of the model `name`, or with its champion.

    `output` appears whole or not at all. `keep` names the input columns to copy into it, and `base` is the
    folder that local paths are relative to. With `replay`, the rows are replayed as in training, and get
    the labels that they lack from the click files of `logs`.
    """
    kept = [Column(name=column, role="group", nulls=()) for column in dict.fromkeys(keep)]
    output = output.replace("{date}", f"{datetime.now(UTC):%Y-%m-%d}")
    target = DataFile(output if is_url(output) else str(base / Path(output).expanduser()))
    files = find_data(data, base)
    if _real(target) in map(_real, files):
        raise InputError(f"{target} is among the files to score, and would be lost. Name another output.")
    with open_model(name) as model:
        version = Reference(name, CHAMPION, version).resolve(model)
        bundle = Bundle(model.bundle(version), device, is_for_batches=True)
    outputs = bundle.signature.output_names
    for column in (column for column in keep if column in (*outputs, *PLACE.names)):
        raise InputError(f"The column {quote(column)} cannot be kept, since the output has one of that name.")
    schema = pa.schema(
        [
            *(pa.field(output, pa.float32()) for output in outputs),
            *PLACE,
            *(pa.field(c.name, pa.string()) for c in kept),
        ],
        {"ctrflow.model": f"{name}/{version}"},
    )
    if replay:
        scored = replay_files(bundle, files, FileFormat(), kept, open_clicks(logs, base))
    else:
        scored = score_files(bundle, files, FileFormat(), kept)
    rows, total = 0, 0.0
    with _replacing(target) as draft, draft.open("wb") as out, pq.ParquetWriter(out, schema) as writer:
        for file, table, numbers, scores in scored:
            copied = [table[column.key].cast(pa.string()) for column in kept]
            writer.write_table(
                pa.table(
                    [
                        *bundle.signature.by_name(scores).values(),
                        pa.repeat(str(file), len(scores)),
                        numbers,
                        *copied,
                    ],
                    schema=schema,
                )
            )
            rows += len(scores)
            total += float(scores[:, 0].sum(dtype=float))
    reason = (
        f"{counted(rows, 'row was', 'rows were')} scored from {counted(len(files), 'file')} into {target}"
    )
    return ScoreResult(
        name=name,
        version=version,
        reason=reason,
        rows=rows,
        output=str(target),
        mean_score=total / max(rows, 1),
    )


def _real(file: DataFile) -> str:
    return file.url if is_url(file.url) else os.path.realpath(file.url)


@contextmanager
def _replacing(target: DataFile) -> Iterator[Path]:
    """Yields a temporary path, whose file replaces `target` if the block succeeds."""
    folder = home() if is_url(target.url) else Path(target.url).parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".scores-", dir=folder)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"{target} cannot be written: {error.strerror}.") from None
    with scratch:
        draft = Path(scratch.name) / "scores.parquet"
        yield draft
        if is_url(target.url):
            with target.naming_faults("written"):
                system, path = fsspec.core.url_to_fs(target.url)
                system.put_file(str(draft), path)
        else:
            draft.replace(target.url)
