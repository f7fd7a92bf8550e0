"""Collecting the progress that stages report."""

from contextlib import contextmanager

from ctrflow.progress import listening


@contextmanager
def reported():
    """Yields a list of each work that starts during the block."""
    works = []
    with listening(works.append):
        yield works


def counts(works):
    return [(work.title, work.done, work.total) for work in works]
