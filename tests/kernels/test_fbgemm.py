"""The same batches through FBGEMM's table-batched embedding, on whichever device it was built for."""

import numpy as np
import pytest
import torch

from ctrflow.kernels import Table, TableBatchedEmbedding
from tests.kernels.cases import assert_close, draw

fbgemm = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training", reason="needs FBGEMM")
GPU = torch.cuda.is_available() and pytest.importorskip("fbgemm_gpu").__variant__ == "cuda"
NAMES = {
    "sgd": "EXACT_SGD",
    "adagrad": "EXACT_ADAGRAD",
    "rowwise_adagrad": "EXACT_ROWWISE_ADAGRAD",
    "adam": "ADAM",
}


CASES = [
    (optimizer, pooling, weighted)
    for optimizer in NAMES
    for pooling, weighted in [("sum", False), ("sum", True), ("mean", False), ("none", False)]
    if GPU or (optimizer != "adam" and pooling != "none")  # which FBGEMM trains on a GPU only
]


@pytest.mark.slow_if_interpreted
@pytest.mark.parametrize(("optimizer", "pooling", "weighted"), CASES)
def test_outputs_and_weights_agree(optimizer, pooling, weighted, place):
    tables, features = (
        [Table(50, 16, pooling), Table(300, 16 if pooling == "none" else 24, pooling)],
        [0, 0, 1],
    )
    device = "cuda" if GPU else "cpu"
    where = (fbgemm.EmbeddingLocation["DEVICE" if GPU else "HOST"], fbgemm.ComputeDevice[device.upper()])
    theirs = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.dim, *where) for table in tables],
        features,
        optimizer=fbgemm.OptimType[NAMES[optimizer]],
        learning_rate=0.1,
        eps=1e-2,
        pooling_mode=fbgemm.PoolingMode[pooling.upper()],
    )
    ours = TableBatchedEmbedding(tables, optimizer, 0.1, eps=1e-2, features=features, **place)
    for weight, other in zip(ours.weights(), theirs.split_embedding_weights(), strict=True):
        other.copy_(weight.normal_())
    for seed in range(3):
        batch = list(draw(np.random.default_rng(seed), [tables[t] for t in features], 20, 4, "cpu"))
        batch += [torch.randn(len(batch[0]))] * weighted
        out, expected = ours(*(t.to(place["device"]) for t in batch)), theirs(*(t.to(device) for t in batch))
        assert_close(out, expected)
        grad = torch.randn(out.shape)
        out.backward(grad.to(out.device))
        expected.backward(grad.to(device))
    assert_close(ours.weights(), list(theirs.split_embedding_weights()))
