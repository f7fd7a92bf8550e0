"""Embedding tables with a fused optimiser: Triton kernels on a GPU, and Numba or PyTorch on a CPU.

This package needs only torch and Triton, and uses Numba if it is installed. The three names below are public,
and its modules are private. docs/kernels.md describes the API.

| Folder | Holds |
|---|---|
| `embedding/` | The public modules, and their back ends in `triton/`, `numba/` and `pytorch/` |
| `optim/` | One file for each embedding optimiser, and the optimiser of the dense layers |
| `dense/` | The dense layers, the default model's input layer, and the loss |
| `tiered/` | Pooling with partial sums and host tables, and the row cache for training from host memory |
| `text/` | Hashing, joining, grouping, searching and sorting texts, for preprocessing on a GPU |
| `distributed/` | Rearranging the ids and vectors that sharded processes exchange |

An embedding step has four parts, in `embedding/triton/`. `forward` pools the bags, while `sort` orders the
lookups by row. `backward` sums each row's gradients, and `update` steps the row in the same registers.
"""

from ctrflow.kernels.embedding.layout import Table
from ctrflow.kernels.embedding.quantized import QuantizedEmbedding
from ctrflow.kernels.embedding.trainable import TableBatchedEmbedding

__all__ = ["QuantizedEmbedding", "Table", "TableBatchedEmbedding"]
