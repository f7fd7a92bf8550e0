"""The module over the two back ends."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from ctrflow.kernels.layout import Layout, Lookups, Optimizer, Step, Storage, Table

Backend = Literal["triton", "torch"]


class TableBatchedEmbedding(nn.Module):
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

    _weight: Tensor
    _squares: Tensor
    _description: Tensor
    _fault: Tensor

    def __init__(
        self,
        tables: Sequence[Table],
        optimizer: Optimizer = "rowwise_adagrad",
        lr: float = 0.01,
        *,
        eps: float = 1e-8,
        device: torch.device | str | None = None,
        backend: Backend | None = None,
    ) -> None:
        """Without a `backend`, tables on a GPU use Triton and all others use PyTorch."""
        super().__init__()
        if not tables:
            raise ValueError("Give at least one table.")
        if optimizer not in get_args(Optimizer):
            raise ValueError(f"The optimizer is one of {get_args(Optimizer)}, not {optimizer!r}.")
        if backend not in (None, *get_args(Backend)):
            raise ValueError(f"The backend is one of {get_args(Backend)}, not {backend!r}.")
        if not (lr >= 0 and eps > 0):
            raise ValueError(f"lr cannot be negative and eps must be positive, but they are {lr} and {eps}.")
        self.lr = lr
        self._optimizer, self._eps, self._backend = optimizer, eps, backend
        self._layout = layout = Layout(tables)
        adagrad_rows = layout.first_row[-1] if optimizer == "rowwise_adagrad" else 0
        self.register_buffer(
            "_weight", torch.empty(layout.first_element[-1], device=device).normal_(std=0.01)
        )
        self.register_buffer("_squares", torch.zeros(adagrad_rows, device=device))
        self.register_buffer("_description", layout.describe().to(self._weight.device), persistent=False)
        self.register_buffer("_fault", torch.zeros(1, dtype=torch.int32, device=device), persistent=False)

    @property
    def backend(self) -> Backend:
        return self._backend or ("triton" if self._weight.is_cuda else "torch")

    def forward(self, indices: Tensor, offsets: Tensor) -> Tensor:
        """[ids], [tables * batch + 1] -> [batch, sum of dims] float32.

        Bag `i` is `indices[offsets[i] : offsets[i + 1]]`, and table `t` of sample `b` is bag `t * batch + b`.
        """
        self._check_arguments(indices, offsets)
        # Autograd calls backward only if some input wants a gradient, and neither ids nor buffers do.
        anchor = torch.empty(0, device=self._weight.device, requires_grad=True)
        return _PoolAndUpdate.apply(anchor, self, indices.contiguous(), offsets.contiguous())

    def weights(self) -> list[Tensor]:
        """One writable [rows, dim] view for each table."""
        self.check()
        tables = self._layout.tables
        pieces = self._weight.split([table.rows * table.dim for table in tables])
        return [piece.view(table.rows, table.dim) for piece, table in zip(pieces, tables, strict=True)]

    def check(self) -> None:
        """Raise if any batch since the last check had a bad id or offset. This waits for the GPU.

        Such a batch reads nothing outside its table and updates no row. The PyTorch back end has no
        reason to wait, and raises from `forward`.
        """
        if fault := int(self._fault):
            self._fault.zero_()
            raise self._layout.error(fault)

    def _check_arguments(self, indices: Tensor, offsets: Tensor) -> None:
        if self._weight.dtype != torch.float32:
            raise TypeError(f"Tables are float32, but this module was cast to {self._weight.dtype}.")
        for name, tensor in (("indices", indices), ("offsets", offsets)):
            if tensor.dim() != 1 or tensor.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"{name} must be 1-D int32 or int64, not {tensor.dim()}-D {tensor.dtype}.")
            if tensor.device != self._weight.device:
                raise ValueError(
                    f"{name} are on {tensor.device}, but the tables are on {self._weight.device}."
                )
        tables = len(self._layout.tables)
        if len(offsets) == 0 or (len(offsets) - 1) % tables:
            raise ValueError(f"{tables} tables need {tables} * batch + 1 offsets, not {len(offsets)}.")
        if len(offsets) == 1 and len(indices):
            raise self._layout.error(self._layout.offsets_fault)

    def _storage(self) -> Storage:
        return Storage(self._layout, self._description, self._weight, self._squares, self._fault)

    def _implementation(self, direction: Literal["forward", "backward"]) -> ModuleType:
        """Imported on first use, since a CPU machine need not have Triton."""
        name = f"triton_{direction}" if self.backend == "triton" else "torch_path"
        return import_module(f"ctrflow.kernels.{name}")


class _PoolAndUpdate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, tbe: TableBatchedEmbedding, indices: Tensor, offsets: Tensor
    ) -> Tensor:
        with torch.cuda.device_of(indices):
            out, lookups = tbe._implementation("forward").pool(tbe._storage(), indices, offsets)
        ctx.tbe = tbe
        ctx.save_for_backward(*lookups)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None, None]:
        tbe, lookups = ctx.tbe, Lookups(*ctx.saved_tensors)
        if len(lookups.row):
            step = Step(tbe._optimizer, float(tbe.lr), tbe._eps)
            with torch.cuda.device_of(grad):
                tbe._implementation("backward").update(tbe._storage(), lookups, grad.contiguous(), step)
        return None, None, None, None
