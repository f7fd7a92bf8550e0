"""The layers and functions that the architectures share.

Each is written in plain torch, which is what a CPU runs and what is exported. On a GPU, most call a Triton
kernel instead. The kernels are imported on first use, since a CPU machine need not have Triton.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear, pad

LARGE_PRODUCT = 1 << 23  # multiplications. A smaller product takes less time than a convolution's set-up


def aligned(width: int) -> int:
    """Round a width up to a multiple of 8. Fast tensor-core kernels need rows of a multiple of 16 bytes."""
    return -(-width // 8) * 8


def uses_kernels(x: Tensor) -> bool:
    """Whether a layer runs its Triton kernel on this input. The kernels need a GPU, and have no float64."""
    return x.is_cuda and x.dtype != torch.float64


def lowered(x: Tensor) -> Tensor:
    """Cast `x` to the type that autocast gives matrix products. Outside autocast, return it unchanged."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def runs_in_16_bits(x: Tensor) -> bool:
    """Whether matrix products with `x` run in 16 bits."""
    return x.element_size() < 4 or torch.is_autocast_enabled(x.device.type)


@cache
def convolves_faster() -> bool:
    """Whether this CPU is an AMD processor with AVX-512, of which oneDNN makes use and MKL does not."""
    info = Path("/proc/cpuinfo")
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and info.exists()
        and "AuthenticAMD" in info.read_text()
    )


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, by the faster of torch's two libraries for a CPU.

    torch gives a float32 matrix product to MKL, but a convolution to oneDNN. Where that is twice as fast, a
    large product is written as a 1 x 1 convolution over an image of one pixel for each row.
    """
    if torch.compiler.is_compiling() or not x.is_cpu or x.dtype != torch.float32 or runs_in_16_bits(x):
        return linear(x, weight, bias)
    if x.dim() != 2 or len(x) * weight.numel() < LARGE_PRODUCT or not convolves_faster():
        return linear(x, weight, bias)
    image = x.contiguous()[None, None].permute(0, 3, 1, 2)  # [1, inputs, 1, batch], channels last
    return conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).flatten(0, 2)


def join(*parts: Tensor, width: int | None = None) -> Tensor:
    """Concatenate [batch, n] matrices in autocast's type, and pad with zeros up to `width` columns.

    Parts of width 0 are left out, so that they do not reach the exported graph.
    """
    kept = [lowered(part) for part in parts if part.shape[1]]
    if width is not None and (missing := width - sum(part.shape[1] for part in kept)):
        kept.append(kept[0].new_zeros(kept[0].shape[0], missing))
    return torch.cat(kept, dim=1) if len(kept) > 1 else kept[0]


def extend(pooled: Tensor, tail: Sequence[Tensor], spare: int, width: int) -> Tensor:
    """Compute `join(pooled, *tail, width=width)`, for an architecture whose `spare_columns` is `spare`.

    In training, `pooled` is already `width` wide. The tail is then written into its spare columns, so that
    neither `pooled` nor its gradient is copied.
    """
    if pooled.shape[1] < width or not spare:
        return join(pooled, *tail, width=width)
    return _Extend.apply(pooled, join(*tail) if len(tail) > 1 else tail[0], width - spare)


class _Extend(torch.autograd.Function):
    """Writes `tail` into `pooled` in place, from the column `start` on, and zeroes the columns after it."""

    @staticmethod
    def forward(ctx: Any, pooled: Tensor, tail: Tensor, start: int) -> Tensor:
        ctx.place = slice(start, start + tail.shape[1])
        ctx.mark_dirty(pooled)
        pooled[:, ctx.place] = tail
        pooled[:, ctx.place.stop :] = 0
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, grad[:, ctx.place] if ctx.needs_input_grad[1] else None, None


class Dense(nn.Module):
    """A linear layer from [batch, inputs] to [batch, outputs], with an optional ReLU.

    A single output without a ReLU is taken to be a logit, and is float32 also under autocast. The weight has
    `aligned(inputs)` columns, so the input may also come padded with zeros to that width.
    """

    def __init__(self, inputs: int, outputs: int, relu: bool = False) -> None:
        super().__init__()
        self.relu = relu
        self.is_logit = outputs == 1 and not relu
        plain = nn.Linear(inputs, outputs)
        self.weight = nn.Parameter(pad(plain.weight.detach(), (0, aligned(inputs) - inputs)))
        self.bias = plain.bias

    def forward(self, x: Tensor) -> Tensor:
        if uses_kernels(x):
            from ctrflow.kernels.dense.linear import Linear, Logits

            x = join(x, width=self.weight.shape[1])
            if self.is_logit:
                return Logits.apply(x, self.weight, self.bias)
            return Linear.apply(x, self.weight, self.bias, self.relu)
        weight = self.weight if x.shape[1] == self.weight.shape[1] else self.weight[:, : x.shape[1]]
        if self.is_logit and torch.is_autocast_enabled(x.device.type):
            with torch.autocast(x.device.type, enabled=False):
                return linear(x.float(), weight, self.bias)
        out = product(x, weight, self.bias)
        return out.relu() if self.relu else out


class Heads(Dense):
    """A linear head for each task, from [batch, inputs] to [batch, tasks] float32 logits."""

    def __init__(self, inputs: int, tasks: int) -> None:
        super().__init__(inputs, tasks)
        self.is_logit = True


def mlp(width: int, hidden: Sequence[int], dropout: float) -> nn.Sequential:
    """Build an MLP from [batch, width] to [batch, hidden[-1]], with a ReLU and dropout after every layer."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([width, *hidden]):
        layers += [Dense(inputs, outputs, relu=True), nn.Dropout(dropout)]
    return nn.Sequential(*layers)


