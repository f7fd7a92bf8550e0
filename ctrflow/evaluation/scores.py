"""The scores stage: a bundle's scores of a split's test rows, which evaluation and the gate both read.

The stage is keyed by the bundle's checksums, so the gate reuses it only for the very bytes that it judges.
Wrong scores of a champion would let any challenger pass. So each use checks the file's own checksum, and
scores a sample of the rows again on the CPU.
"""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrflow.bundle.format.manifest import bundle_digest
from ctrflow.bundle.scoring import GPU_TOLERANCE, Bundle
from ctrflow.data.splitting.stage import SplitSummary, partitions
from ctrflow.data.storage.dictionaries import compact
from ctrflow.data.storage.narrowing import widened
from ctrflow.data.storage.partitions import partition_sizes, read_narrowed, read_partition
from ctrflow.errors import CtrflowError
from ctrflow.features.devices.choosing import DeviceChoice, uses_gpu
from ctrflow.features.state import Constant, with_constants
from ctrflow.memory_maps import new_mapped
from ctrflow.progress import progress
from ctrflow.stages import discard, file_digest, run_stage

log = logging.getLogger(__name__)

SAMPLE_PARTITIONS, SAMPLE_ROWS = 8, 64  # the CPU checks this many rows in each of so many partitions
_SCORES, _CHECKSUM = "scores.npy", "scores.sha256"


class SplitScorer:
    """Scores a split's rows with a bundle, on a GPU if `device` allows it and the test rows are many."""

    def __init__(
        self, bundle: Bundle, split: Path, device: DeviceChoice, constants: Sequence[Constant] = ()
    ) -> None:
        """`bundle` is open on the CPU, and `device` is `train.device`. `constants` replace logged values."""
        self._constants = constants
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
        """Runs the stage, or reuses it. Returns [test rows, tasks] float32, mapped from its file.

        Scores that are damaged, or that differ from the CPU's, are made again on the CPU.
        """
        # The last digits depend on the device, so a run that asks for the CPU does not reuse a GPU's scores.
        inputs = [bundle_digest(self._on_cpu.folder), self._split, self._wants_gpu, *self._constants]
        stage = run_stage("scores", inputs, self._write_scores)
        if fault := self._find_fault(stage):
            log.warning("Warning: the test scores in %s %s, so the CPU scores the rows again.", stage, fault)
            discard(stage)
            self.bundle = self._on_cpu
            stage = run_stage("scores", inputs, self._write_scores)
        return np.asarray(np.load(stage / _SCORES, mmap_mode="r"))

    def _as_requests(self, table: pa.Table) -> pa.Table:
        return with_constants(self._on_cpu.as_requests(table), self._constants)

    def _write_scores(self, folder: Path) -> None:
        bundle, start = self.bundle, 0
        scores = new_mapped(folder / _SCORES, (self._rows, len(bundle.signature.outputs)), np.float32)
        # The encoder takes narrowed columns as they are, but joins and live features do not.
        read = read_partition if bundle.live or bundle.manifest.data.carried_tables else read_narrowed
        requests = map(self._as_requests, map(read, partitions(self._split, "test")))
        with progress("scores", self._rows) as advance:
            for some in bundle.score_tables(requests):
                scores[start : start + len(some)] = some
                start += len(some)
                advance(len(some))
        scores.flush()
        (folder / _CHECKSUM).write_bytes(file_digest(folder / _SCORES).encode())

    def _find_fault(self, stage: Path) -> str | None:
        """Returns a phrase that says what is wrong with the stage's scores, or None if nothing is."""
        try:
            if file_digest(stage / _SCORES).encode() != (stage / _CHECKSUM).read_bytes():
                return "are damaged"
        except FileNotFoundError:
            return "are missing"
        gap = self._gap_from_cpu(np.load(stage / _SCORES, mmap_mode="r"))
        _, export_tolerance = self._on_cpu.manifest.parity
        return None if gap <= max(GPU_TOLERANCE, export_tolerance) else f"differ from the CPU's by {gap:.1e}"

    def _gap_from_cpu(self, scores: np.ndarray) -> float:
        """Returns the largest difference between `scores` and the CPU's, in a sample of the test rows.

        The sample's rows are evenly spaced, from the first test row to the last.
        """
        bundle, paths, gaps = self._on_cpu, partitions(self._split, "test"), []
        sizes = partition_sizes(paths)
        for number in _evenly_spaced(len(paths), SAMPLE_PARTITIONS):
            rows = _evenly_spaced(sizes[number], SAMPLE_ROWS)
            sample = compact(widened(read_narrowed(paths[number]).take(rows)))
            expected = bundle.score_table(self._as_requests(sample))
            gaps.append(np.abs(scores[sizes[:number].sum() + rows] - expected).max(initial=0))
        return float(np.max(gaps, initial=0))


def _evenly_spaced(count: int, most: int) -> np.ndarray:
    """Returns at most `most` numbers below `count`, with the first and the last among them."""
    return np.linspace(0, count - 1, min(count, most)).astype(np.int64)
