"""Writing the gate's verdict as Markdown, for MLflow and Prefect."""

from ctrflow.evaluation.gate.verdict import SliceCheck, Verdict
from ctrflow.markdown import as_text, table

MAX_SLICES = 50  # the most slices in a table; verdict.json has all of them


def to_markdown(verdict: Verdict, name: str, version: int, champion: int | None) -> str:
    """Returns the report on a version of the model `name`, which was judged against version `champion`."""
    against = f"Judged against version {champion}" if champion else "Judged alone, as there is no champion"
    lines = [
        f"# Gate: {as_text(name)}, version {version}: {verdict.outcome}",
        "",
        f"{'Not judged' if champion == version else against}: {as_text(verdict.reason)}.",
    ]
    if checks := verdict.checks:
        lines += table(
            "Checks", ["Check", "Result", "Finding"], [(c.title, c.status, c.reason) for c in checks]
        )
    if figures := [(c.title, *figure) for c in checks for figure in c.figures.items()]:
        lines += table("Figures", ["Check", "Figure", "Value"], figures)
    for check in (check for check in checks if check.slices):
        slices = sorted(check.slices, key=_headroom)
        task = f" of {as_text(check.task)}" if check.task else ""
        shown = f" ({MAX_SLICES} of {len(slices)})" if len(slices) > MAX_SLICES else ""
        title = f"Slices{task}, worst first{shown}"
        heads = [
            "Column",
            "Slice",
            "Result",
            "Rows",
            "Champion's log loss",
            "Difference",
            "Lower bound",
            "Margin",
        ]
        lines += table(title, heads, [[value for _, value in piece] for piece in slices[:MAX_SLICES]])
    return "\n".join(lines) + "\n"


def _headroom(piece: SliceCheck) -> float:
    """Returns the log loss by which a slice stays within its margin. Slices that were skipped sort last."""
    return float("inf") if piece.lower_bound is None else piece.margin - piece.lower_bound
