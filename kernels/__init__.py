"""Embedding tables with a fused optimiser: Triton kernels on a GPU, and Numba or PyTorch on a CPU.

This package needs only torch and Triton, and uses Numba if it is installed. The three names below are public,
and its modules are private. docs/kernels.md describes the API and the layout of the code.
"""

from ctrflow.kernels.embedding.layout import Table
from ctrflow.kernels.embedding.quantized import QuantizedEmbedding
from ctrflow.kernels.embedding.trainable import TableBatchedEmbedding

__all__ = ["QuantizedEmbedding", "Table", "TableBatchedEmbedding"]
