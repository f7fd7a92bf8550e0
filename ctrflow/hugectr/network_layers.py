"""HugeCTR's dense layers in torch, with the initial weights that HugeCTR v2.2 gives them."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import assert_never

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctrflow.hugectr.model_file import layers
from ctrflow.hugectr.model_file.layers import AnyLayer, Initializer, Shape
from ctrflow.models.layers import Dense, DotInteraction, join, second_order

TRUNCATED_DEVIATION = 0.87962566  # the deviation of a standard normal truncated at -2 and 2


def build_layer(layer: AnyLayer, bottoms: Sequence[Shape], top: Shape, then: AnyLayer | None) -> nn.Module:
    """Build the module that maps a layer's inputs (bottoms) to its output (top), or to a list of outputs.

    `then` is the layer that reads the top, if only one does. A linear layer also does the work of a ReLU that
    follows it, and FmOrder2 that of a ReduceSum, to save a kernel.
    """
    match layer:
        case layers.Add():
            return Stateless(lambda *parts: reduce(torch.add, parts))
        case layers.BatchNorm():
            return BatchNorm(top.width, layer.bn_param)
        case layers.Concat():
            return Stateless(join)
        case layers.Dropout():
            return nn.Dropout(layer.rate)
        case layers.Elu():
            return nn.ELU(layer.elu_param.alpha)
        case layers.FmOrder2() if isinstance(then, layers.ReduceSum):
            return Stateless(lambda x: second_order(x, top.width)[:, None])
        case layers.FmOrder2():
            return Stateless(lambda x: _pair_products(x.unflatten(1, (-1, top.width))))
        case layers.InnerProduct():
            relu = layer.type == "FusedInnerProduct" or (then is not None and then.type == "ReLU")
            return _inner_product(bottoms[0].width, layer.fc_param, relu)
        case layers.Interaction():
            return Interaction(bottoms[1].dims[0], bottoms[1].width, top.width)
        case layers.MultiCross():
            return MultiCross(top.width, layer.mc_param)
        case layers.Multiply():
            return Multiply(*layer.weight_dims, layer.weight_init)
        case layers.Plain():
            return nn.ReLU() if layer.type == "ReLU" else nn.Identity()
        case layers.ReduceSum():
            return Stateless(lambda x: x.sum(layer.axis, keepdim=True))
        case layers.Reshape():
            return Select(layer.selected) if layer.selected else Stateless(lambda x: x.reshape(-1, top.width))
        case layers.Slice():
            return Stateless(lambda x: [x[:, start:end] for start, end in layer.ranges])
    assert_never(layer)


class Stateless(nn.Module):
    """A function without weights, as a module."""

    def __init__(self, function: Callable[..., Tensor | list[Tensor]]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *bottoms: Tensor) -> Tensor | list[Tensor]:
        return self.function(*bottoms)


class BatchNorm(nn.BatchNorm1d):
    """HugeCTR's batch norm. Its `factor` is the weight of the newest batch, which torch calls momentum."""

    def __init__(self, width: int, settings: layers.Normalization) -> None:
        super().__init__(width, settings.eps, settings.factor)
        for weight, kind in ((self.weight, settings.gamma_init), (self.bias, settings.beta_init)):
            if kind:
                _fill(weight, kind, width)

    def forward(self, x: Tensor) -> Tensor:
        learns = self.training and x.shape[0] > 1  # one row has no variance
        statistics = self.running_mean, self.running_var
        return functional.batch_norm(
            x, *statistics, self.weight, self.bias, learns, self.momentum or 0, self.eps
        )


class Interaction(nn.Module):
    """HugeCTR's dot interaction, from [batch, dim] and [batch, slots, dim] to [batch, width].

    The output holds the first input, the dot product of every pair of embeddings, and one zero of padding.
    """

    def __init__(self, slots: int, dim: int, width: int) -> None:
        super().__init__()
        self.dots, self.width = DotInteraction(slots, dim, has_bottom=True), width

    def forward(self, bottom: Tensor, slots: Tensor) -> Tensor:
        return join(self.dots(bottom, slots.flatten(1))[:, : self.width], width=self.width)


class MultiCross(nn.Module):
    """DCN's cross layers, each `x0 (x . w) + b + x`. The input and the output are [rows, width]."""

    def __init__(self, width: int, settings: layers.Crossing) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.empty(1, width) for _ in range(settings.num_layers))
        self.biases = nn.ParameterList(torch.empty(width) for _ in range(settings.num_layers))
        for weight, bias in zip(self.weights, self.biases, strict=True):
            _fill(weight, settings.weight_init or "XavierUniform", 2 * width)
            _fill(bias, settings.bias_init or "Zero", width)

    def forward(self, x0: Tensor) -> Tensor:
        x = x0
        for weight, bias in zip(self.weights, self.biases, strict=True):
            x = x0 * functional.linear(x, weight) + bias + x
        return x


class Multiply(nn.Module):
    """Turns each value into an embedding, by learned weights: [rows, width] -> [rows, width * dim]."""

    def __init__(self, width: int, dim: int, kind: Initializer | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width, dim))
        _fill(self.weight, kind or "XavierUniform", width + width * dim)

    def forward(self, x: Tensor) -> Tensor:
        return (x[:, :, None] * self.weight).flatten(1)


class Select(nn.Module):
    """Concatenates the chosen slots of an embedding: [rows, slots, dim] -> [rows, chosen slots * dim]."""

    slots: Tensor

    def __init__(self, slots: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("slots", torch.tensor(slots), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.slots).flatten(1)


def _pair_products(embeddings: Tensor) -> Tensor:
    """Sum the elementwise products of all pairs: [rows, count, dim] -> [rows, dim].

    The subtraction loses too many digits in 16 bits, so the inputs are widened first.
    """
    embeddings = embeddings.to(torch.promote_types(embeddings.dtype, torch.float32))
    return 0.5 * (embeddings.sum(1).square() - embeddings.square().sum(1))


def _inner_product(inputs: int, settings: layers.Product, relu: bool) -> nn.Module:
    outputs = settings.num_output
    linear = Dense(inputs, outputs, relu)
    _fill(linear.weight[:, :inputs], settings.weight_init or "XavierNorm", inputs + outputs)
    if settings.bias_init:
        _fill(linear.bias, settings.bias_init, outputs)
    else:
        _fill_normal(linear.bias, math.sqrt(1 / outputs))
    return linear


def _fill(weight: Tensor, kind: Initializer, fans: int) -> None:
    """Initialise `weight` as HugeCTR does.

    `fans` is the layer's inputs plus outputs, or for a bias its outputs.
    """
    variance = 1 / max(fans / 2, 1)
    if kind == "XavierNorm":
        _fill_normal(weight, math.sqrt(variance) / TRUNCATED_DEVIATION)
    else:
        limit = {"Uniform": 1 / fans, "XavierUniform": math.sqrt(3 * variance), "Zero": 0}[kind]
        nn.init.uniform_(weight, -limit, limit)


def _fill_normal(weight: Tensor, deviation: float) -> None:
    nn.init.trunc_normal_(weight, std=deviation, a=-2 * deviation, b=2 * deviation)
