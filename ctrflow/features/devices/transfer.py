"""Copying checked columns to a GPU, and texts and arrays back, through pinned memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ctrflow.data.storage.dictionaries import whole
from ctrflow.data.storage.gathering import Gathering
from ctrflow.features.devices.base import Values
from ctrflow.kernels.text.texts import Texts


@dataclass(frozen=True)
class Ids:
    """A column of ids on a GPU. It has the dictionaries of all its partitions, so texts may repeat."""

    texts: Texts
    places: Tensor  # [cells] int32: each cell's index in `texts`, or the count of those for a null

    def __len__(self) -> int:
        return len(self.places)

    def take(self, rows: Tensor) -> "Ids":
        """Returns the cells with these indices."""
        return Ids(self.texts, self.places[rows])


class _Upload:
    """Arrays that are filled from Arrow's buffers in pinned memory, and then sent to a device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._gathering, self._staged = device, Gathering(), list[Tensor]()

    def cells(
        self, pieces: Sequence[pa.Array], kind: torch.dtype, before: Sequence[int] | None = None
    ) -> None:
        """Adds one array with the numbers of all pieces, or with their indices into a joined dictionary.

        For indices, `before` has where each piece's dictionary starts, and then the index that a null gets.
        """
        before = before or [0] * (len(pieces) + 1)
        for piece, out, plus in zip(pieces, self._new(list(map(len, pieces)), kind), before, strict=False):
            self._gathering.add(piece, out, plus, before[-1])

    def offsets(self, pieces: Sequence[pa.Array]) -> list[tuple[int, int]]:
        """Adds the int64 offsets of all pieces' texts or lists. Returns each piece's first and last one."""
        zero, *outs = self._new([1, *map(len, pieces)], torch.int64)
        zero[0] = total = 0
        spans = []
        for piece, out in zip(pieces, outs, strict=True):
            kind, buffer = pa.int64() if piece.type == pa.large_string() else pa.int32(), piece.buffers()[1]
            own = (
                np.frombuffer(buffer, f"i{kind.byte_width}")
                if len(piece)
                else np.zeros(piece.offset + 1, int)
            )
            spans.append((first := int(own[piece.offset]), last := int(own[piece.offset + len(piece)])))
            self._gathering.add_buffer(buffer, kind, piece.offset + 1, out, total - first)
            total += last - first
        return spans

    def texts(self, pieces: Sequence[pa.Array]) -> None:
        """Adds two arrays: the offsets of all pieces' texts, and their bytes."""
        spans = self.offsets(pieces)
        outs = self._new([last - first for first, last in spans], torch.uint8)
        for piece, (first, _), out in zip(pieces, spans, outs, strict=True):
            self._gathering.add_buffer(piece.buffers()[2], pa.uint8(), first, out)

    def send(self) -> list[Tensor]:
        """Fills the arrays, and returns them on the device. torch reuses the pinned memory after the copy."""
        self._gathering.run()
        return [staged.to(self._device, non_blocking=True) for staged in self._staged]

    def _new(self, sizes: Sequence[int], kind: torch.dtype) -> list[np.ndarray]:
        self._staged.append(torch.empty(sum(sizes), dtype=kind, pin_memory=self._device.type == "cuda"))
        out = self._staged[-1].numpy()
        return [out[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]


def upload_column(columns: Sequence[pa.ChunkedArray], device: torch.device) -> Values:
    """Returns one checked column of several partitions, whose types may be narrowed, as one on the device."""
    pieces, upload = list(map(whole, columns)), _Upload(device)
    lists = pieces if pa.types.is_list(pieces[0].type) else None
    if lists:
        pieces = [piece.flatten() for piece in lists]
        upload.offsets(lists)
    if not pa.types.is_dictionary(pieces[0].type):
        upload.cells(pieces, torch.float64)
        return Values(*upload.send())
    dictionaries = [piece.dictionary for piece in pieces]
    upload.cells(pieces, torch.int32, list(accumulate(map(len, dictionaries), initial=0)))
    upload.texts(dictionaries)
    *bag_offsets, places, offsets, data = upload.send()
    return Values(Ids(Texts(data, offsets[:-1], offsets.diff()), places), *bag_offsets)


def upload_texts(texts: pa.Array, device: torch.device) -> Texts:
    """Returns an Arrow string array without nulls on the device."""
    (upload := _Upload(device)).texts([texts])
    offsets, data = upload.send()
    return Texts(data, offsets[:-1], offsets.diff())


def download(values: Tensor) -> np.ndarray:
    """Returns a tensor as a host array."""
    return torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda).copy_(values).numpy()


def download_texts(texts: Texts) -> pa.Array:
    """Returns texts as an Arrow array of large strings, in ordinary memory."""
    packed = texts.packed()
    offsets = np.append(packed.starts.cpu().numpy(), len(packed.data))
    return pa.LargeStringArray.from_buffers(
        len(texts), *map(pa.py_buffer, (offsets, packed.data.cpu().numpy()))
    )
