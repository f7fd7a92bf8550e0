"""Tables of one byte for each value, for serving."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ctrflow.kernels.embedding.arguments import Store
from ctrflow.kernels.embedding.base import Backend, EmbeddingBase
from ctrflow.kernels.embedding.layout import Layout, Table
from ctrflow.kernels.embedding.pytorch.rows import every_row


class QuantizedEmbedding(EmbeddingBase):
    """`TableBatchedEmbedding`'s forward over int8 rows, with no training.

    Each row is rounded to 256 even levels between its least and its greatest value.
    `TableBatchedEmbedding.quantize` makes such a module. One that is built directly holds zeros, for
    `load_state_dict` to fill.
    """

    _scales: Tensor

    def __init__(
        self,
        tables: Sequence[Table],
        *,
        features: Sequence[int] | None = None,
        output_dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
        backend: Backend | None = None,
    ) -> None:
        layout = Layout(tables, features)
        weight = torch.zeros(layout.elements, dtype=torch.uint8, device=device)
        scales = weight.new_zeros(layout.rows, 2, dtype=torch.float32)
        super().__init__(layout, output_dtype, backend, weight=weight, scales=scales)


def quantize_into(module: QuantizedEmbedding, source: Store) -> None:
    """Fill the tables of `module` from `source`, the tensors of a trainable module with the same layout."""
    for block, piece, rows, values in every_row(module._layout, source):
        lowest, highest = values.aminmax(dim=1, keepdim=True)
        scale = (highest - lowest) / 255
        if (bad := ~scale.isfinite()[:, 0]).any():
            table, row = module._layout.table_and_row(int(rows[bad][0]))
            raise ValueError(f"Table {table}, row {row} holds a value that is not finite.")
        codes = torch.where(scale > 0, (values - lowest) / scale, 0).round_().clamp_(0, 255)
        block.matrix(module._weight)[piece] = codes.to(torch.uint8)
        module._scales[rows] = torch.cat([scale, lowest], 1)


def scale_views(module: QuantizedEmbedding) -> list[Tensor]:
    """A writable [rows, 2] float32 view for each table, with each row's scale and lowest value."""
    return list(module._scales.split([table.rows for table in module._layout.tables]))
