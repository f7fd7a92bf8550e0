"""Running a step as one CUDA graph. Launching its kernels from Python takes longer than running them.

Nothing uses `torch.compile`, so start-up takes only Triton's compilation, which is done once for a machine.
"""

from collections.abc import Callable
from typing import Any

import torch

from ctrflow.errors import CtrflowError
from ctrflow.kernels import streams
from ctrflow.training.loading.batches import Batch

HEADROOM = 1.125  # buffers of ids get this much room, for batches with longer bags than any so far


class CapturedStep:
    """Wraps a step, so that it is captured once and then replayed for each batch.

    Each batch is copied into the fixed buffers that the graph reads. A batch with more ids than the buffers
    hold causes a new capture. `is_ragged` says whether the number of ids varies. On a CPU, or if not
    `enabled`, the step is simply called.
    """

    def __init__(self, step: Callable[[Batch], None], *, is_ragged: bool, enabled: bool = True) -> None:
        self._step, self._is_ragged, self._enabled = step, is_ragged, enabled
        # The length of each buffer of ids. It decides the order of some sums, so checkpoints store it.
        self.capacity: dict[str, int] = {}
        self._fixed: Batch | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._offsets: torch.Tensor | None = None  # the offsets that were last copied into the buffers

    def __call__(self, batch: Batch) -> None:
        if not (self._enabled and batch.numbers.is_cuda):
            return self._step(batch)
        given = {name: tensor for name, tensor in batch._asdict().items() if isinstance(tensor, torch.Tensor)}
        counts = {name: len(tensor) for name, tensor in given.items() if name.endswith("indices")}
        outgrown = {name: count for name, count in counts.items() if count > self.capacity.get(name, -1)}
        if self._fixed is None or outgrown:
            self.capacity |= {
                name: int(n * HEADROOM) if self._is_ragged else n for name, n in outgrown.items()
            }
            self._graph, self._offsets = None, None
            buffers: dict[str, Any] = {
                name: tensor.new_zeros(self.capacity.get(name, tensor.shape))
                for name, tensor in given.items()
            }
            self._fixed = batch._replace(**buffers)
        fixed = self._fixed
        for name, tensor in given.items():
            if tensor is not self._offsets:  # batches without bags share one tensor of offsets
                buffer = getattr(fixed, name)
                (buffer if len(buffer) == len(tensor) else buffer[: len(tensor)]).copy_(tensor)
        self._offsets = batch.offsets
        if self._graph is None:
            self._graph = self._run_and_capture(fixed)
        else:
            self._graph.replay()

    def _run_and_capture(self, batch: Batch) -> torch.cuda.CUDAGraph:
        """Run this batch's step eagerly, which compiles the kernels. Then capture it, which runs nothing."""
        stream = streams.stream(batch.numbers.device, "step")
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._step(batch)
        try:  # the error mode is thread_local, since the loader's threads use the GPU during the capture
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._step(batch)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CtrflowError(
                "The model cannot be captured in a CUDA graph. Its forward may not move data between the "
                "CPU and the GPU, as .item() and torch.tensor() do. Change that, or set "
                f"train.cuda_graph: false. CUDA said: {str(error).splitlines()[0]}"
            ) from error
        return graph
