"""Wide & Deep (Cheng et al., 2016)."""

from torch import Tensor

from ctrflow.config.model import CommonOptions
from ctrflow.models.base import Architecture
from ctrflow.models.batch import FeatureBatch, Fields
from ctrflow.models.layers import Heads, join, mlp
from ctrflow.models.linear_term import LINEAR, LinearTerm, linear_tables


class WideDeep(Architecture):
    """A linear model over raw features and their crosses, trained jointly with an MLP over embeddings."""

    Options = CommonOptions
    embedding_learning_rate = 0.04

    def __init__(self, fields: Fields, options: CommonOptions) -> None:
        super().__init__(fields)
        embeddings = self.embed_features(options.embedding_dim, crosses=False)
        self.request_tables(LINEAR, linear_tables(fields))
        self.wide = LinearTerm(fields)
        width = len(fields.numbers) + embeddings * options.embedding_dim
        self.deep = mlp(width, options.hidden, options.dropout)
        self.head = Heads(options.hidden[-1], fields.tasks)

    def forward(self, batch: FeatureBatch) -> Tensor:
        numbers, embeddings = batch.numbers, self.embeddings(batch)
        return self.wide(numbers, batch.group(LINEAR)) + self.head(self.deep(join(numbers, embeddings)))
