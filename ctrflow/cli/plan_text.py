"""Showing a training plan as text, for `ctrflow plan`."""

from collections.abc import Sequence

from ctrflow.errors import MAX_NAME, quote
from ctrflow.training.planner.plan import Plan, TablePlan, size_text


def describe(plan: Plan) -> str:
    """Returns the plan's placement, its tables, and each process's memory and traffic, as lines of text."""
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
            ", ".join(quote(name, MAX_NAME)[1:-1] for name in (t.name, *t.shared_with)),
            f"{t.rows:,}",
            str(t.dim),
            f"{t.ids_per_row:,.1f}",
            size_text(t.size),
            _place(t),
        )
        for t in plan.tables
    ]
    lines += _columns(("table", "rows", "dim", "ids a row", "memory", "place"), tables)
    if tables:
        lines.append("A table's memory includes its optimiser's state and any average of its weights.")
    if len({table.name for table in plan.tables}) < len(plan.tables):
        lines.append("A column has a table for each of its uses. A linear term's has a dim for each label.")
    sent = ("sends: ids", "vectors", "gradients") if count > 1 else ()
    processes = [
        (
            str(number),
            *map(size_text, (process.table_bytes, process.working_bytes)),
            f"{process.ids:,}",
            *map(size_text, (process.sent_ids, process.sent_vectors, process.sent_sums)[: len(sent)]),
        )
        for number, process in enumerate(plan.processes)
    ]
    lines += [*_columns(("process", "tables", "working memory", "ids a step", *sent), processes), ""]
    if sent:
        total = sum(process.sent_ids + process.sent_vectors + process.sent_sums for process in plan.processes)
        lines.append(f"A step exchanges {size_text(total)} in all, with vectors in {plan.wire}.")
        lines.append("The gradients are those of the dense layers and the replicated tables.")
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
    """Returns a blank line and then a table with aligned columns, or nothing if there are no rows."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = (
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in (header, *rows)
    )
    return ["", *lines] if rows else []
