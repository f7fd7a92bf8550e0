"""A verdict as Markdown, for MLflow and Prefect."""

import re
from collections.abc import Iterable, Iterator, Sequence

from ctrflow.evaluation.verdict import SliceCheck, Verdict

MAX_SLICES = 50  # the JSON has them all
_ADDRESS = re.compile(r"((?:[\w.+-]+@|[a-z]+://|www\.)[^\s`|\"]*)", re.IGNORECASE)
_MARK = re.compile(r"[\\`*\[\]<>|&~$!#]|(?<![^\W_])_|_(?![^\W_])")  # an underscore within a word is none


def to_markdown(verdict: Verdict, name: str, version: int, champion: int | None) -> str:
    lines = [
        f"# Gate: {_text(name)}, version {version}: {verdict.outcome}",
        "",
        f"Judged against {f'version {champion}' if champion else 'no champion'}: {_text(verdict.reason)}.",
    ]
    if checks := verdict.checks:
        lines += _table(
            "Checks", ["Check", "Result", "Finding"], [(c.name, c.status, c.reason) for c in checks]
        )
    if figures := [(c.name, *figure) for c in checks for figure in c.figures.items()]:
        lines += _table("Figures", ["Check", "Figure", "Value"], figures)
    if slices := sorted((piece for check in checks for piece in check.slices), key=_room):
        title = "Slices, worst first" + f" ({MAX_SLICES} of {len(slices)})" * (len(slices) > MAX_SLICES)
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
        lines += _table(title, heads, [[value for _, value in piece] for piece in slices[:MAX_SLICES]])
    return "\n".join(lines) + "\n"


def _room(piece: SliceCheck) -> float:
    return float("inf") if piece.lower_bound is None else piece.margin - piece.lower_bound


def _table(title: str, heads: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> Iterator[str]:
    yield from ("", f"## {title}", "", f"| {' | '.join(heads)} |", "|---" * len(heads) + "|")
    yield from (f"| {' | '.join(map(_cell, row))} |" for row in rows)


def _cell(value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return _text(value or "")
    return f"{value:,.0f}" if value == round(value) else f"{value:.4g}"


def _text(text: str) -> str:
    """Reasons quote column names and values from the logs, which must not become markup, links or cells.

    Some renderers link an address even when it is escaped, so those go in code spans.
    """
    pieces = _ADDRESS.split(" ".join(text.split()))
    return "".join(
        f"`{piece}`" if number % 2 else _MARK.sub(lambda mark: f"&#{ord(mark[0])};", piece)
        for number, piece in enumerate(pieces)
    )
