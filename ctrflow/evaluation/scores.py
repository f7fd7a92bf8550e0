"""The scores stage: a bundle's scores of a split's test rows, which evaluation and the gate both read.

The stage is keyed by the bundle's checksums, so the gate reuses it only for the very bytes that it judges.
"""

import logging
from functools import cached_property
from pathlib import Path

import numpy as np

from ctrflow.bundle.format.manifest import bundle_digest
from ctrflow.bundle.scoring import Bundle
from ctrflow.data.splitting.stage import SplitSummary, partitions
from ctrflow.data.storage.partitions import read_narrowed, read_partition
from ctrflow.errors import CtrflowError
from ctrflow.features.devices.choosing import DeviceChoice, uses_gpu
from ctrflow.memory_maps import new_mapped
from ctrflow.progress import progress
from ctrflow.stages import run_stage

log = logging.getLogger(__name__)

_SCORES = "scores.npy"


class SplitScorer:
    """Scores a split's rows with a bundle, on a GPU if `device` allows it and the test rows are many."""

    def __init__(self, bundle: Bundle, split: Path, device: DeviceChoice) -> None:
        """`bundle` is open on the CPU, and `device` is `train.device`."""
        self._on_cpu, self._split, self._rows = bundle, split, SplitSummary.read(split).rows["test"]
        self._wants_gpu = device != "cpu" and uses_gpu("auto", self._rows, "train.device")

    @cached_property
    def bundle(self) -> Bundle:
        """The bundle on the GPU, or on the CPU if it is not wanted there or cannot run there."""
        if self._wants_gpu and not self._on_cpu.manifest.model.is_custom:
            try:
                return Bundle(self._on_cpu.folder, "cuda", cache="off", is_verified=True, is_for_batches=True)
            except CtrflowError as error:
                log.info("%-9s on the CPU. %s", "scores", str(error).partition(". ")[0].rstrip(".") + ".")
        return self._on_cpu

    def test_scores(self) -> np.ndarray:
        """Runs the stage, or reuses it. Returns [test rows, tasks] float32, mapped from its file."""

        def build(folder: Path) -> None:
            bundle, start = self.bundle, 0
            scores = new_mapped(folder / _SCORES, (self._rows, len(bundle.signature.outputs)), np.float32)
            # The encoder takes narrowed columns as they are, but joins and live features do not.
            read = read_partition if bundle.live or bundle.manifest.data.carried_tables else read_narrowed
            with progress("scores", self._rows) as advance:
                for some in bundle.score_tables(
                    map(bundle.as_requests, map(read, partitions(self._split, "test")))
                ):
                    scores[start : start + len(some)] = some
                    start += len(some)
                    advance(len(some))
            scores.flush()

        # The last digits depend on the device, and the gate must be able to tell that two models are equal.
        inputs = [bundle_digest(self._on_cpu.folder), self._split, self._wants_gpu]
        return np.asarray(np.load(run_stage("scores", inputs, build) / _SCORES, mmap_mode="r"))
