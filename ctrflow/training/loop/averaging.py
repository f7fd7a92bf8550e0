"""A moving average of all weights, which is what gets validated and kept."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ctrflow.training.defaults import SNAPSHOTS_PER_EPOCH
from ctrflow.training.loop.step import Step


class Average:
    """It remembers about an epoch. Snapshots are rare, so it costs no pass over the tables at each step."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self.weights = {name: weight.clone() for name, weight in self._live().items()}

    def add(self, snapshot: int) -> None:
        """`snapshot` counts from 1. The first ones are forgotten sooner, since they are far from trained."""
        share = min(1, max(3 / snapshot, 1 / SNAPSHOTS_PER_EPOCH))
        for name, weight in self._live().items():
            self.weights[name].lerp_(weight, share)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """The network has the average meanwhile."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, weight in self._live().items():
            held = torch.clone(weight)
            weight.copy_(self.weights[name])
            self.weights[name].copy_(held)
        self._step.state_changed()

    def _live(self) -> dict[str, Tensor]:
        weights = self._step.network.weights().items()
        return {name: own.values for name, own in weights if own.values.is_floating_point()}
