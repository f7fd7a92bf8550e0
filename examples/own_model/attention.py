"""A model of your own: self-attention over the features, in the manner of AutoInt (Song et al., 2019).

Copy this folder, point ads.yaml at your data, and run `ctrflow run ads.yaml`.
"""

import torch
from torch import Tensor, nn


class FeatureAttention(nn.Module):
    def __init__(self, dense: int, sparse: int, dim: int, layers: int = 2) -> None:
        super().__init__()
        self.dense_vectors = nn.Parameter(torch.randn(dense, dim) * 0.1)
        self.projections = nn.ModuleList(nn.Linear(dim, 3 * dim) for _ in range(layers))
        self.head = nn.Linear((dense + sparse) * dim, 1)

    def forward(self, dense: Tensor, vectors: Tensor) -> Tensor:
        """[batch, dense], [batch, sparse, dim] -> [batch, 1] logits"""
        x = torch.cat([dense[:, :, None] * self.dense_vectors, vectors], dim=1)
        for projection in self.projections:
            query, key, value = projection(x).chunk(3, dim=2)
            attention = (query @ key.transpose(1, 2) / x.shape[2] ** 0.5).softmax(dim=2)
            x = x + (attention @ value).relu()
        return self.head(x.flatten(1))
