"""Telling the user what a reader has passed over or assumed."""

import logging
from functools import lru_cache

from ctrflow.workers import tell_parent


@lru_cache(maxsize=1024)
def tell_once(message: str) -> None:
    """Logs a message unless this process has logged it, since files are read both before a run and in it."""
    if not tell_parent(message):
        logging.getLogger(__name__).info("%-9s %s", "read", message)
