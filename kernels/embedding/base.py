"""What trainable and quantised tables share: buffers, argument checks and the forward call."""

import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from operator import itemgetter
from types import ModuleType
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ctrflow.kernels.embedding import custom_ops, id_errors
from ctrflow.kernels.embedding.arguments import Lookups, Store
from ctrflow.kernels.embedding.layout import Layout
from ctrflow.kernels.embedding.lookup_order import order_size, view_order
from ctrflow.kernels.embedding.state_dict import check_fits, describe

Backend = Literal["triton", "numba", "torch"]
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_BUFFERS = [f"_{name}" for name in Store._fields[3:]]
_stored_buffers = itemgetter(*_BUFFERS)  # quicker than a module's attributes, and called at every step
MAX_COUNT = 2**31 - 2**25  # kernels count lookups, padding included, in 32 bits


class EmbeddingBase(nn.Module):
    """A module that looks up bags of ids in tables which it holds as buffers.

    The buffers are the fields of `Store` from `weight` on, each with an underscore before its name. Any
    method without an underscore is public API. So the rest of ctrflow reaches the buffers through functions
    such as `weight_views`, or through the private subclass `TrainerEmbedding`.
    """

    _weight: Tensor
    _IS_TRAINABLE = False

    def __init__(
        self, layout: Layout, output_dtype: torch.dtype, backend: Backend | None, **buffers: Tensor | None
    ) -> None:
        super().__init__()
        if backend not in (None, *get_args(Backend)):
            raise ValueError(f"The backend is one of {get_args(Backend)}, not {backend!r}.")
        if output_dtype not in FLOATS:
            raise ValueError(f"The output_dtype is one of {FLOATS}, not {output_dtype!r}.")
        self._layout, self._output_dtype, self._backend = layout, output_dtype, backend
        for name in _BUFFERS:
            self.register_buffer(name, buffers.get(name.removeprefix("_")))
        self.register_buffer("_format", torch.tensor(describe(layout), device=self._weight.device))
        self._deferred, self._fault = False, torch.zeros(1, dtype=torch.int64, device="cpu")
        self._set_up_device()

    def _set_up_device(self) -> None:
        """Make the helper tensors on the weights' device, and register with the operators.

        The helpers are not buffers, because `to_empty` and DistributedDataParallel would overwrite them.
        """
        for name, buffer in list(self.named_buffers()):  # one that was loaded with `assign` may have strides
            self._buffers[name] = buffer.contiguous()
        device = self._weight.device
        self._device_layout = self._layout.table_info().to(device), self._layout.feature_info().to(device)
        self._fault = torch.tensor([0 if self._fault.is_meta else int(self._fault)], device=device)
        # The tables are no inputs of the operator, so this dummy input makes autograd call backward.
        self._anchor = torch.zeros(1, dtype=torch.float32, device=device, requires_grad=self._IS_TRAINABLE)
        if self._IS_TRAINABLE:  # drop its gradient, since accumulating that would cost a launch
            self._anchor.register_post_accumulate_grad_hook(lambda anchor: setattr(anchor, "grad", None))
        # A new key each time, since a graph that torch.compile captured holds the old tensors' addresses.
        self._operator_key = custom_ops.register(self._run_forward, self._run_backward)

    @property
    def backend(self) -> Backend:
        """The back end in use.

        Unless one was chosen, it is `triton` on a GPU. It is `numba` on a CPU if Numba is installed, and
        otherwise `torch`.
        """
        device = self._fault.device  # the tables' device, which a buffer would take longer to tell
        return self._backend or _default_backend(device)

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        """Look up and pool a batch of bags.

        `indices` and `per_sample_weights` are [ids], and `offsets` is [features * batch + 1]. The result is
        [batch, sum of dims], or for unpooled tables [ids, widest dim].

        Bag `i` is `indices[offsets[i] : offsets[i + 1]]`, and feature `f` of sample `b` is bag `f * batch +
        b`. Ids past the last offset are not read, so one buffer can hold any batch that fits.
        """
        if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            raise NotImplementedError("An exported graph would not hold these tables. Export their weights.")
        layout = self._layout
        rows = self._check_arguments(indices, offsets, per_sample_weights)
        width = layout.width if layout.pooled else layout.item_dim
        return self._look_up(Lookups(indices, offsets, per_sample_weights), rows, width)

    def _look_up(self, batch: Lookups, rows: int, width: int) -> Tensor:
        """Look up a checked batch. The output's shape is [rows, width]."""
        trains = self._IS_TRAINABLE and torch.is_grad_enabled()
        weights = None if batch.weights is None else batch.weights.float()
        if weights is not None and not trains:
            weights = weights.detach()
        size = order_size(self._layout, batch) if trains else 0
        tensors = (batch.indices, batch.offsets, weights)
        # Tracers must see an operator, and meta tensors have no memory that a kernel could read.
        if torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or batch.indices.is_meta:
            shape = (rows, width, self._output_dtype, size)
            return custom_ops.look_up(self._anchor, *tensors, self._operator_key, *shape, self._deferred)[0]
        # Autograd ties a leaf to the stream of the oldest graph that still holds it. With a new leaf, an
        # output that was kept from an earlier step cannot break the capture of a CUDA graph.
        anchor = self._anchor.detach().requires_grad_(trains)
        return _LookUp.apply(anchor, *tensors, self, (rows, width), size)

    def check(self) -> None:
        """Raise if any batch since the last check had a bad id or offset. This waits for the GPU.

        Such a batch reads nothing outside its tables, and updates no row.
        """
        if fault := int(self._fault):
            self._fault.zero_()
            raise id_errors.explain(fault, self._layout)

    def _check_arguments(self, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> int:
        """Check types, shapes and devices, which needs no GPU wait. Returns the output's number of rows."""
        device = self._weight.device
        for name, given in (("indices", indices), ("offsets", offsets), ("per_sample_weights", weights)):
            if given is None and name == "per_sample_weights":
                continue
            if not isinstance(given, Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(given).__name__}.")
            if given.device != device:
                raise ValueError(f"{name} are on {given.device}, but the tables on {device}.")
        for name, tensor in (("indices", indices), ("offsets", offsets)):
            if tensor.dim() != 1 or tensor.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"{name} must be 1-D int32 or int64, not {tensor.dim()}-D {tensor.dtype}.")
        if weights is not None and (weights.shape != indices.shape or not weights.is_floating_point()):
            raise TypeError(
                f"per_sample_weights must be floats of the shape of indices, {tuple(indices.shape)}, "
                f"not {weights.dtype} of {tuple(weights.shape)}."
            )
        layout, count, bags = self._layout, indices.shape[0], offsets.shape[0] - 1
        features = len(layout.features)
        if bags < 0 or bags % features:
            raise ValueError(f"{features} features need {features} * batch + 1 offsets, not {bags + 1}.")
        if bags == 0 and count > 0:
            raise ValueError(f"One offset makes a batch of no samples, but there are {count} indices.")
        rows = bags // features if layout.pooled else count
        values = bags // features * layout.width + count * layout.item_dim
        if count > MAX_COUNT or values // layout.unit > MAX_COUNT or bags > MAX_COUNT:
            raise ValueError(
                f"A batch of {count:,} ids, with an output of {rows:,} rows, is too large. Split it."
            )
        return rows

    def _store(self) -> Store:
        return Store(*self._device_layout, self._fault, *_stored_buffers(self._buffers))

    def _implementation(self) -> ModuleType:
        """The back end's module. It is imported on first use, since a CPU machine need not have Triton."""
        backend, weight = self.backend, self._weight
        if backend == "triton" and not (weight.is_cuda or "TRITON_INTERPRET" in os.environ):
            raise ValueError(f"The Triton back end needs a GPU, but the tables are on {weight.device}.")
        if backend == "numba" and not weight.is_cpu:
            raise ValueError(f"The Numba back end needs a CPU, but the tables are on {weight.device}.")
        return _import_backend(backend)

    def _run_forward(self, batch: Lookups, out: Tensor, buffer: Tensor) -> None:
        """Fill `out`, and the lookup order in `buffer` unless that is empty."""
        if batch.offsets.shape[0] > 1:
            order = view_order(self._layout, batch, buffer) if buffer.shape[0] else None
            with torch.cuda.device_of(out):
                self._implementation().forward(self._layout, self._store(), batch.contiguous(), out, order)

    def _run_backward(self, batch: Lookups, buffer: Tensor, grad: Tensor, weight_grad: Tensor | None) -> None:
        """The backward pass. Autograd calls it only for a subclass that sets `_IS_TRAINABLE`."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a model to another device, but not to another dtype: each buffer has the one it needs."""

        def move(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        before = self._weight
        super()._apply(move, recurse)
        if self._weight is not before:
            self._set_up_device()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Register a copied module apart from the original, since it has tables of its own."""
        super().__setstate__(state)
        self._set_up_device()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        before = self._weight
        if saved := {
            key.removeprefix(prefix): state_dict[key] for key in state_dict if key.startswith(prefix)
        }:
            check_fits(self._layout, dict(self.named_buffers()), saved)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        if self._weight is not before:
            self._set_up_device()

    def extra_repr(self) -> str:
        """The tables' count, rows and type, for `print(module)`."""
        return f"{len(self._layout.tables)} tables, {self._layout.rows:,} rows, {self._weight.dtype}"


@cache
def _default_backend(device: torch.device) -> Backend:
    if device.type == "cuda":
        return "triton"
    return "numba" if device.type == "cpu" and find_spec("numba") else "torch"


@cache
def _import_backend(backend: Backend) -> ModuleType:
    return import_module(f"ctrflow.kernels.embedding.{'pytorch' if backend == 'torch' else backend}.backend")


class _LookUp(torch.autograd.Function):
    """A module's forward and backward in eager code. `custom_ops` has the same for `torch.compile`."""

    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor,
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        module: EmbeddingBase,
        shape: tuple[int, int],
        order_size: int,
    ) -> Tensor:
        out = indices.new_empty(shape, dtype=module._output_dtype)
        order = indices.new_empty(order_size, dtype=torch.int64)
        module._run_forward(Lookups(indices, offsets, weights), out, order)
        ctx.module = module
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(indices, offsets, weights, order)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        # `once_differentiable` is slow, and matters only under `create_graph`. It calls this method again,
        # with gradients off.
        if torch.is_grad_enabled():
            return once_differentiable(_LookUp.backward)(ctx, grad)
        weight_grad = None
        if grad is not None:
            indices, offsets, weights, order = ctx.saved_tensors
            weight_grad = weights.new_zeros(weights.shape) if ctx.needs_input_grad[3] else None
            run = ctx.module._run_backward
            if torch.compiler.is_compiling():  # a compiled function has called `backward` on an eager output
                run = torch.compiler.disable(run)
            run(Lookups(indices, offsets, weights), order, grad, weight_grad)
        return None, None, None, weight_grad, None, None, None


def weight_views(module: EmbeddingBase) -> list[Tensor]:
    """A writable [rows, dim] view of each table as it is stored: int8 codes, or floats before lazy decay."""
    return module._layout.views(module._weight)
