"""Where a model's tables go, and what that takes."""

from typing import Literal

from ctrflow.config.features import Pooling
from ctrflow.config.train import Precision, Sharding
from ctrflow.records import Record

Placement = Literal["device", "sharded", "host"]


class Hardware(Record):
    gpus: int  # without any, processes train on the CPU
    gpu_bytes: int  # that are free on each
    host_bytes: int  # of each machine
    machines: int = 1  # that share the GPUs and the processes evenly
    processes: int | None = None  # that torchrun has started
    has_bf16: bool = True


class TablePlan(Record):
    name: str  # of the first column that reads it
    rows: int
    dim: int
    pooling: Pooling
    lookups: int  # vectors that it gives a row of the data
    ids_per_row: float  # of the data, on average
    size: int  # in bytes, with its optimiser's state
    place: Literal["device", "host", Sharding] = "device"
    process: int | None = None  # that holds it whole

    def rows_of(self, process: int, processes: int) -> range:
        if self.place == "split":
            return range(process, self.rows, processes)
        return range(self.rows if self.process in (None, process) else 0)


class Pool(Record):
    """Tables in host memory, and the slots on the GPU that they share."""

    tables: tuple[int, ...]
    slots: int


class ProcessPlan(Record):
    table_bytes: int  # on its device
    working_bytes: int  # an estimate of the rest: dense layers, activations and the loader
    ids: int  # that it looks up in a step
    # What it sends to other processes in a step, in bytes.
    sent_ids: int = 0
    sent_vectors: int = 0  # with their gradients
    sent_sums: int = 0  # of dense layers and replicated tables, in a ring


class Plan(Record):
    placement: Placement
    reason: str
    hardware: Hardware
    batch_size: int  # of all processes together
    precision: Precision
    wire: Precision  # of pooled vectors and their gradients
    tables: tuple[TablePlan, ...]
    processes: tuple[ProcessPlan, ...]
    pools: tuple[Pool, ...] = ()
    host_table_bytes: int = 0
    best_weights: Literal["device", "host", "disk"] = "device"  # where their copy is kept


def size_text(count: float) -> str:
    size, unit = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / size:,.1f} {unit}"
