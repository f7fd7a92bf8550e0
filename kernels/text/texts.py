"""An array of texts on a device, with the operations that take each text by itself."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from ctrflow.kernels.text import spans

BLOCK = 256
_launching = (
    threading.Lock()
)  # threads would compile a kernel twice, and Triton's interpreter allows only one


@dataclass(frozen=True)
class Texts:
    """Text n is the UTF-8 bytes `data[starts[n] : starts[n] + lengths[n]]`. Texts may share their bytes."""

    data: Tensor  # [bytes] uint8
    starts: Tensor  # [texts] int64
    lengths: Tensor  # [texts] int64

    @classmethod
    def of_lengths(cls, data: Tensor, lengths: Tensor) -> "Texts":
        """Returns texts that lie end to end in `data`."""
        lengths = lengths.long()
        return cls(data, lengths.cumsum(0) - lengths, lengths)

    @classmethod
    def concatenate(cls, pieces: Sequence["Texts"]) -> "Texts":
        """Returns the texts of all pieces, one piece after another."""
        starts, before = [], 0
        for piece in pieces:
            starts.append(piece.starts + before)
            before += len(piece.data)
        data, lengths = torch.cat([p.data for p in pieces]), torch.cat([p.lengths for p in pieces])
        return cls(data, torch.cat(starts), lengths)

    @classmethod
    def join(cls, columns: Sequence["Texts"], separator: int) -> "Texts":
        """Returns each row's texts from all columns as one text, with the byte `separator` between them."""
        lengths = torch.stack([column.lengths for column in columns]).sum(0) + len(columns) - 1
        joined = cls.of_lengths(columns[0].data.new_full((int(lengths.sum()),), separator), lengths)
        starts = joined.starts
        for column in columns:
            column._launch(spans.copy_kernel, joined.data, starts)
            starts = starts + column.lengths + 1
        return joined

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def nbytes(self) -> int:
        """The memory that the three tensors take."""
        return self.data.nbytes + self.starts.nbytes + self.lengths.nbytes

    def take(self, rows: Tensor) -> "Texts":
        """Returns the texts with these indices. No byte is copied."""
        return Texts(self.data, self.starts[rows], self.lengths[rows])

    def packed(self) -> "Texts":
        """Returns a copy in which the texts lie end to end, and no byte is unused."""
        return Texts.join([self], 0)

    def murmur_hashes(self) -> Tensor:
        """Returns [texts] int64: the unsigned 32-bit MurmurHash3 of each, with the seed 0."""
        return self._map(spans.murmur_kernel)

    def fingerprints(self, seed: int) -> Tensor:
        """Returns [texts] int64 hashes. Texts that collide under one seed are unlikely to under the next."""
        return self._map(spans.fingerprint_kernel, seed)

    def equals(self, other: "Texts") -> Tensor:
        """Returns [texts] bool: whether each text equals the other's text of the same index."""
        return self._map(spans.equal_kernel, other.data, other.starts, other.lengths).bool()

    def sort_keys(self, first_byte: int) -> Tensor:
        """Returns [texts] int64 that sort as the seven bytes from `first_byte` on do."""
        return self._map(spans.sort_key_kernel, first_byte)

    def integers(self) -> Tensor:
        """Returns [texts] int64: the numbers that these texts of decimal digits spell."""
        return self._map(spans.parse_kernel)

    def _map(self, kernel: Any, *arguments: Tensor | int) -> Tensor:
        out = torch.empty_like(self.starts)
        self._launch(kernel, out, *arguments)
        return out

    def _launch(self, kernel: Any, *arguments: Tensor | int) -> None:
        if len(self):
            grid = (triton.cdiv(len(self), BLOCK),)
            with _launching, torch.cuda.device_of(self.starts):
                kernel[grid](self.data, self.starts, self.lengths, *arguments, len(self), BLOCK)
