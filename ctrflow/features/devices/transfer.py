"""Copying checked columns to a GPU, and texts and arrays back, through pinned memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ctrflow.data.storage.dictionaries import fill_nulls, whole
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


def upload(pieces: Sequence[np.ndarray], device: torch.device, kind: type | None = None) -> Tensor:
    """Returns flat arrays end to end on the device, in the NumPy type `kind` or else their own."""
    staged = _staging(sum(map(len, pieces)), np.dtype(kind or pieces[0].dtype), device)
    np.concatenate(pieces, out=staged.numpy(), casting="unsafe")
    return staged.to(device, non_blocking=True)


def download(values: Tensor) -> np.ndarray:
    """Returns a tensor as a host array."""
    return torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda).copy_(values).numpy()


def upload_texts(pieces: Sequence[pa.Array], device: torch.device) -> Texts:
    """Returns Arrow string arrays without nulls as one array of texts."""
    data, lengths = [], []
    for piece in pieces:
        _, offsets, content = piece.buffers()
        kind = np.int64 if piece.type == pa.large_string() else np.int32
        ends = np.frombuffer(offsets or bytes(8), kind)[piece.offset :][: len(piece) + 1]
        data.append(np.frombuffer(content or b"", np.uint8)[ends[0] : ends[-1]])
        lengths.append(ends[1:] - ends[:-1])
    return Texts.of_lengths(upload(data, device), upload(lengths, device, np.int32))


def download_texts(texts: Texts) -> pa.Array:
    """Returns texts as an Arrow array of large strings, in ordinary memory."""
    packed = texts.packed()
    offsets = np.append(packed.starts.cpu().numpy(), len(packed.data))
    return pa.LargeStringArray.from_buffers(
        len(texts), *map(pa.py_buffer, (offsets, packed.data.cpu().numpy()))
    )


def upload_column(columns: Sequence[pa.ChunkedArray], device: torch.device) -> Values:
    """Returns one checked column of several partitions, whose types may be narrowed, as one on the device."""
    pieces, offsets = list(map(whole, columns)), None
    if pa.types.is_list(pieces[0].type):
        lengths = [np.zeros(1, np.int32), *(np.diff(piece.offsets.to_numpy()) for piece in pieces)]
        pieces, offsets = [piece.flatten() for piece in pieces], upload(lengths, device).cumsum(0)
    if not pa.types.is_dictionary(pieces[0].type):
        is_narrow = all(piece.type.bit_width <= 16 or piece.type == pa.float32() for piece in pieces)
        return Values(_upload_cells(pieces, (np.float32 if is_narrow else np.float64)(np.nan), device))
    dictionaries = [piece.dictionary for piece in pieces]
    sizes = np.array([(len(piece), len(texts)) for piece, texts in zip(pieces, dictionaries, strict=True)])
    cells, entries = upload([sizes.T.ravel()], device, np.int32).view(2, -1)
    own = _upload_cells([piece.indices for piece in pieces], np.int32(-1), device)
    before = (entries.cumsum(0) - entries).int().repeat_interleave(cells, output_size=len(own))
    places = torch.where(own < 0, int(sizes[:, 1].sum()), own + before)
    return Values(Ids(upload_texts(dictionaries, device), places), offsets)


def _upload_cells(pieces: Sequence[pa.Array], null: np.generic, device: torch.device) -> Tensor:
    staged, start = _staging(sum(map(len, pieces)), null.dtype, device), 0
    out = staged.numpy()
    for piece in pieces:
        fill_nulls(piece, null, out[start : start + len(piece)])
        start += len(piece)
    return staged.to(device, non_blocking=True)


def _staging(size: int, kind: np.dtype, device: torch.device) -> Tensor:
    """Returns pinned memory. torch reuses it once the copy from it has ended."""
    return torch.empty(size, dtype=getattr(torch, kind.name), pin_memory=device.type == "cuda")
