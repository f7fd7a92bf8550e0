"""Showing the model its training rows as an older model would have met them.

A model is served after its training rows end, so the newest ids that it meets are unknown to it, and the ids
that it knows are no longer new. Where items age, as news does, those two groups have very different click
rates. So each training row draws a *gap*, up to the length of the held-out parts, and its ids that first
occurred within that gap before the row are masked as unknown.

Times are counted in *steps*, each of which holds an equal share of the training rows.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctrflow.data.splitting.stage import SplitSummary, partitions
from ctrflow.data.storage.partitions import read_partition
from ctrflow.features.devices.base import Array, Device
from ctrflow.threads import in_threads

STEPS = 4096
SAMPLED_TIMES = 64 * STEPS  # about this many rows give the steps' edges
MAX_GAP_SHARE = 0.5  # of the training rows
UNMASKED_EVERY = 8  # one row in so many has no gap, so that an id whose rows all come at once is trained too


class Clock(NamedTuple):
    """Turns the times of training rows into steps."""

    key: str  # of the time column
    edges: np.ndarray  # [STEPS - 1] float64: the time at which each step ends
    longest_gap: int  # in steps

    @classmethod
    def of(cls, split: Path) -> "Clock | None":
        """Returns the clock of a split, or None if the split is not by time."""
        data = SplitSummary.read(split)
        if not data.time:
            return None
        key, stride = data.time.key, data.rows["train"] // SAMPLED_TIMES + 1

        def sample(path: Path) -> np.ndarray:
            return np.array(read_partition(path, [key])[0].to_numpy()[::stride])

        times = np.sort(np.concatenate(list(in_threads(sample, partitions(split, "train")))))
        share = min((data.rows["validation"] + data.rows["test"]) / data.rows["train"], MAX_GAP_SHARE)
        return cls(key, times[np.arange(1, STEPS) * len(times) // STEPS], max(round(share * STEPS), 1))

    def steps(self, times: Array, device: Device) -> Array:
        """Returns the int32 step of each of a batch's times. Equal times have one step."""
        return device.cast(device.xp.searchsorted(device.array(self.edges), times), "int32")

    def known_until(self, times: Array, draws: Sequence[Array], device: Device) -> Array:
        """Returns each row's last step whose new ids it knows. `draws` are three random integers a row."""
        gaps, ties, exemptions = draws
        first = self.steps(times, device)
        # A coarse time, such as a date, covers many steps, and its rows are spread over those.
        last = device.xp.searchsorted(device.array(self.edges), times, side="right")
        until = first + ties % (last - first + 1) - (1 + gaps % self.longest_gap)
        # A row so early that no older model could exist keeps its ids.
        return device.xp.where((until < 0) | (exemptions % UNMASKED_EVERY == 0), STEPS, until)


def first_steps_path(folder: Path, feature: int) -> Path:
    """Returns the path of the step in which each id of one of `FittedFeatures.coded` first occurs."""
    return folder / f"first-steps-{feature}.npy"