class CrossLayers(nn.Module):
    """DCN V2's cross layers, each `x0 * (W x + b) + x`. The input and the output are [batch, width].

    With a `rank`, each W is the low-rank product `up @ down`. Without one, W is the full matrix `up`.
    """

    def __init__(self, width: int, layers: int, rank: int | None) -> None:
        super().__init__()
        self.down = nn.ModuleList(nn.Linear(width, rank, bias=False) for _ in range(layers)) if rank else None
        self._is_aligned = aligned(width) == width and aligned(rank or 0) == (rank or 0)
        self.up = nn.ModuleList(nn.Linear(rank or width, width) for _ in range(layers))

    def forward(self, x0: Tensor, tail: Tensor | None = None) -> Tensor:
        """The last layer's output. Any `tail` [batch, an aligned width] is joined to it."""
        layers = [
            (self.down[n].weight if self.down else None, up.weight, up.bias) for n, up in enumerate(self.up)
        ]
        values = x0.numel() + (0 if tail is None else tail.numel())
        # In float32 the kernel's products miss the tensor cores, and cuBLAS is ten times as fast.
        if uses_kernels(x0) and self._is_aligned and values < 2**31 and runs_in_16_bits(x0):
            from ctrflow.kernels.dense.cross import Cross

            return Cross.apply(lowered(x0), tail, *(parameter for layer in layers for parameter in layer))
        x = x0
        for down, up, bias in layers:
            x = x0 * product(x if down is None else product(x, down), up, bias) + x  # type: ignore[arg-type]
        return x if tail is None else join(x, tail)


class DotInteraction(nn.Module):
    """DLRM's interaction layer, which takes the dot product of every pair of embeddings.

    Its inputs are `bottom` [batch, dim], which has width 0 unless `has_bottom`, and `pooled`
    [batch, sparse * dim]. `bottom` counts as one more embedding. The output, [batch, self.width], holds
    `bottom`, then the dot products, and then zeros up to an aligned width.
    """

    pairs: Tensor

    def __init__(self, sparse: int, dim: int, has_bottom: bool) -> None:
        super().__init__()
        self.count, self.dim = sparse + has_bottom, dim
        first, second = torch.tril_indices(self.count, self.count, offset=-1)
        self.register_buffer("pairs", first * self.count + second, persistent=False)
        self.width = aligned(len(self.pairs) + has_bottom * dim)

    def forward(self, bottom: Tensor, pooled: Tensor) -> Tensor:
        if uses_kernels(pooled) and pooled.shape[1]:
            from ctrflow.kernels.dense.dot_interaction import Dots, fits, shared_bytes

            pooled = lowered(pooled)
            if fits(self.count, self.dim, pooled.element_size(), shared_bytes(pooled.device)):
                first = lowered(bottom).contiguous() if bottom.shape[1] else None
                return Dots.apply(first, pooled.contiguous(), self.dim)
        embeddings = join(bottom, pooled).unflatten(1, (-1, self.dim))
        dots = (embeddings @ embeddings.transpose(1, 2)).flatten(1)
        # ONNX Runtime gathers columns one value at a time. Rows are far quicker, transposing included.
        is_exported = torch.compiler.is_exporting()
        dots = dots.T.index_select(0, self.pairs).T if is_exported else dots.index_select(1, self.pairs)
        return join(bottom, dots, width=self.width)


def second_order(flat: Tensor, dim: int) -> Tensor:
    """A factorisation machine's second-order term, in linear time: [batch, n * dim] -> [batch].

    The term is the sum of the dot products of all pairs of the n embeddings. It has at least 32 bits.
    """
    if uses_kernels(flat):
        from ctrflow.kernels.dense.fm import SecondOrder

        return SecondOrder.apply(flat, dim)
    embeddings = flat.to(torch.promote_types(flat.dtype, torch.float32)).unflatten(1, (-1, dim))
    return 0.5 * (embeddings.sum(1).square() - embeddings.square().sum(1)).sum(1)
