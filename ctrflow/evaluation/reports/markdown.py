"""Markdown for MLflow and Prefect, in which users' text stays text."""

import re
from collections.abc import Iterable, Iterator, Sequence

_ADDRESS = re.compile(r"((?:[\w.+-]+@|[a-z]+://|www\.)[^\s`|\"]*)", re.IGNORECASE)
_MARK = re.compile(r"[\\`*\[\]<>|&~$!#]|(?<![^\W_])_|_(?![^\W_])")  # an underscore within a word is none


def table(title: str, heads: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> Iterator[str]:
    yield from ("", f"## {title}", "", f"| {' | '.join(heads)} |", "|---" * len(heads) + "|")
    yield from (f"| {' | '.join(map(_cell, row))} |" for row in rows)


def _cell(value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return as_text(value or "")
    return f"{value:,.0f}" if value == round(value) else f"{value:.4g}"


def as_text(text: str) -> str:
    """Reasons quote column names and values from the logs, which must not become markup, links or cells.

    Some renderers link an address even when it is escaped, so those go in code spans.
    """
    pieces = _ADDRESS.split(" ".join(text.split()))
    return "".join(
        f"`{piece}`" if number % 2 else _MARK.sub(lambda mark: f"&#{ord(mark[0])};", piece)
        for number, piece in enumerate(pieces)
    )
