"""Checkpoints: a training's whole state, in safetensors files and an index that is replaced atomically.

The index says which rows of which tensor each file holds, so any number of processes can read them back.
"""

import logging
import shutil
import uuid
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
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

FILE_BYTES = 64 << 20  # about the largest size of a file, which bounds the host memory that saving takes


class Progress(BaseModel):
    """The part of a training's state that is not in tensors."""

    step: int = 0  # how many steps are done
    plateaus: int = 0  # how often validation has stalled, for `decay: plateau`
    stale: int = 0  # validations since the last gain, apart from those in the warm-up
    history: list[Validation] = []
    calibration: Calibration = Calibration()  # the main task's, for the best weights
    other_calibrations: list[Calibration] = []  # the other tasks', in order
    id_capacity: dict[str, int] = {}  # `CapturedStep.capacity`
    timed_steps: int = 0  # the steps that count for the reported speed
    seconds: float = 0.0  # the time that the timed steps took


class File(Record):
    """The index's entry for one safetensors file."""

    class Entry(Record):
        """The rows of one tensor that the file holds."""

        rows: tuple[int, int, int]  # start, stop and step
        row_shape: tuple[int, ...]

    path: str  # relative to the checkpoint's folder
    crc32: int
    tensors: dict[str, Entry]


class CheckpointIndex(StoredRecord):
    """The file that makes a checkpoint valid. It is put in place last, after all the files that it lists."""

    FILE: ClassVar[str] = "index.json"
    FORMAT: ClassVar[int] = 3  # format 2 has only one task
    OLDEST_FORMAT: ClassVar[int] = 2

    progress: Progress
    files: tuple[File, ...]
    sha256: str  # the digest of `progress` and `files`


_FILES = TypeAdapter(list[File])


def save_checkpoint(
    folder: Path,
    state: Mapping[str, RowRange],
    progress: Progress,
    device: torch.device,
    group: ProcessGroup = ALONE,
) -> None:
    """Replace the checkpoint in `folder` with `state`, `progress` and the device's random generator.

    Every process must call this. A failure to write, such as a full disk, only logs a warning, since the
    training may well finish without a checkpoint.
    """
    random = RowRange.common(_generator(device).get_state(), ALONE)
    to_save = {name: part for name, part in state.items() if not part.is_copy}
    to_save[_random_name(device, group)] = random
    draft = folder / group.texts(f"step-{progress.step}-{uuid.uuid4().hex[:8]}")[0]  # the leader's name
    files, fault = [], ""
    try:
        draft.mkdir(parents=True, exist_ok=True)
        files = [
            _write(draft / f"{group.rank}-{n}.safetensors", pieces)
            for n, pieces in enumerate(_packed(to_save))
        ]
    except (OSError, SafetensorError) as error:
        fault = str(error)
    fault = max(group.texts(fault))  # empty only if no process failed
    listed = group.texts(_FILES.dump_json(files).decode())
    if group.leads:
        files = [file for text in listed for file in _FILES.validate_json(text)]
        if not fault:
            index = CheckpointIndex(progress=progress, files=tuple(files), sha256=digest([progress, files]))
            fault = _publish(draft, index)
        if fault:
            log.warning(
                "Warning: no checkpoint could be written to %s (%s). Training goes on.", folder, fault
            )
            shutil.rmtree(draft, ignore_errors=True)


def load_checkpoint(
    folder: Path, state: Mapping[str, RowRange], device: torch.device, group: ProcessGroup = ALONE
) -> Progress | None:
    """Fill `state` and the random generator from the checkpoint in `folder`, and return its progress.

    Every process must call this. If the checkpoint is missing or damaged, nothing changes and the result is
    None.
    """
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
                if name == _random_name(device, group):
                    _generator(device).set_state(opened.get_tensor(name))
                elif name in state and common_rows(state[name].rows, range(*entry.rows)):
                    state[name].take_from(RowRange(opened.get_tensor(name), range(*entry.rows)))
    if group.leads:
        _remove_others(folder, Path(index.files[0].path).parent.name)
    return index.progress


def lacks(folder: Path, prefix: str) -> bool:
    """Whether `folder` has a checkpoint in which no tensor's name begins with `prefix`."""
    with suppress(InputError, OSError):  # `load_checkpoint` reports those
        files = CheckpointIndex.read(folder).files
        return not any(name.startswith(prefix) for file in files for name in file.tensors)
    return False


def _packed(state: Mapping[str, RowRange]) -> Iterator[dict[str, RowRange]]:
    """Divide the state into the contents of files. A large tensor is spread over several."""
    waiting: dict[str, RowRange] = {}
    size = 0
    for name, part in state.items():
        for piece in part.pieces(FILE_BYTES // part.values.element_size()):
            if waiting and (name in waiting or size + piece.values.nbytes > FILE_BYTES):
                yield waiting
                waiting, size = {}, 0
            waiting[name], size = piece, size + piece.values.nbytes
    yield waiting


def _write(path: Path, pieces: Mapping[str, RowRange]) -> File:
    # The tensors are copied, since a custom model's buffers may share memory, which safetensors refuses.
    form = torch.contiguous_format
    save_file(
        {name: part.values.to("cpu", memory_format=form, copy=True) for name, part in pieces.items()}, path
    )
    flush(path)
    entries = {
        name: File.Entry(rows=(rows.start, rows.stop, rows.step), row_shape=values.shape[1:])
        for name, (values, rows, _) in pieces.items()
    }
    return File(path=f"{path.parent.name}/{path.name}", crc32=_crc(path), tensors=entries)


def _publish(draft: Path, index: CheckpointIndex) -> str:
    """Put the index in place, and remove older checkpoints. Returns the error's text, or "" on success."""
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
    """Whether the files hold every row of `state`, in the right shape."""
    found = dict.fromkeys(state, 0)
    for name, entry in (item for file in files for item in file.tensors.items()):
        if name in state and entry.row_shape == state[name].values.shape[1:]:
            found[name] += len(common_rows(state[name].rows, range(*entry.rows)))
    return all(found[name] == len(part.rows) for name, part in state.items())


def _crc(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def _random_name(device: torch.device, group: ProcessGroup) -> str:
    return f"random.{device.type}.{group.rank}"


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
