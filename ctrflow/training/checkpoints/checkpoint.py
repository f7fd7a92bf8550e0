"""A run's whole state, in safetensors files and an index, which is replaced whole or not at all.

The index says which rows of which tensor each file holds, so any number of processes can read them back.
"""

import logging
import shutil
import uuid
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import torch
from pydantic import BaseModel, TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ctrflow.errors import InputError, NewerFormatError
from ctrflow.evaluation.metrics.calibration import Calibration
from ctrflow.records import Record, StoredRecord
from ctrflow.stages import digest, flush
from ctrflow.training.distributed.process_group import ALONE, ProcessGroup
from ctrflow.training.report import Validation
from ctrflow.training.tables.slices import RowRange, common_rows

log = logging.getLogger(__name__)

FILE_BYTES = 64 << 20  # about the most that a file holds, and so that the host needs for it


class Progress(BaseModel):
    """The state that is not in tensors."""

    step: int = 0  # how many are done
    plateaus: int = 0
    stale: int = 0  # validations since the best
    history: list[Validation] = []
    calibration: Calibration = Calibration()  # of the main task, for the best weights
    other_calibrations: list[Calibration] = []  # of the other tasks
    id_capacity: dict[str, int] = {}
    timed_steps: int = 0
    seconds: float = 0.0  # that those took


class File(Record):
    class Entry(Record):
        rows: tuple[int, int, int]  # start, stop and step
        row_shape: tuple[int, ...]

    path: str
    crc32: int
    tensors: dict[str, Entry]


class CheckpointIndex(StoredRecord):
    FILE: ClassVar[str] = "index.json"
    FORMAT: ClassVar[int] = 3  # 2 has one task
    OLDEST_FORMAT: ClassVar[int] = 2

    progress: Progress
    files: tuple[File, ...]
    sha256: str  # of the two above


_FILES = TypeAdapter(list[File])


def save_checkpoint(
    folder: Path,
    state: Mapping[str, RowRange],
    progress: Progress,
    device: torch.device,
    group: ProcessGroup = ALONE,
) -> None:
    """A full disk does not end the run, which may well finish without a checkpoint."""
    random = RowRange.common(_generator(device).get_state(), ALONE)
    own = {name: some for name, some in state.items() if not some.is_copy} | {_random(device, group): random}
    draft, files, fault = folder / group.texts(f"step-{progress.step}-{uuid.uuid4().hex[:8]}")[0], [], ""
    try:
        draft.mkdir(parents=True, exist_ok=True)
        files = [_write(draft / f"{group.rank}-{n}.safetensors", some) for n, some in enumerate(_packed(own))]
    except (OSError, SafetensorError) as error:
        fault = str(error)
    fault, listed = max(group.texts(fault)), group.texts(_FILES.dump_json(files).decode())
    if group.leads:
        files = [file for text in listed for file in _FILES.validate_json(text)]
        if fault := fault or _publish(
            draft, CheckpointIndex(progress=progress, files=tuple(files), sha256=digest([progress, files]))
        ):
            log.warning(
                "Warning: no checkpoint could be written to %s (%s). Training goes on.", folder, fault
            )
            shutil.rmtree(draft, ignore_errors=True)


def load_checkpoint(
    folder: Path, state: Mapping[str, RowRange], device: torch.device, group: ProcessGroup = ALONE
) -> Progress | None:
    """Fills `state`, a file at a time. If there is no usable checkpoint, it leaves it as it is."""
    if not group.all((folder / CheckpointIndex.FILE).exists()):
        return None
    try:
        index = CheckpointIndex.read(folder)
        as_stored = index.progress.model_dump(exclude_unset=True)  # without the fields that were added since
        is_whole = index.sha256 == digest([as_stored, index.files]) and _covers(index.files, state)
        is_whole = is_whole and all(
            _crc(folder / f.path) == f.crc32 for f in index.files[group.rank :: group.count]
        )
    except NewerFormatError:
        raise
    except (InputError, OSError):
        is_whole = False
    if not group.all(is_whole):
        log.warning("Warning: %s is damaged, so training starts again.", folder)
        return None
    for file in index.files:
        with safe_open(folder / file.path, "pt") as opened:
            for name, entry in file.tensors.items():
                if name == _random(device, group):
                    _generator(device).set_state(opened.get_tensor(name))
                elif name in state and common_rows(state[name].rows, rows := range(*entry.rows)):
                    state[name].take_from(RowRange(opened.get_tensor(name), rows))
    if group.leads:
        _remove_others(folder, Path(index.files[0].path).parent.name)
    return index.progress


def _packed(state: Mapping[str, RowRange]) -> Iterator[dict[str, RowRange]]:
    """What each file is to hold."""
    waiting: dict[str, RowRange] = {}
    size = 0
    for name, own in state.items():
        for piece in own.pieces(FILE_BYTES // own.values.element_size()):
            if waiting and (name in waiting or size + piece.values.nbytes > FILE_BYTES):
                yield waiting
                waiting, size = {}, 0
            waiting[name], size = piece, size + piece.values.nbytes
    yield waiting


def _write(path: Path, pieces: Mapping[str, RowRange]) -> File:
    # Copies, since a user's buffers may be views of one another, which safetensors refuses.
    form = torch.contiguous_format
    save_file(
        {name: own.values.to("cpu", memory_format=form, copy=True) for name, own in pieces.items()}, path
    )
    flush(path)
    entries = {
        name: File.Entry(rows=(rows.start, rows.stop, rows.step), row_shape=values.shape[1:])
        for name, (values, rows, _) in pieces.items()
    }
    return File(path=f"{path.parent.name}/{path.name}", crc32=_crc(path), tensors=entries)


def _publish(draft: Path, index: CheckpointIndex) -> str:
    """Returns what went wrong, if anything did."""
    try:
        index.write(draft)
        flush(draft / CheckpointIndex.FILE)
        (draft / CheckpointIndex.FILE).replace(draft.parent / CheckpointIndex.FILE)
    except OSError as error:
        return str(error)
    _remove_others(draft.parent, draft.name)
    return ""


def _remove_others(folder: Path, kept: str) -> None:
    for other in set(folder.glob("step-*")) - {folder / kept}:
        shutil.rmtree(other, ignore_errors=True)


def _covers(files: Sequence[File], state: Mapping[str, RowRange]) -> bool:
    found = dict.fromkeys(state, 0)
    for name, entry in (item for file in files for item in file.tensors.items()):
        if name in state and entry.row_shape == state[name].values.shape[1:]:
            found[name] += len(common_rows(state[name].rows, range(*entry.rows)))
    return all(found[name] == len(own.rows) for name, own in state.items())


def _crc(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def _random(device: torch.device, group: ProcessGroup) -> str:
    return f"random.{device.type}.{group.rank}"


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
