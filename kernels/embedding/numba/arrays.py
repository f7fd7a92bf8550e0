"""A module's tensors as the NumPy arrays that compiled code takes. Nothing is copied."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrflow.kernels.embedding.arguments import Lookups, Store
from ctrflow.kernels.embedding.layout import Layout

FEATURE, TABLE, IS_MEAN = 0, 1, 3  # columns of `Layout.feature_info`
# An absent tensor becomes an empty array. With None, each combination of options would be compiled apart.
_ABSENT = torch.empty(0, dtype=torch.float32, device="cpu")


def borrowed(tensor: Tensor | None) -> np.ndarray:
    """A caller's tensor as an array. After `Tensor.numpy`, the caller could never resize it again."""
    return np.from_dlpack(_ABSENT if tensor is None else tensor.detach())


class TableArrays(NamedTuple):
    """The fields of `Store` that compiled code uses."""

    tables: np.ndarray
    features: np.ndarray
    weight: np.ndarray
    stamps: np.ndarray
    moments: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, store: Store) -> "TableArrays":
        """The arrays of these tensors."""
        tensors = (getattr(store, name) for name in cls._fields)
        return cls(*((_ABSENT if tensor is None else tensor).numpy() for tensor in tensors))


class BatchArrays(NamedTuple):
    """A batch's bags, without their ids, and the place of their sums in the output or its gradient."""

    offsets: np.ndarray  # int64
    weights: np.ndarray
    values: np.ndarray  # the flat float32 output, or its gradient. It is read and written by address
    samples: int
    width: int  # these three are the layout's
    unpooled: int
    item_dim: int

    @classmethod
    def of(cls, layout: Layout, batch: Lookups, values: Tensor) -> "BatchArrays":
        """The arrays of a batch, and of its contiguous output or gradient."""
        arrays = borrowed(batch.offsets.long()), borrowed(batch.weights), borrowed(values).reshape(-1)
        samples = (len(arrays[0]) - 1) // len(layout.features)
        return cls(*arrays, samples, layout.width, layout.unpooled, layout.item_dim)
