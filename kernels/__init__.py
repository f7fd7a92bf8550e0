"""Embedding tables with a fused optimiser: Triton kernels on a GPU, sparse PyTorch on a CPU.

This package needs only torch and Triton. Its modules are private.
"""

from ctrflow.kernels.embedding import TableBatchedEmbedding
from ctrflow.kernels.layout import Table
from ctrflow.kernels.quantized import QuantizedEmbedding

__all__ = ["QuantizedEmbedding", "Table", "TableBatchedEmbedding"]
