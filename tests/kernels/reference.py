"""What TableBatchedEmbedding should compute: dense tables in float64, with autograd for the gradients."""

import torch


class Reference:
    def __init__(
        self, tables, weights, optimizer, lr, features=None, eps=1e-8, betas=(0.9, 0.999), weight_decay=0
    ):
        self.tables, self.features = tables, features or range(len(tables))
        self.optimizer, self.lr, self.eps, self.betas, self.decay = optimizer, lr, eps, betas, weight_decay
        self.weights = [weight.cpu().double().requires_grad_() for weight in weights]
        self.moments = [torch.zeros_like(weight) for weight in self.weights]
        self.squares = [torch.zeros_like(weight) for weight in self.weights]
        self.read = [torch.zeros(table.rows, dtype=torch.bool) for table in tables]
        self.steps = 0

    def __call__(self, indices, offsets, per_sample_weights=None):
        indices, offsets = indices.cpu().long(), offsets.cpu().long()
        samples, widest = (len(offsets) - 1) // len(self.features), max(t.dim for t in self.tables)
        parts = []
        for feature, number in enumerate(self.features):
            table, bounds = self.tables[number], offsets[feature * samples : (feature + 1) * samples + 1]
            at, lengths = slice(bounds[0], bounds[-1]), bounds.diff()
            self.read[number][indices[at]] = True
            rows = self.weights[number][indices[at]]
            if per_sample_weights is not None:
                rows = rows * per_sample_weights[at, None].cpu().double()
            if table.pooling == "none":
                parts.append(torch.nn.functional.pad(rows, (0, widest - table.dim)))
                continue
            sums = rows.new_zeros(samples, table.dim).index_add(0, torch.repeat_interleave(lengths), rows)
            parts.append(sums / lengths.clamp(min=1)[:, None] if table.pooling == "mean" else sums)
        if self.tables[0].pooling == "none":
            return torch.cat([*parts, parts[0].new_zeros(len(indices) - offsets[-1], widest)])
        return torch.cat(parts, 1)

    def grad_norm(self):
        return torch.cat([weight.grad.flatten() for weight in self.weights]).norm()

    @torch.no_grad()
    def step(self, scale=1.0):
        self.steps += 1
        for weight, moments, squares, read in zip(
            self.weights, self.moments, self.squares, self.read, strict=True
        ):
            grad = weight.grad[read] * scale
            if self.optimizer == "adam":
                first, second = self.betas
                moments[read] = first * moments[read] + (1 - first) * grad
                squares[read] = second * squares[read] + (1 - second) * grad**2
                spread = (squares[read] / (1 - second**self.steps)).sqrt() + self.eps
                grad = moments[read] / (1 - first**self.steps) / spread
            elif self.optimizer in ("momentum", "nesterov"):
                moments[read] = self.betas[0] * moments[read] + grad
                grad = moments[read] if self.optimizer == "momentum" else grad + self.betas[0] * moments[read]
            elif self.optimizer != "sgd":
                squares[read] += grad**2 if self.optimizer == "adagrad" else (grad**2).mean(1, keepdim=True)
                grad = grad / (squares[read].sqrt() + self.eps)
            weight *= 1 - self.lr * self.decay
            weight[read] -= self.lr * grad
            weight.grad, read[:] = None, False
