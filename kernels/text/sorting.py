"""Grouping, searching and ordering texts, by sorting 64-bit keys.

Texts are grouped by their fingerprints, and the bytes are then compared. If two different texts collide, the
work is done again with another seed, so every result is exact.
"""

from itertools import count

import torch
from torch import Tensor

from ctrflow.kernels.text.texts import Texts


def group(texts: Texts) -> tuple[Texts, Tensor]:
    """Returns the distinct texts in no set order, and [texts] int64: the index of each text among those."""
    seed = 0
    while True:
        keys, groups = torch.unique(texts.fingerprints(seed), return_inverse=True)
        members = torch.empty_like(keys).scatter_(0, groups, torch.arange(len(texts), device=keys.device))
        distinct = texts.take(members)
        if texts.equals(distinct.take(groups)).all():
            return distinct, groups
        seed += 1


class TextIndex:
    """Finds texts among some distinct ones."""

    def __init__(self, texts: Texts) -> None:
        self._texts = texts
        for self._seed in count():
            self._keys, self._rows = texts.fingerprints(self._seed).sort()
            if not (self._keys[1:] == self._keys[:-1]).any():
                break

    def find(self, texts: Texts) -> Tensor:
        """Returns [texts] int64: the index of each text among the distinct ones, or -1."""
        if not len(self._texts):
            return torch.full_like(texts.starts, -1)
        places = torch.searchsorted(self._keys, texts.fingerprints(self._seed))
        rows = self._rows[places.clamp_(max=len(self._texts) - 1)]
        return torch.where(texts.equals(self._texts.take(rows)), rows, -1)


def sort_order(numbers: Tensor, texts: Texts) -> Tensor:
    """Returns the indices that sort distinct texts by their `numbers`, and ties by their bytes.

    Each round sorts the rows that are still tied by their next seven bytes, within their run of ties.
    """
    runs, order = numbers.sort()
    places = torch.arange(len(order), device=order.device)  # where in `order` the tied rows stand
    is_like_next, first_byte = runs[1:] == runs[:-1], 0
    while is_like_next.any():
        starts_run = torch.nn.functional.pad(~is_like_next, (1, 0), value=True)
        is_tied = ~starts_run | torch.nn.functional.pad(is_like_next, (0, 1))
        places, runs = places[is_tied], starts_run.cumsum(0)[is_tied]
        keys, by_key = texts.take(order[places]).sort_keys(first_byte).sort()
        by_run = runs[by_key].argsort(stable=True)
        order[places], keys = order[places][by_key[by_run]], keys[by_run]
        is_like_next = (runs[1:] == runs[:-1]) & (keys[1:] == keys[:-1]) & (keys[1:] & 8 > 0)
        first_byte += 7
    return order
