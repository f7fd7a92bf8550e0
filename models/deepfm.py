"""DeepFM (Guo et al., 2017)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ctrflow.config.model import CommonOptions
from ctrflow.models.base import Architecture
from ctrflow.models.batch import EMBEDDINGS, FeatureBatch, Fields
from ctrflow.models.layers import Heads, extend, mlp, second_order
from ctrflow.models.linear_term import LINEAR, LinearTerm, linear_tables


class DeepFMOptions(CommonOptions):
    """DeepFM adds a factorisation machine to an MLP over the same embeddings."""

    linear: bool = True
    """Whether to add a linear term to the logit, with a weight for each dense feature and each id."""


class DeepFM(Architecture):
    """A factorisation machine (FM) and an MLP that share one embedding for each feature.

    A number's embedding is its value times a learned row of `dense_vectors`. The FM's term is added to the
    main task's logit as it is, and to each other task's logit times a learned gain.
    """

    Options = DeepFMOptions
    embedding_learning_rate = 0.04

    def __init__(self, fields: Fields, options: DeepFMOptions) -> None:
        super().__init__(fields)
        self.dim = options.embedding_dim
        self.width = (self.embed_features(self.dim) + len(fields.numbers)) * self.dim
        self.first_order = LinearTerm(fields) if options.linear else None
        if self.first_order:
            self.request_tables(LINEAR, linear_tables(fields))
        self.dense_vectors = nn.Parameter(torch.randn(len(fields.numbers), self.dim) * 0.01)
        self.spare_columns = 0 if self.first_order else self.width - self.pooled_width
        self.deep = mlp(self.width, options.hidden, options.dropout)
        self.head = Heads(options.hidden[-1], fields.tasks)
        self.fm_gains = nn.Parameter(torch.zeros(fields.tasks - 1)) if fields.tasks > 1 else None

    def forward(self, batch: FeatureBatch) -> Tensor:
        numbers = batch.numbers
        looked_up = batch.group(EMBEDDINGS) if self.first_order else batch.pooled
        tail = [*self.projected(batch), (numbers[:, :, None] * self.dense_vectors).flatten(1)]
        flat = extend(looked_up, tail, self.spare_columns, self.width)
        logits = self.head(self.deep(flat))
        fm = second_order(flat, self.dim)[:, None]
        logits = logits + (fm if self.fm_gains is None else fm * pad(self.fm_gains, (1, 0), value=1.0))
        return logits + self.first_order(numbers, batch.group(LINEAR)) if self.first_order else logits
