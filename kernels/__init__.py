"""Embedding tables with a fused optimiser: Triton kernels on a GPU, sparse PyTorch on a CPU.

This package needs only torch and Triton. Its modules are private.
"""

from ctrflow.kernels.embedding.layout import Table
from ctrflow.kernels.embedding.quantized import QuantizedEmbedding
from ctrflow.kernels.embedding.trainable import TableBatchedEmbedding

__all__ = ["QuantizedEmbedding", "Table", "TableBatchedEmbedding"]
