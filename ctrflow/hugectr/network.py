"""The network that a HugeCTR model file describes."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

from ctrflow.config.model import ModelConfig
from ctrflow.hugectr.model_file.graph import Embedding, Graph, add_tops, numbered
from ctrflow.hugectr.model_file.layers import Shape
from ctrflow.hugectr.network_layers import build_layer
from ctrflow.hugectr.options import HugeCTROptions
from ctrflow.models.base import Architecture
from ctrflow.models.batch import EMBEDDINGS, FeatureBatch, Fields, TableRequest
from ctrflow.models.layers import Dense


class HugeCTR(Architecture):
    """Runs the layers of a HugeCTR model file in order, on tensors that have the file's names."""

    Options = HugeCTROptions

    def __init__(self, fields: Fields, config: ModelConfig) -> None:
        super().__init__(fields)
        assert config.resolved and config.resolved.graph, "the config has not been through resolve_config"
        self.graph = graph = Graph.model_validate(config.resolved.graph)
        number = {feature: place for place, feature in enumerate(numbered(fields.sparse))}
        lookups: list[TableRequest] = []
        for embedding in graph.embeddings:
            # Each embedding layer needs rows of its own. Shared lookups of one dim would get one table, so
            # only the first layer of each dim shares.
            shared = all(lookup.dim != embedding.dim for lookup in lookups)
            lookups += [
                TableRequest(number[f], embedding.dim, shared) for slot in embedding.slots for f in slot
            ]
        self.request_tables(EMBEDDINGS, lookups)
        self.widths = [sum(map(len, embedding.slots)) * embedding.dim for embedding in graph.embeddings]

        shapes = {graph.dense: Shape(1, (len(fields.numbers),))}
        shapes |= {each.top: Shape(1, (len(each.slots), each.dim)) for each in graph.embeddings}
        self.layers = nn.ModuleList()
        rectified = set()  # the tops whose linear layer has already applied the ReLU that follows it
        for layer in graph.layers:
            add_tops(layer, shapes)
            readers = [other for other in graph.layers if layer.top[0] in other.bottom]
            bottoms = [shapes[name] for name in layer.bottom]
            then = readers[0] if len(readers) == 1 else None
            module = build_layer(layer, bottoms, shapes[layer.top[0]], then)
            is_done = layer.type == "ReLU" and layer.bottom[0] in rectified
            self.layers.append(nn.Identity() if is_done else module)
            if isinstance(module, Dense) and module.relu:
                rectified.add(layer.top[0])
        if not list(self.parameters()):  # a purely linear model; the dense optimiser still needs a weight
            self.idle = nn.Parameter(torch.zeros(1))

    def forward(self, batch: FeatureBatch) -> Tensor:
        tensors = {self.graph.dense: batch.numbers}
        pooled = batch.group(EMBEDDINGS)
        parts = pooled.split(self.widths, dim=1) if len(self.widths) > 1 else [pooled]
        for embedding, part in zip(self.graph.embeddings, parts, strict=False):
            tensors[embedding.top] = _combine(embedding, part.unflatten(1, (-1, embedding.dim)))
        for layer, module in zip(self.graph.layers, self.layers, strict=True):
            tops = module(*(tensors[name] for name in layer.bottom))
            tensors.update(zip(layer.top, tops if isinstance(tops, Sequence) else [tops], strict=True))
        return tensors[self.graph.logit]

    def penalty(self) -> Tensor | None:
        """The file's L1 or L2 regulariser over all dense weights, if it has one."""
        if not (self.graph.l1 or self.graph.l2):
            return None
        weights = torch.cat([weight.flatten() for weight in self.parameters()])
        return (
            self.graph.l1 * weights.abs().sum()
            if self.graph.l1
            else self.graph.l2 / 2 * weights.square().sum()
        )


def _combine(embedding: Embedding, pooled: Tensor) -> Tensor:
    """Pool the features of each slot: [batch, features, dim] -> [batch, slots, dim].

    Neighbouring slots with the same number of features are pooled in one operation.
    """
    parts, start = [], 0
    for size, run in groupby(map(len, embedding.slots)):
        end = start + size * len(list(run))
        part = pooled[:, start:end]
        if size > 1:
            part = part.unflatten(1, (-1, size))
            part = part.mean(2) if embedding.mean else part.sum(2)
        parts.append(part)
        start = end
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
