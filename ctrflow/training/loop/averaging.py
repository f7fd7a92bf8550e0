"""A moving average of all weights. When it is on, the average is what gets validated and kept."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ctrflow.training.defaults import SNAPSHOTS_PER_EPOCH
from ctrflow.training.loop.step import Step

SWAPPED_VALUES = 1 << 24  # a table is swapped in pieces of this size, so that it needs no third copy


class Average:
    """An exponential moving average of a network's weights, over about one epoch.

    It is updated from a few snapshots in each epoch, so most steps make no pass over the tables.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self.weights = {name: weight.clone() for name, weight in self._live().items()}

    def add(self, snapshot: int) -> None:
        """Blend the current weights into the average.

        `snapshot` counts the calls from 1. Early snapshots are forgotten sooner, since they are far from
        trained.
        """
        share = min(1, max(3 / snapshot, 1 / SNAPSHOTS_PER_EPOCH))
        for name, weight in self._live().items():
            self.weights[name].lerp_(weight, share)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Put the average into the network for the block, and the trained weights back afterwards."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, weight in self._live().items():
            count = weight.numel() // SWAPPED_VALUES + 1
            pieces = (torch.atleast_1d(values).chunk(count) for values in (weight, self.weights[name]))
            for live, averaged in zip(*pieces, strict=True):
                before = live.clone()
                live.copy_(averaged)
                averaged.copy_(before)
        self._step.state_changed()

    def _live(self) -> dict[str, Tensor]:
        """Views of the network's floating-point weights and buffers, by name."""
        weights = self._step.network.weights().items()
        return {name: part.values for name, part in weights if part.values.is_floating_point()}
