"""Choosing among one device, several processes and host memory, and saying why."""

import math
import os
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from ctrflow.config.loading import explain
from ctrflow.config.train import Precision, Sharding, TrainConfig
from ctrflow.errors import InputError, quote, suggest
from ctrflow.training.planner.balancing import Balancer
from ctrflow.training.planner.caching import cache_tables
from ctrflow.training.planner.demand import Demand
from ctrflow.training.planner.hardware import find_hardware
from ctrflow.training.planner.plan import Hardware, Placement, Plan, ProcessPlan, TablePlan, size_text

SPARE_SHARE = 0.25  # the share of memory that must stay free for the steps, beside the best weights' copy
CACHE_SHARE = 0.85  # the share of a GPU's free memory that a row cache and the steps may fill
HOST_SHARE = 0.9  # the share of the host's memory that tables may fill
CONTEXT_BYTES = 1 << 30  # the GPU memory that each of several processes takes for CUDA and NCCL


def make_plan(demand: Demand, config: TrainConfig, hardware: Hardware | None = None) -> Plan:
    """Choose the first placement that fits `hardware`, which by default is this machine's.

    Raises an InputError, with remedies, if the tables fit nowhere.
    """
    hardware = hardware or find_hardware(config)
    if count := hardware.processes:
        if config.processes not in (None, count):
            raise InputError(
                f"train.processes is {config.processes}, but torchrun started {count}. Remove the key."
            )
        config = with_processes(config, count, "torchrun")
    planner = _Planner(demand, config, hardware)
    # A step's working memory is only an estimate. So if no placement has room for it, try again without it.
    for with_steps in (True, False):
        passed_over = list[str]()
        for plan, why in planner.candidates():
            if not (shortage := planner.shortage(plan, with_steps)):
                reason = "; ".join([*passed_over, why]) + ("" if with_steps else ", though a step may not")
                return plan.model_copy(update={"reason": reason, "best_weights": planner.place_best(plan)})
            passed_over.append(shortage)
    raise _refusal(demand, config, passed_over)


def with_processes(config: TrainConfig, count: int, asker: str) -> TrainConfig:
    """A copy of the config with `processes` set to `count`, checked as if the user had written that.

    `asker` names, for the error message, what asked for this many processes.
    """
    try:
        return TrainConfig.model_validate(config.model_dump(exclude_unset=True) | {"processes": count})
    except ValidationError as error:
        raise InputError(f"{asker} asks for {count:,} processes, but in train: {explain(error)}") from None


