"""Reporting a training's progress in rows. They are counted from the steps, so no device is waited for."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count

from ctrflow.progress import Advance, progress
from ctrflow.training.loading.batches import Batch
from ctrflow.training.loading.loader import Loader


def training_progress(done: int, total: int) -> AbstractContextManager[Advance]:
    """The progress of a training that has `done` rows behind it, and may stop early."""
    return progress("train", total, done=done, is_upper_bound=True)


@contextmanager
def counting_rows(
    batches: Iterator[Batch], loader: Loader, first_step: int, steps: int
) -> Iterator[Iterator[Batch]]:
    """Yields the loader's `batches`, which report the rows of all processes as each batch is taken.

    The batches begin at `first_step`, and the training ends after `steps` at the latest.
    """

    def rows_before(step: int) -> int:
        epochs, rest = divmod(step, loader.steps)  # only an epoch's last batch is short
        return epochs * loader.rows + rest * loader.batch_size

    def counted(batch: Batch, step: int) -> Batch:
        advance(rows_before(step + 1) - rows_before(step))
        return batch

    with training_progress(rows_before(first_step), rows_before(steps)) as advance:
        yield map(counted, batches, count(first_step))
