"""Embedding tables that train themselves."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ctrflow.kernels import gradients
from ctrflow.kernels.layout import Layout, Table
from ctrflow.kernels.lookup import FLOATS, Backend, Lookup
from ctrflow.kernels.optimizers import RULES, Optimizer, Settings
from ctrflow.kernels.plan import open_plan
from ctrflow.kernels.quantized import QuantizedEmbedding
from ctrflow.kernels.records import LR, Batch, RowGradients, new_store
from ctrflow.kernels.torch_rows import flush_decay


class TableBatchedEmbedding(Lookup):
    """Pools bags from many tables at once, and trains the tables during `backward`.

    The tables are buffers, not parameters: no dense gradient is ever made, and your optimiser does not
    see them. Each backward sums the gradients of a row and then updates it once, in place.

    >>> tbe = TableBatchedEmbedding([Table(10, 4), Table(5, 2, "mean")], optimizer="sgd", lr=0.1)
    >>> indices = torch.tensor([3, 9, 9, 0, 4])   # table 0: [3], [9, 9]; table 1: [], [0, 4]
    >>> out = tbe(indices, torch.tensor([0, 1, 3, 3, 5]))
    >>> out.shape
    torch.Size([2, 6])
    >>> out.sum().backward()
    """

    _settings: Tensor

    def __init__(
        self,
        tables: Sequence[Table],
        optimizer: Optimizer = "rowwise_adagrad",
        lr: float = 0.01,
        *,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        features: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        output_dtype: torch.dtype = torch.float32,
        deferred: bool = False,
        device: torch.device | str | None = None,
        backend: Backend | None = None,
    ) -> None:
        """`features` names each feature's table. With `deferred`, backward leaves the step to `step()`."""
        settings = Settings(lr, eps, *betas, weight_decay, steps=0, log_decay=0)
        _check_settings(optimizer, settings, dtype)
        layout, rule = Layout(tables, features), RULES[optimizer]
        weight = torch.empty(layout.elements, dtype=dtype, device=device).normal_(std=0.01)

        def zeros(size: int) -> Tensor:
            return weight.new_zeros(size, dtype=torch.float32)

        store = new_store(layout, weight, settings)._replace(
            stamps=zeros(layout.rows) if weight_decay else None,
            moments=zeros(layout.elements) if rule.moments else None,
            squares=zeros(layout.rows if rule.squares == "row" else layout.elements)
            if rule.squares
            else None,
        )
        super().__init__(layout, store, output_dtype, backend)
        self._optimizer, self._deferred, self._pending = optimizer, deferred, gradients.Pending()
        self._anchor = zeros(0).requires_grad_()

    @classmethod
    def from_embedding_bags(cls, bags: Sequence[nn.EmbeddingBag], *arguments: Any, **options: Any) -> Self:
        """One feature for each bag, with a copy of its weights. Bags that share weights share a table.

        Other arguments are the constructor's. The device and dtype are those of the first bag, unless given.
        """
        for number, bag in enumerate(bags):
            if bag.mode == "max" or bag.scale_grad_by_freq or (bag.max_norm, bag.padding_idx) != (None, None):
                raise ValueError(
                    f"Bag {number}, {bag}, uses max pooling, max_norm, padding_idx or scale_grad_by_freq, "
                    "which these tables do not have."
                )
        owners = {id(bag.weight): bag for bag in bags}
        if any(bag.mode != owners[id(bag.weight)].mode for bag in bags):
            raise ValueError("Bags that share weights must have the same mode.")
        tables = [Table(*bag.weight.shape, bag.mode) for bag in owners.values()]  # type: ignore[call-arg]
        if len(bags):
            options = {"device": bags[0].weight.device, "dtype": bags[0].weight.dtype} | options
        features = [list(owners).index(id(bag.weight)) for bag in bags]
        module = cls(tables, *arguments, features=features, **options)
        for weight, bag in zip(module.weights(), owners.values(), strict=True):
            weight.copy_(bag.weight.detach())
        return module

    @property
    def lr(self) -> float:
        """It lives on the device, so a captured graph follows it. Only reading it waits for the GPU."""
        return float(self._settings[LR])

    @lr.setter
    def lr(self, value: float | Tensor) -> None:
        if isinstance(value, Tensor):
            self._settings[LR].copy_(value.detach().reshape(()))
        elif 0 <= value < math.inf:
            self._settings[LR].fill_(value)
        else:
            raise ValueError(f"lr must be finite and not negative, but it is {value}.")

    def weights(self) -> list[Tensor]:
        """One writable [rows, dim] view for each table. With weight decay, call this again after a step."""
        self.check()
        flush_decay(self._layout, self._store())
        return self._layout.views(self._weight)

    def quantize(self) -> QuantizedEmbedding:
        """A row-wise int8 copy, for forward only."""
        self.check()
        copy = QuantizedEmbedding(
            self._layout.tables,
            features=self._layout.features,
            output_dtype=self._output_dtype,
            device=self._weight.device,
            backend=self._backend,
        )
        copy._copy_from(self._store())
        return copy

    def grad_norm(self) -> Tensor:
        """The 2-norm of the waiting gradients, as if they were dense. A scalar on the device."""
        return self._pending.merged(self._store(), self._layout.rows).squares.sum().sqrt()

    def step(self, scale: float | Tensor = 1.0, skip: bool | Tensor = False) -> Tensor:
        """Apply the waiting gradients times `scale`, and forget them. Returns whether the step was skipped.

        It is skipped, and changes nothing, if `skip` is true or if `scale` or a gradient is not finite.
        """
        scale, skip = self._scalar(scale, torch.float32), self._scalar(skip, torch.bool)
        skip = skip | ~(self.grad_norm() * scale).isfinite()
        kept, self._pending = self._pending.merged(self._store(), self._layout.rows), gradients.Pending()
        with torch.cuda.device_of(self._weight):
            self._implementation().apply(self._layout, self._store(), self._optimizer, kept, scale, skip)
        return skip

    def take_gradients(self) -> RowGradients:
        """Hand over the waiting gradients, in a slot for each index, or for each row if those are fewer."""
        kept, self._pending = (
            self._pending.merged(self._store(), self._layout.rows, compact=True),
            gradients.Pending(),
        )
        return RowGradients(kept.keys, kept.sums)

    def add_gradients(self, keys: Tensor, values: Tensor) -> None:
        """Add to the waiting gradients what `take_gradients` gave, on any replica. Keys may repeat."""
        shape, device = (*keys.shape, self._layout.max_dim), self._weight.device
        if (keys.dim(), keys.dtype, values.shape, keys.device, values.device) != (
            1,
            torch.int64,
            shape,
            device,
            device,
        ):
            raise ValueError(
                f"Give [slots] int64 keys and [slots, {self._layout.max_dim}] values, on {device}."
            )
        self._pending.add(
            gradients.accept(self._store(), RowGradients(keys, values.detach().float())), len(keys)
        )

    def _scalar(self, value: float | Tensor, dtype: torch.dtype) -> Tensor:
        """Filled on the device, since a copy from the host would wait and could not be captured."""
        if isinstance(value, Tensor):
            return value.detach().to(self._weight.device, dtype).reshape(())
        return self._weight.new_full((), value, dtype=dtype)

    def _learn(self, batch: Batch, buffer: Tensor, grad: Tensor, weight_grad: Tensor) -> None:
        kept = None
        if len(batch.offsets) > 1:
            backend, rule = self._implementation(), None if self._deferred else self._optimizer
            shared = (self._layout, self._store(), batch, open_plan(self._layout, batch, buffer), grad)
            with torch.cuda.device_of(grad):
                if len(weight_grad):
                    backend.weight_gradients(*shared, weight_grad)
                kept = backend.backward(*shared, rule)
        if self._deferred:
            self._pending.add(kept or gradients.nothing(grad, self._layout.max_dim), len(batch.indices))


def _check_settings(optimizer: str, settings: Settings, dtype: torch.dtype) -> None:
    lr, eps, beta1, beta2, weight_decay, *_ = settings
    if optimizer not in RULES:
        raise ValueError(f"The optimizer is one of {tuple(RULES)}, not {optimizer!r}.")
    if dtype not in FLOATS:
        raise ValueError(f"The tables' dtype is one of {FLOATS}, not {dtype}. For int8, see quantize().")
    if not (0 <= lr < math.inf and eps > 0):
        raise ValueError(
            f"lr must be finite and not negative, and eps positive, but they are {lr} and {eps}."
        )
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(f"betas must be at least 0 and below 1, but they are {beta1} and {beta2}.")
    if not (weight_decay >= 0 and lr * weight_decay < 1):
        raise ValueError(f"weight_decay must be at least 0 and below 1 / lr, but it is {weight_decay}.")