class _Planner:
    def __init__(self, demand: Demand, config: TrainConfig, hardware: Hardware) -> None:
        self._demand, self._config, self._hardware = demand, config, hardware
        self._sharding = _by_table(demand, config)
        automatic: Precision = "bf16" if hardware.gpus and hardware.has_bf16 else "fp32"
        self._precision = automatic if config.precision == "auto" else config.precision
        self._wire = self._precision if config.wire == "auto" else config.wire
        self._ids = demand.batch_size * sum(table.ids_per_row for table in demand.tables)
        self._working = demand.working_bytes(demand.batch_size, self._ids, 0, hardware.gpus > 0)

    def candidates(self) -> Iterator[tuple[Plan, str]]:
        """Yield the placements that the config allows, best first, each with the reason for choosing it."""
        config, hardware, placement = self._config, self._hardware, self._config.placement
        count = config.processes
        if placement == "sharded" or (count or 1) > 1:
            why = "train.processes asks for it" if placement == "auto" else "train.placement asks for it"
            yield (
                self._sharded(count or max(hardware.gpus, 1)),
                "torchrun asks for it" if hardware.processes else why,
            )
        elif placement != "auto":
            yield (
                self._on_device() if placement == "device" else self._on_host(),
                "train.placement asks for it",
            )
        else:
            yield (
                self._on_device(),
                "the tables fit on one GPU" if hardware.gpus else "the tables fit in memory",
            )
            if hardware.gpus > 1 and not count:
                yield self._sharded(hardware.gpus), f"they fit across {hardware.gpus} GPUs"
            if hardware.gpus and (cached := self._on_host()).pools:
                yield cached, "they fit in host memory"

    def _plan(self, placement: Placement, **fields: Any) -> Plan:
        fields |= {"batch_size": self._demand.batch_size, "precision": self._precision, "wire": self._wire}
        return Plan(placement=placement, reason="", hardware=self._hardware, **fields)

    def _one_process(self, table_bytes: int) -> list[ProcessPlan]:
        return [ProcessPlan(table_bytes=table_bytes, working_bytes=self._working, ids=round(self._ids))]

    def _on_device(self) -> Plan:
        tables = self._demand.tables
        return self._plan(
            "device", tables=tables, processes=self._one_process(sum(table.size for table in tables))
        )

    def _sharded(self, count: int) -> Plan:
        balancer = Balancer(self._demand, count, 4 if self._wire == "fp32" else 2, self._hardware.gpus > 0)
        return self._plan("sharded", **balancer.balance(self._sharding, self._capacity(count))._asdict())

    def _on_host(self) -> Plan:
        if not (self._hardware.gpus or "TRITON_INTERPRET" in os.environ):
            raise InputError(
                "train.placement: host caches rows on a GPU, but there is none to train on. Use auto."
            )
        room = CACHE_SHARE * self._capacity(1) - self._working
        tables, pools, gpu_bytes, host_bytes = cache_tables(self._demand, self._config.gpu_percent, room)
        processes = self._one_process(gpu_bytes)
        return self._plan(
            "host", tables=tables, processes=processes, pools=pools, host_table_bytes=host_bytes
        )

    def _capacity(self, count: int) -> float:
        """The bytes of device memory that each of `count` processes may use."""
        hardware = self._hardware
        if not hardware.gpus:
            return HOST_SHARE * hardware.host_bytes / math.ceil(count / hardware.machines)
        return hardware.gpu_bytes / math.ceil(count / hardware.gpus) - CONTEXT_BYTES * (count > 1)

    def shortage(self, plan: Plan, with_steps: bool) -> str | None:
        """A phrase that says where the plan lacks memory, or None if it fits.

        `with_steps` also counts a step's working memory, but only for an automatic placement on a GPU.
        """
        count, hardware = len(plan.processes), self._hardware
        is_asked_for = self._config.placement != "auto" or (self._config.processes or 1) > 1
        with_steps = with_steps and hardware.gpus > 0 and not is_asked_for
        needed = max(process.table_bytes + process.working_bytes * with_steps for process in plan.processes)
        room = HOST_SHARE * hardware.host_bytes
        if plan.host_table_bytes > room:
            return f"the host would need {size_text(plan.host_table_bytes)}, and can give {size_text(room)}"
        room = self._capacity(count)
        if needed > room:
            one = "one GPU" if hardware.gpus else "the host"
            who = {"device": one, "sharded": f"one of {count} processes", "host": "the GPU's cache"}
            return f"{who[plan.placement]} would need {size_text(needed)}, and has {size_text(max(room, 0))}"
        return None

    def place_best(self, plan: Plan) -> str:
        """Where the copy of the best weights has room: "device", "host" or "disk"."""
        count, hardware = len(plan.processes), self._hardware
        weights = max(
            sum(4 * table.dim * len(table.rows_of(process, count)) for table in plan.tables)
            for process in range(count)
        )
        held = max(process.table_bytes for process in plan.processes) + weights
        if not plan.pools and held < (1 - SPARE_SHARE) * self._capacity(count):
            return "device"
        on_host = plan.host_table_bytes + weights * math.ceil(count / hardware.machines)
        return "host" if hardware.gpus and on_host < (1 - SPARE_SHARE) * hardware.host_bytes else "disk"


def _by_table(demand: Demand, config: TrainConfig) -> dict[int, Sharding]:
    """Translate `train.sharding` from column names to table numbers."""
    known = sorted(frozenset().union(*demand.columns))
    chosen: dict[int, Sharding] = {}
    for column, place in config.sharding.items():
        if column not in known:
            raise InputError(f"train.sharding: no table reads {quote(column)}. {suggest(column, known)}")
        for table in (n for n, columns in enumerate(demand.columns) if column in columns):
            if chosen.setdefault(table, place) != place:
                raise InputError(f"train.sharding: {quote(column)} shares a table that is {chosen[table]}.")
    return chosen


def _refusal(demand: Demand, config: TrainConfig, shortages: list[str]) -> InputError:
    """The error for tables that fit nowhere. It names the largest tables, and ways to shrink them."""
    largest: dict[str, TablePlan] = {}
    for table in sorted(demand.tables, key=lambda table: -table.size):
        largest.setdefault(table.name, table)  # list a column's embeddings, and not also its linear term
    listed = ", ".join(
        f"{' with '.join(map(quote, (t.name, *t.shared_with)))} "
        f"({t.rows:,} rows of {t.dim}: {size_text(4 * t.rows * t.dim)})"
        for t in list(largest.values())[:3]
    )
    weights = sum(4 * table.rows * table.dim for table in demand.tables)
    state = sum(table.size for table in demand.tables) - weights
    state_of = config.embedding_optimizer + (" and the moving average" if demand.is_averaged else "")
    ways = [
        *(["set train.placement: auto"] if config.placement != "auto" else []),
        *(["lower train.gpu_percent"] if config.gpu_percent else []),
        *(["set train.average: false"] if demand.is_averaged else []),
        "lower model.embedding_dim",
        "give those columns a smaller max_size or hash, or a higher min_count",
        *(["use train.embedding_optimizer: rowwise_adagrad"] if demand.matrices > 1 else []),
    ]
    return InputError(
        f"The tables do not fit. They take {size_text(weights)}, and {size_text(state)} for "
        f"{state_of}, but {'; '.join(shortages)}. The largest are {listed}. You can "
        f"{'; '.join(ways)}; or use more memory. `ctrflow plan` tries other hardware."
    )
