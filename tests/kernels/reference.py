"""What TableBatchedEmbedding should compute, as plain loops in float64."""

import numpy as np


class Reference:
    def __init__(self, tables, weights, optimizer, lr, eps=1e-8):
        self.tables, self.optimizer, self.lr, self.eps = tables, optimizer, lr, eps
        self.weights = [weight.cpu().numpy().astype(np.float64) for weight in weights]
        self.squares = [np.zeros(table.rows) for table in tables]

    def forward(self, bags):
        """`bags[table][sample]` is a list of ids."""
        pooled = [
            np.array([weight[bag].sum(0) * _scale(table, bag) for bag in table_bags])
            for table, weight, table_bags in zip(self.tables, self.weights, bags, strict=True)
        ]
        return np.concatenate(pooled, axis=1)

    def backward(self, bags, grad):
        columns = np.split(
            grad.astype(np.float64), np.cumsum([table.dim for table in self.tables])[:-1], axis=1
        )
        for t, table in enumerate(self.tables):
            summed = np.zeros_like(self.weights[t])
            for bag, sample_grad in zip(bags[t], columns[t], strict=True):
                for row in bag:
                    summed[row] += sample_grad * _scale(table, bag)
            if self.optimizer == "rowwise_adagrad":
                self.squares[t] += (summed**2).mean(1)
                summed /= np.sqrt(self.squares[t])[:, None] + self.eps
            self.weights[t] -= self.lr * summed


def _scale(table, bag):
    return 1 / len(bag) if table.pooling == "mean" and bag else 1
