"""A batch of sequences, whose items lie end to end without padding."""

from typing import NamedTuple

import torch
from torch import Tensor

from ctrflow.config.item_details import AGE_STEPS, FIRST_ID, STEPS_PER_DOUBLING

TYPICAL_AGE, AGE_SPREAD = 16, 4  # in doublings of a second, so that ages from a minute to a year are near 0


class Jagged(NamedTuple):
    """One sequence for each row. Row n has the `lengths[n]` items from `starts[n]` on, oldest first.

    In training, each row has items of its own. In a ranking, all candidates point to one history. There is at
    least one item, even if no row has any.
    """

    items: Tensor  # [items, dim]: each item's embedding
    details: Tensor  # [items] int32: in a live history, FIRST_ID + the code of each item's age and labels
    starts: Tensor  # [batch] int32
    lengths: Tensor  # [batch] int32
    # [width] int32: the numbers from 0 on, for a width that no row exceeds. It is a tensor so that the width
    # of an exported graph can vary.
    steps: Tensor

    @classmethod
    def input_names(cls, number: int) -> list[str]:
        """The names of the fields of the nth sequence, as inputs of an exported graph.

        They equal the bundle's `sequence_inputs`, which a model may not import.
        """
        return [f"{field}_{number}" for field in cls._fields]

    def places(self) -> tuple[Tensor, Tensor]:
        """Two [batch, width] tensors for padding: the number of each place's item, and whether it has one.

        The padding comes first, so every row's newest item is in its last place.
        """
        nth = self.steps + (self.lengths - self.steps.shape[0])[:, None]
        mask = nth >= 0
        return (self.starts[:, None] + nth) * mask, mask


def take(values: Tensor, places: Tensor) -> Tensor:
    """`values[places]`. Indexing would be exported as ONNX's GatherND, which is slower and takes no int32."""
    return values.index_select(0, places.flatten()).unflatten(0, places.shape)


def ages_of(details: Tensor) -> Tensor:
    """log2(1 + seconds) of each item's age, in the shape of `details`."""
    return ((details - FIRST_ID) % AGE_STEPS).float() / STEPS_PER_DOUBLING


def labels_of(details: Tensor, labels: int) -> Tensor:
    """[..., labels]: each item's labels as 0 or 1, from `details` of any shape."""
    bits = AGE_STEPS * 2 ** torch.arange(labels, device=details.device)
    return ((details[..., None] - FIRST_ID) // bits % 2).float()


def code_traits(labels: int) -> Tensor:
    """[ids of details, 1 + labels]: for each id, a scaled age, and each label as -1 or 1."""
    details = torch.arange(FIRST_ID + (AGE_STEPS << labels))
    return torch.column_stack(
        [(ages_of(details) - TYPICAL_AGE) / AGE_SPREAD, 2 * labels_of(details, labels) - 1]
    )
