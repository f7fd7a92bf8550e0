"""Time DCNv2's sharded step on one GPU, and model eight GPUs from each process's kernels and bytes.

    python benchmarks/sharded_step.py FOLDER [--json FILE]

Nothing crosses a link here, so the eight-GPU figures are a model.
docs/benchmarks/training.md gives the method.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from training_cases import CASES, Case, draw_batch, write_shards
from training_step import open_trainer, release, train, train_config

from ctrflow.training.distributed.process_group import ProcessGroup, Wait
from ctrflow.training.loading.batches import Batch
from ctrflow.training.loop.trainer import Trainer
from ctrflow.training.planner.hardware import find_hardware
from ctrflow.training.planner.plan import Plan
from ctrflow.training.stage import plan_training
from ctrflow.training.tables.routing import Router

GPUS, BATCHES, STEPS = 8, 16, 256  # the batches of one exchange of ids
LINK_BYTES_PER_MICROSECOND = 360e3  # assumed: 80% of NVLink's 450 GB/s out of an H100


@dataclass(frozen=True)
class Unlinked(ProcessGroup):
    """A process whose peers are not there. It is sent the ids that they recorded, and stale vectors."""

    recorded: dict[int, list[Sequence[Tensor]]] = field(default_factory=dict)  # counts, lengths and ids
    is_recording: bool = False
    stale: dict[object, Tensor] = field(default_factory=dict)

    def start_sum(self, tensor: Tensor) -> Wait:
        return lambda: None

    def of_each(self, tensor: Tensor) -> Tensor:
        if self.is_recording:
            self.recorded[self.rank] = [tensor]
            return tensor.expand(self.count, *tensor.shape)
        self.stale["turn"] = torch.tensor(0)
        return torch.stack([self.recorded[rank][0] for rank in range(self.count)])

    def start_exchange(
        self, sent: Tensor, sizes: Sequence[int], wanted: Sequence[int]
    ) -> tuple[Tensor, Wait]:
        if self.is_recording:
            self.recorded[self.rank].append(sent.split(list(sizes)))
            return sent, lambda: None
        if not sent.is_floating_point():
            turn = int(self.stale["turn"].add_(1))
            return torch.cat([self.recorded[n][turn][self.rank] for n in range(self.count)]), lambda: None
        if (key := tuple(wanted)) not in self.stale:
            self.stale[key] = sent.new_empty(sum(wanted)).normal_(std=1e-3)
        return self.stale[key], lambda: None


def median_step(trainer: Trainer, batches: Sequence[Batch]) -> float:
    train(trainer, iter(batches), len(batches))
    return statistics.median(train(trainer, cycle(batches), STEPS) for _ in range(3))


def opened(case: Case, shards: Path, plan: Plan, group: ProcessGroup) -> Trainer:
    release()
    config = train_config(case).model_copy(update={"batch_size": plan.batch_size})
    return Trainer(shards, shards, case.model, config, torch.device("cuda", 0), plan=plan, group=group)


def planned(case: Case, shards: Path, gpus: int) -> Plan:
    """Each GPU takes a batch of the case's size."""
    changes = {"batch_size": gpus * case.workload.samples, "placement": "sharded"}
    config = train_config(case).model_copy(update=changes)
    return plan_training(shards, case.model, config, find_hardware(config).model_copy(update={"gpus": gpus}))


def modelled(case: Case, shards: Path) -> dict[str, object]:
    plan, recorded, times = planned(case, shards, GPUS), {}, []
    batches = [[draw_batch(case, "cuda") for _ in range(BATCHES)] for _ in range(GPUS)]
    for rank in range(GPUS):
        Router(plan.tables, Unlinked(rank, GPUS, "nccl", recorded, True), "cuda").start(batches[rank])
    for rank in range(GPUS):
        trainer = opened(case, shards, plan, Unlinked(rank, GPUS, "nccl", recorded))
        times.append(round(median_step(trainer, batches[rank])))
        del trainer
    sent = [own.sent_ids + own.sent_vectors + own.sent_sums for own in plan.processes]
    return {
        "kernels": times,
        "sent_mb": [round(size / 1e6, 1) for size in sent],
        "link": round(max(sent) / LINK_BYTES_PER_MICROSECOND),
        "table_gb": [round(own.table_bytes / 1e9, 2) for own in plan.processes],
        "places": {
            kind: [t.place for t in plan.tables].count(kind) for kind in ("replicated", "whole", "split")
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--json", type=Path, help="write the results here")
    options, case = parser.parse_args(), CASES["DCNv2"]
    options.folder.mkdir(parents=True, exist_ok=True)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    results: dict[str, object] = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        torch.manual_seed(0)
        write_shards(case, 2 * GPUS * case.workload.samples, shards := Path(scratch), "cuda")
        batches = [draw_batch(case, "cuda") for _ in range(BATCHES)]
        results["one device"] = round(median_step(open_trainer(case, shards), batches))
        trainer = opened(case, shards, planned(case, shards, 1), ProcessGroup(0, 1, "nccl"))
        results["one process over NCCL"] = round(median_step(trainer, batches))
        del trainer
        results[f"model of {GPUS} GPUs"] = modelled(case, shards)
    print(text := json.dumps(results, indent=1), flush=True)
    if options.json:
        options.json.write_text(text + "\n")
    release()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
