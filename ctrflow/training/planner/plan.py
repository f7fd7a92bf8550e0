"""The plan of a training: where each table goes, and how much memory and traffic that takes."""

from typing import Literal

from ctrflow.config.features import Pooling
from ctrflow.config.train import Precision, Sharding
from ctrflow.records import Record

Placement = Literal["device", "sharded", "host"]


class Hardware(Record):
    """The GPUs and the memory that a plan is made for."""

    gpus: int  # on all machines together. With none, processes train on the CPU
    gpu_bytes: int  # the free memory of each GPU
    host_bytes: int  # the memory of each machine
    machines: int = 1  # the GPUs and the processes are spread evenly over the machines
    processes: int | None = None  # how many processes torchrun has started, if it is in use
    has_bf16: bool = True


class TablePlan(Record):
    """One embedding table's size, use and place."""

    name: str  # of the first feature that reads the table, so a column comes before its sequences
    shared_with: tuple[str, ...] = ()  # the names of the other features that read it
    rows: int
    dim: int
    pooling: Pooling
    lookups: int  # how many embeddings the table gives a row of the data, counting each item of a sequence
    ids_per_row: float  # the mean number of ids that a row of the data looks up in it
    size: int  # in bytes, with its optimiser's state and its moving average
    place: Literal["device", "host", Sharding] = "device"
    process: int | None = None  # the rank that holds the table, if its place is "whole"

    def rows_of(self, process: int, processes: int) -> range:
        """The table's rows that the rank `process` holds, out of this many `processes`."""
        if self.place == "split":
            return range(process, self.rows, processes)
        return range(self.rows if self.process in (None, process) else 0)


class Pool(Record):
    """Tables in host memory, and the slots on the GPU that they share."""

    tables: tuple[int, ...]  # their numbers in `Plan.tables`
    slots: int  # a slot caches one row


class ProcessPlan(Record):
    """One process's memory, and its work and traffic in a step."""

    table_bytes: int  # the tables on the process's device
    working_bytes: int  # an estimate of the rest: dense layers, activations and the loader
    ids: int  # how many ids the process looks up in a step
    # The bytes that the process sends to the others in a step.
    sent_ids: int = 0
    sent_vectors: int = 0  # pooled embeddings and their gradients
    sent_sums: int = 0  # the ring all-reduce of the dense layers' and the replicated tables' gradients


class Plan(Record):
    """How one training uses its hardware. `ctrflow plan` prints it."""

    placement: Placement
    reason: str  # why this placement was chosen, for the user
    hardware: Hardware
    batch_size: int  # the rows of all processes together
    precision: Precision
    wire: Precision  # the type in which pooled embeddings and their gradients are sent
    tables: tuple[TablePlan, ...]
    processes: tuple[ProcessPlan, ...]
    pools: tuple[Pool, ...] = ()
    host_table_bytes: int = 0
    best_weights: Literal["device", "host", "disk"] = "device"  # where the best weights' copy is kept


def size_text(count: float) -> str:
    """Format a number of bytes for a message, as in "1.5 GB"."""
    size, unit = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / size:,.1f} {unit}"
