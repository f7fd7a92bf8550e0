"""Embedding tables that apply their own optimiser during backward."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor, nn

from ctrflow.kernels.embedding.arguments import LR, WEIGHT_DECAY, Lookups, RowGradients, is_frozen
from ctrflow.kernels.embedding.base import FLOATS, Backend, EmbeddingBase
from ctrflow.kernels.embedding.gradients import PendingGradients
from ctrflow.kernels.embedding.layout import Layout, Table
from ctrflow.kernels.embedding.lookup_order import view_order
from ctrflow.kernels.embedding.pytorch.rows import flush_decay
from ctrflow.kernels.embedding.quantized import QuantizedEmbedding, quantize_into
from ctrflow.kernels.huge_pages import prefer_huge_pages
from ctrflow.kernels.optim.base import Hyperparameters
from ctrflow.kernels.optim.rules import RULES


class TableBatchedEmbedding(EmbeddingBase):
    """Pools bags from many tables at once, and trains the tables during `backward`.

    The tables are buffers, not parameters: no dense gradient is ever made, and your optimiser does not
    see them. Each backward sums the gradients of a row and then updates it once, in place.

    >>> tbe = TableBatchedEmbedding([Table(10, 4), Table(5, 2, "mean")], optimizer="sgd", lr=0.1)
    >>> indices = torch.tensor([3, 9, 9, 0, 4])  # table 0: [3], [9, 9]; table 1: [], [0, 4]
    >>> out = tbe(indices, torch.tensor([0, 1, 3, 3, 5]))
    >>> out.shape
    torch.Size([2, 6])
    >>> out.sum().backward()
    """

    _settings: Tensor
    _IS_TRAINABLE = True

    def __init__(
        self,
        tables: Sequence[Table],
        optimizer: str = "rowwise_adagrad",
        lr: float = 0.01,
        *,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        features: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        output_dtype: torch.dtype = torch.float32,
        spare_columns: int = 0,
        deferred: bool = False,
        device: torch.device | str | None = None,
        backend: Backend | None = None,
    ) -> None:
        """Build the tables, with weights drawn from N(0, 0.01 ** 2). docs/kernels.md has examples.

        A step changes each row that the batch read, once, by its summed gradient `g`. Sums and the
        optimiser's state are float32, and the state of the other rows stands still.

        `state_dict` holds the tables, the optimiser's state and settings, and a format version. A state is
        refused, before any of it is copied, if it has other table shapes, another kind of optimiser state,
        or weight decay where the module has none or the reverse.

        Args:
            tables: Each table's rows, dim and pooling, which is `sum`, `mean` or `none`. The tables must be
                all pooled or all unpooled. In an unpooled output, the narrower rows end in zeros.
            optimizer: `sgd` is `w -= lr * g`. `adagrad` is `s += g ** 2`, then
                `w -= lr * g / (sqrt(s) + eps)`. `rowwise_adagrad` keeps one `s` for each row, and adds the
                mean of `g ** 2` to it. `adam` counts the module's steps, not each row's. `momentum` and
                `nesterov` are those of `torch.optim.SGD`.
            lr: The learning rate. It can be set later to a number, or to a tensor, whose value is not
                checked. At 0 no step is taken, so the optimiser's state stands still too.
            eps: The term that Adagrad and Adam add to their denominator.
            betas: Adam's decay rates. The first is also the momentum.
            weight_decay: Each step first multiplies every row by `1 - lr * weight_decay`, as AdamW does. That
                costs 4 bytes a row and no pass over the tables, because a row catches up when it is read.
            features: The table of each feature. By default each table has one feature.
            dtype: The tables' type. `float16` and `bfloat16` are rounded stochastically, so small steps add
                up. Casts such as `.half()` do not change it.
            output_dtype: `float32` or either 16-bit type. Autocast does not change it.
            spare_columns: Pooled outputs end in this many unwritten columns. Filling them in place saves a
                concatenation, and a copy of its gradient.
            deferred: Whether backward only sums the gradients, and leaves the update to `step()`.
            device: Where the tables live, by default torch's default device. `.to(device)` moves them.
            backend: `triton`, `numba` or `torch`. By default the device decides.
        """
        settings = Hyperparameters(lr, eps, *betas, weight_decay, steps=0, log_decay=0)
        _check_settings(optimizer, settings, dtype)
        layout = self._lay_out(tables, features, spare_columns)
        moments, squares = RULES[optimizer].state_sizes(layout.rows, layout.elements)
        weight = self._first_weights(layout.elements, dtype, device)

        def zeros(size: int) -> Tensor | None:
            return prefer_huge_pages(weight.new_empty(size, dtype=torch.float32)).zero_() if size else None

        super().__init__(
            layout,
            output_dtype,
            backend,
            weight=weight,
            settings=weight.new_tensor(settings, dtype=torch.float64),
            stamps=zeros(layout.rows if weight_decay else 0),
            moments=zeros(moments),
            squares=zeros(squares),
        )
        self._optimizer, self._weight_decay = optimizer, weight_decay
        self._deferred, self._pending = deferred, PendingGradients(layout)

    def _lay_out(self, tables: Sequence[Table], features: Sequence[int] | None, spare: int) -> Layout:
        """The module's layout. A subclass overrides this to leave some features unpooled."""
        return Layout(tables, features, spare)

    @staticmethod
    def _first_weights(count: int, dtype: torch.dtype, device: torch.device | str | None) -> Tensor:
        """The flat buffer of initial weights. A subclass overrides this to skip the random fill."""
        return prefer_huge_pages(torch.empty(count, dtype=dtype, device=device)).normal_(std=0.01)

    @classmethod
    def from_embedding_bags(cls, bags: Sequence[nn.EmbeddingBag], *arguments: Any, **options: Any) -> Self:
        """Build a module with one feature for each of `bags`, and a copy of their weights.

        Bags that share weights share a table. Other arguments are the constructor's. The device and dtype are
        those of the first bag, unless given. `max` pooling, `max_norm`, `padding_idx` and
        `scale_grad_by_freq` are refused, and so is a frozen bag unless `lr` is 0.
        """
        for number, bag in enumerate(bags):
            if not isinstance(bag, nn.EmbeddingBag):
                raise TypeError(f"Give a sequence of nn.EmbeddingBag, but item {number} is {bag!r}.")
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
        if module.lr > 0 and not all(bag.weight.requires_grad for bag in bags):
            raise ValueError("A bag is frozen. Give lr=0 to keep it so, or call its requires_grad_().")
        for weight, bag in zip(module.weights(), owners.values(), strict=True):
            weight.copy_(bag.weight.detach())
        return module

    @property
    def lr(self) -> float:
        """The learning rate, which may be set between steps.

        It lives on the device, so a captured CUDA graph follows it. Reading it waits for the GPU, and setting
        it does not.
        """
        return float(self._settings[LR])

    @lr.setter
    def lr(self, value: float | Tensor) -> None:
        if isinstance(value, Tensor):
            self._settings[LR].copy_(value.detach().reshape(()))
        else:
            _check_lr(value, self._weight_decay)
            self._settings[LR].fill_(value)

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
        quantize_into(copy, self._store())
        return copy

    def grad_norm(self) -> Tensor:
        """The 2-norm of the gradients that wait for `step()`, as a scalar on the device."""
        return self._pending.merged(self._store()).squares.sum().sqrt()

    def step(self, scale: float | Tensor = 1.0, skip: bool | Tensor = False) -> Tensor:
        """Apply the waiting gradients times `scale`, and forget them. Returns whether the step was skipped.

        The step is skipped, and changes nothing, if `skip` is true, if a batch had a bad id or offset, or if
        a gradient, `scale` or `lr` is not finite. At an `lr` of 0 nothing changes either, but that alone
        does not count as a skip.
        """
        scale, store = self._scalar(scale, torch.float32), self._store()
        broken = ~(self.grad_norm() * scale * self._settings[LR]).isfinite() | self._pending.is_invalid
        skip, summed = self._scalar(skip, torch.bool) | broken, self._pending.merged(store)
        self._pending.clear()
        with torch.cuda.device_of(self._weight):
            self._implementation().apply_gradients(
                self._layout, store, RULES[self._optimizer], summed, scale, skip | is_frozen(store)
            )
        return skip

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the waiting gradients. A parent module's `zero_grad` does not call this."""
        self._pending.clear()

    def take_gradients(self) -> RowGradients:
        """Remove and return the waiting gradients, with a slot for each id, or for each row if fewer.

        An unused slot has the key -1. Replicas that start from one state, and add every process's gradients
        in the same order, stay equal bit for bit.
        """
        summed = self._pending.merged(self._store(), compact=True)
        self._pending.clear()
        return RowGradients(summed.keys, summed.sums)

    def add_gradients(self, keys: Tensor, values: Tensor) -> None:
        """Add to the waiting gradients what `take_gradients` gave, on any replica. Keys may repeat."""
        dim, device = self._layout.max_dim, self._weight.device
        fits = keys.dim() == 1 and keys.dtype == torch.int64 and values.shape == (len(keys), dim)
        if not (fits and keys.device == values.device == device):
            raise ValueError(f"Give [slots] int64 keys and [slots, {dim}] values, on {device}.")
        self._pending.add_from_outside(self._store(), keys, values.detach().float())

    def _scalar(self, value: float | Tensor, dtype: torch.dtype) -> Tensor:
        """A scalar filled on the device, since a copy from the host would wait and could not be captured."""
        if isinstance(value, Tensor):
            return value.detach().to(self._weight.device, dtype).reshape(())
        return self._weight.new_full((), value, dtype=dtype)

    def _run_backward(self, batch: Lookups, buffer: Tensor, grad: Tensor, weight_grad: Tensor | None) -> None:
        """Fill any `weight_grad`, and then step the rows, or keep their summed gradients."""
        store, summed, fault = self._store(), None, None
        if batch.offsets.shape[0] > 1:
            backend, order = self._implementation(), view_order(self._layout, batch, buffer)
            shared, fault = (self._layout, store, batch.contiguous(), order, grad.contiguous()), order.fault
            with torch.cuda.device_of(grad):
                if weight_grad is not None:
                    backend.weight_gradients(*shared, weight_grad)
                summed = backend.backward(*shared, None if self._deferred else RULES[self._optimizer])
        if self._deferred:
            self._pending.add(store, summed, len(batch.indices), fault)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._pending.clear()
        if not self._settings.is_meta:
            self._weight_decay = float(self._settings[WEIGHT_DECAY])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("optimizer", "eps", "betas", "weight_decay", "deferred", "output_dtype"):
            raise AttributeError(f"{name} is fixed when the module is built. Only lr can be set.")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        """The tables and their optimiser, for `print(module)`."""
        return f"{super().extra_repr()}, {self._optimizer}{', deferred' * self._deferred}"


def _check_lr(lr: float, weight_decay: float) -> None:
    if not (isinstance(lr, Real) and 0 <= float(lr) < math.inf):
        raise ValueError(f"lr must be a finite number and not negative, but it is {lr!r}.")
    if not (weight_decay >= 0 and lr * weight_decay < 1):
        raise ValueError(f"weight_decay must be from 0 to below 1 / lr, not {weight_decay} at lr {lr}.")


def _check_settings(optimizer: str, settings: Hyperparameters, dtype: torch.dtype) -> None:
    lr, eps, beta1, beta2, weight_decay, *_ = settings
    _check_lr(lr, weight_decay)
    if optimizer not in RULES:
        raise ValueError(f"The optimizer is one of {tuple(RULES)}, not {optimizer!r}.")
    if dtype not in FLOATS:
        raise ValueError(f"The tables' dtype is one of {FLOATS}, not {dtype!r}. For int8, see quantize().")
    if not eps > 0:
        raise ValueError(f"eps must be positive, but it is {eps}.")
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(f"betas must be at least 0 and below 1, but they are {beta1} and {beta2}.")
