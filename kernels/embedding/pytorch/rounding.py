"""Stochastic rounding to 16 bits, so that steps smaller than a weight's last bit still add up."""

import torch
from torch import Tensor

MIX1, MIX2 = 0x7FEB352D, 0x2C1B3C6D


def _mix(x: Tensor) -> Tensor:
    x = (x ^ (x >> 16)) * MIX1
    return (x ^ (x >> 15)) * MIX2


def round_stochastically(values: Tensor, rows: Tensor, steps: Tensor, dtype: torch.dtype) -> Tensor:
    """Round [n, dim] float32 `values` to one of their two neighbours in `dtype`, without bias.

    Noise is added to the bits that are then dropped. The noise is a hash of the step, the row and the column,
    so runs repeat, replicas agree, and so do the back ends.
    """
    dropped = 13 if dtype == torch.float16 else 16
    seed = _mix(_mix(steps.long().int()) + rows.int())[:, None]
    columns = torch.arange(values.shape[1], dtype=torch.int32, device=values.device)
    noise = (_mix(seed + columns) >> 16) & ((1 << dropped) - 1)
    lift: Tensor | float = 0.0
    if dtype == torch.float16:  # lift subnormals into the lowest normal range, which has their spacing
        lift = torch.where(values.abs() < 2.0**-14, torch.where(values < 0, -(2.0**-14), 2.0**-14), 0.0)
    bits = ((values + lift).view(torch.int32) + noise) >> dropped << dropped
    return torch.where(values.isnan(), values, bits.view(torch.float32) - lift).to(dtype)
