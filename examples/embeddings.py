"""The embedding kernels and the partial-sum cache, without the pipeline. Uses a GPU if there is one."""

import numpy as np
import torch

from ctrflow.cache import PartialSumCache
from ctrflow.kernels import Table, TableBatchedEmbedding

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

# 512 baskets, each with most items of one of 25 aisles. A basket is clicked if its aisle is even.
aisle = torch.randint(25, (512,))
taken = torch.rand(512, 4) < 0.9
indices = (4 * aisle[:, None] + torch.arange(4))[taken]
offsets = torch.cat([torch.zeros(1, dtype=torch.int64), taken.sum(1).cumsum(0)])
clicked = (aisle % 2 == 0).float().to(device)

tables = TableBatchedEmbedding([Table(rows=100, dim=16)], optimizer="rowwise_adagrad", lr=0.1, device=device)
for _ in range(20):
    logits = tables(indices.to(device), offsets.to(device)).mean(1)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, clicked)
    loss.backward()  # the tables are updated here
print(f"log loss {loss:.3f} with the {tables.backend} back end")

weight = tables.weights()[0].cpu().numpy()
cache = PartialSumCache.fit(indices.numpy(), offsets.numpy(), rows=100, budget=1.0)
fewer, _ = cache.rewrite(indices.numpy(), offsets.numpy())
same = np.allclose(cache.extend(weight)[fewer].sum(0), weight[indices].sum(0), atol=1e-2)
print(f"{len(fewer)} rows read instead of {len(indices)}; same sums: {same}")
