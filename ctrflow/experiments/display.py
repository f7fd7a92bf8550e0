"""Showing an experiment's progress and its results, on a terminal or in a Jupyter notebook."""

import base64
import logging
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from pathlib import Path

from ctrflow.progress import Work, listening
from ctrflow.progress_bars import showing_bars

NOTEBOOK_REDRAW_SECONDS = 0.5
_PLOT_STYLE = "display:inline-block;vertical-align:top;max-width:100%;max-height:340px"


@contextmanager
def showing_progress(is_wanted: bool) -> Iterator[None]:
    """Prints ctrflow's log during the block, and shows a bar for each piece of work that lasts a while."""
    if not is_wanted:
        yield
        return
    logger, in_notebook = logging.getLogger("ctrflow"), _in_notebook()
    before = logger.level, logger.propagate
    with _showing_notebook_bars() if in_notebook else showing_bars():
        handler = logging.StreamHandler(sys.stdout if in_notebook else sys.stderr)  # Jupyter shows stderr red
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False  # the user's own handlers would print each line again
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(before[0])
            logger.propagate = before[1]


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


@contextmanager
def _showing_notebook_bars() -> Iterator[None]:
    """Draws the bars into one output of the cell, which is emptied at the end."""
    from IPython.display import display

    works, ended = list[Work](), threading.Event()
    output = display({"text/plain": ""}, raw=True, display_id=True)

    def draw() -> None:
        while not ended.wait(NOTEBOOK_REDRAW_SECONDS):
            bars = (_html_bar(work) for work in works.copy() if not work.ended.is_set())
            output.update({"text/html": "".join(bars)}, raw=True)

    (drawing := threading.Thread(target=draw, daemon=True)).start()
    try:
        with listening(works.append):
            yield
    finally:
        ended.set()
        drawing.join()
        output.update({"text/plain": ""}, raw=True)


def _html_bar(work: Work) -> str:
    words = escape(f"{work.title}: {work.describe()}")
    return f'<div><progress value="{work.share:.3f}"></progress> {words}</div>'


def html_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a table of escaped text, in which the first cell of each row is its title."""

    def line(cells: Sequence[str], titles: int) -> str:
        tags = ["th"] * titles + ["td"] * len(cells)
        inner = (
            f'<{tag} style="text-align:left;white-space:pre-wrap">{escape(cell)}</{tag}>'
            for tag, cell in zip(tags, cells, strict=False)
        )
        return f"<tr>{''.join(inner)}</tr>"

    lines = [line(heads, len(heads))] * bool(heads) + [line(row, 1) for row in rows]
    # These classes keep Jupyter from reading a user's dollar signs as mathematics.
    return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(lines)}</table>'


def html_plots(folder: Path) -> str:
    """Returns the PNG files in `folder` as images that are embedded, so that a saved notebook keeps them."""
    return "".join(
        f'<img alt="{escape(path.stem)}" style="{_PLOT_STYLE}" '
        f'src="data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}">'
        for path in sorted(folder.glob("*.png"))
    )
