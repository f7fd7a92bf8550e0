"""Writing Markdown for MLflow and Prefect, with users' text escaped so that it cannot become markup."""

import re
from collections.abc import Iterable, Iterator, Sequence

_ADDRESS = re.compile(r"((?:[\w.+-]+@|[a-z]+://|www\.)[^\s`|\"]*)", re.IGNORECASE)
# The characters that Markdown treats as markup. An underscore inside a word is not markup.
_MARK = re.compile(r"[\\`*\[\]<>|&~$!#]|(?<![^\W_])_|_(?![^\W_])")


def table(title: str, heads: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> Iterator[str]:
    """Yields the lines of a heading and a table. Cells are escaped, but `title` and `heads` are not."""
    yield from ("", f"## {title}", "", f"| {' | '.join(heads)} |", "|---" * len(heads) + "|")
    yield from (f"| {' | '.join(map(_cell, row))} |" for row in rows)


def _cell(value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return as_text(value or "")
    return f"{value:,.0f}" if value == round(value) else f"{value:.4g}"


def as_text(text: str) -> str:
    """Escapes text that may quote the logs, so that it cannot become markup, a link or a table's cell.

    Some renderers link a web or mail address even when it is escaped, so addresses go into code spans.
    """
    pieces = _ADDRESS.split(" ".join(text.split()))
    return "".join(
        f"`{piece}`" if number % 2 else _MARK.sub(lambda mark: f"&#{ord(mark[0])};", piece)
        for number, piece in enumerate(pieces)
    )
