"""The plan command: the stages up to the fitted features, and then the planner alone."""

from collections.abc import Sequence
from pathlib import Path

from ctrflow.config.schema import Config
from ctrflow.config.train import MAX_PROCESSES, TrainConfig
from ctrflow.data.columns import feature_columns, run_columns
from ctrflow.data.source import Source
from ctrflow.data.split import split_data
from ctrflow.errors import InputError, quote
from ctrflow.features.stage import encode_data
from ctrflow.stages import using_stages
from ctrflow.tasks.pipelines import Pipeline
from ctrflow.training.handover import Parent
from ctrflow.training.loop import plan_training
from ctrflow.training.planning.choosing import with_processes
from ctrflow.training.planning.hardware import find_hardware
from ctrflow.training.planning.plan import Hardware, Plan, TablePlan, size_text


def plan_config(
    path: Path,
    retrain: bool,
    gpus: int | None,
    gpu_memory: int | None,
    host_memory: int | None,
    machines: int | None,
    processes: int | None,
) -> Plan:
    """A later run reuses those stages. What is not given is as on this machine."""
    config = (pipeline := Pipeline.open(path)).config
    is_elsewhere = gpus or gpu_memory
    here = find_hardware(config.train.model_copy(update={"device": "auto"} if is_elsewhere else {}))
    if is_elsewhere and not (gpu_memory or here.gpus):
        raise InputError("This machine has no GPU to take the size from. Give --gpu-memory, such as 80.")
    if max(gpus or 1, processes or 1) > MAX_PROCESSES:
        raise InputError(f"A model trains in at most {MAX_PROCESSES:,} processes.")
    hardware = Hardware(
        gpus=gpus or here.gpus or bool(gpu_memory),
        gpu_bytes=gpu_memory or here.gpu_bytes,
        host_bytes=host_memory or here.host_bytes,
        machines=machines or 1,
        has_bf16=here.has_bf16,
    )
    if hardware.gpus % hardware.machines:
        raise InputError(f"--gpus counts those of all machines, so {hardware.gpus} cannot be on {machines}.")

    def train_of(config: Config) -> TrainConfig:
        return with_processes(config.train, processes, "--processes") if processes else config.train

    train_of(config)  # so that it is refused before any data is read
    with using_stages():
        rows, parent = _news(pipeline) if retrain else (_all_rows(pipeline), None)
        columns = feature_columns(config.features, config.data)
        shards = encode_data(rows, config.features, columns, parent.features if parent else None)
        config = pipeline.tuned(parent.handover.tuned if parent else {})
        return plan_training(
            shards, config.model, train_of(config), hardware, parent.start if parent else None
        )


def _all_rows(pipeline: Pipeline) -> Path:
    return split_data(Source.open(pipeline.config.data, pipeline.base), run_columns(pipeline.config))


def _news(pipeline: Pipeline) -> tuple[Path, Parent | None]:
    from ctrflow.tasks.retraining import News, find_news  # only this needs MLflow

    if not isinstance(news := find_news.fn(pipeline), News):
        raise InputError(f"A retrain would not train: {news.reason}. Without --retrain, a run is planned.")
    return news.split, news.parent


def describe(plan: Plan) -> str:
    hardware, count = plan.hardware, len(plan.processes)
    devices = f"{hardware.gpus} x {size_text(hardware.gpu_bytes)} of GPU" if hardware.gpus else "no GPU"
    lines = [
        f"Placement: {plan.placement}, since {plan.reason}.",
        f"Hardware: {devices}, and {hardware.machines} x {size_text(hardware.host_bytes)} of host memory.",
        f"Batches: {plan.batch_size:,} rows, in {plan.precision}.",
    ]
    if 0 < hardware.gpus < count:
        lines.append("Processes share a GPU, so they exchange through the host, which is slow.")
    tables = [
        (
            quote(t.name)[1:-1],
            f"{t.rows:,}",
            str(t.dim),
            f"{t.ids_per_row:,.1f}",
            size_text(t.size),
            _place(t),
        )
        for t in plan.tables
    ]
    lines += _columns(("table", "rows", "dim", "ids a row", "with state", "place"), tables)
    if len({table.name for table in plan.tables}) < len(plan.tables):
        lines.append("A column has a table for each of its uses. One of dim 1 holds a linear term's weights.")
    sent = ("sends: ids", "vectors", "sums") if count > 1 else ()
    processes = [
        (
            str(number),
            *map(size_text, (own.table_bytes, own.working_bytes)),
            f"{own.ids:,}",
            *map(size_text, (own.sent_ids, own.sent_vectors, own.sent_sums)[: len(sent)]),
        )
        for number, own in enumerate(plan.processes)
    ]
    lines += [*_columns(("process", "tables", "working memory", "ids a step", *sent), processes), ""]
    if sent:
        total = sum(own.sent_ids + own.sent_vectors + own.sent_sums for own in plan.processes)
        lines.append(f"A step exchanges {size_text(total)} in all, with vectors in {plan.wire}.")
    if plan.pools:
        slots, rows = sum(p.slots for p in plan.pools), sum(t.rows for t in plan.tables if t.place == "host")
        lines.append(
            f"The host holds {size_text(plan.host_table_bytes)}, and the GPU caches {slots:,} of its "
            f"{rows:,} rows ({slots / rows:.1%}). A step moves each row that it misses, and one back."
        )
    where = {"device": "beside the tables", "host": "in host memory", "disk": "on disk"}[plan.best_weights]
    return "\n".join([*lines, f"The copy of the best weights is kept {where}."])


def _place(table: TablePlan) -> str:
    return table.place if table.process is None else f"whole, on {table.process}"


def _columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = (
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in (header, *rows)
    )
    return ["", *lines] if rows else []
