"""How far a long piece of work has got. Stages report here, and a terminal or Prefect shows it. Private."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Yields a function to call with each number of rows that are done. `total` is None if it is unknown."""
    yield lambda rows, total=None: None
