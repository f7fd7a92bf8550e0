"""Keeping one bundle's live state level with the store, in a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from ctrflow.bundle.scoring import Bundle
from ctrflow.errors import CtrflowError
from ctrflow.features.live.events import milliseconds
from ctrflow.features.live.state.state import LiveState
from ctrflow.serving.live.checkpoints import (
    Checkpoint,
    checkpoint_positions,
    newest_trimmed,
    read_checkpoint,
    trim_log,
    write_checkpoint,
)
from ctrflow.serving.live.counting import BatchCounter
from ctrflow.serving.live.entries import merged
from ctrflow.serving.live.erasing import past_erasures
from ctrflow.serving.live.store import Marks, Store

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
# A checkpoint is written whenever the log has grown by this much, and twice as much of the log is kept.
CHECKPOINT_BYTES = 128 << 20
# A request for the present waits only briefly, since the lag hides the events that came in time.
# A request for any other time is a replay, which waits longer to be exact, but outside the queue.
PRESENT_PATIENCE, REPLAY_PATIENCE = 0.1, 10.0
PRESENT_SECONDS = 600  # a request whose time is at most this far from the clock is one for the present
URGENT_SECONDS = 4 * POLL_SECONDS  # an event is urgent if the lag hides it for less than this much longer


class StateIsBehind(Exception):
    """A replayed request must wait for the follower. `wait` blocks until it may be scored."""

    def __init__(self, wait: Callable[[], None]) -> None:
        self.wait = wait


class Follower:
    """Adds the store's events to a bundle's state, from now until `close`.

    The first pass is made at once, so the state is current when this returns, unless the store is down. Only
    the follower that `keeps_store` writes checkpoints and trims the log.
    """

    def __init__(self, bundle: Bundle, store: Store, keeps_store: bool) -> None:
        assert bundle.live
        self.store, self.is_up, self.lag = store, True, bundle.live.definitions.config.lag.seconds
        self._live, self._counter, self._keeps_store = bundle.live, BatchCounter(bundle), keeps_store
        self._identity: str | None = None  # of the store, once it has been reached
        self._position = self._checkpointed = 0
        self._busy_since: float | None = None  # by `time.monotonic`, while a pass is under way
        self._progress, self._is_due, self._is_closed = threading.Condition(), threading.Event(), False
        self._follow_or_warn()
        threading.Thread(target=self._keep_following, daemon=True).start()

    def close(self) -> None:
        """Stops the thread. The state stays as it is."""
        self._is_closed = True
        self._is_due.set()

    def wake(self) -> None:
        """Starts a pass now, as after an urgent append."""
        self._is_due.set()

    def catch_up(self, seconds: np.ndarray, may_defer: bool = False) -> None:
        """Waits briefly for the stored events that a request with these times could see.

        With `may_defer`, a replay does not wait here, but raises StateIsBehind.
        """
        if not self.is_up:
            return
        try:
            marks = self.store.marks()
        except CtrflowError as error:
            return self._note_failure(error)

        ahead = seconds.max() - time.time()
        needed = marks.urgent if -PRESENT_SECONDS < ahead < POLL_SECONDS else marks.head

        def is_done() -> bool:
            is_level = marks.identity == self._identity and needed <= self._position
            return is_level or not self.is_up or self._is_closed

        if is_done():
            return
        self.wake()
        # Where the log's times are rounded, so is the time of a request for now.
        is_present = min(abs(ahead), abs(seconds.max() - self._live.now())) < PRESENT_SECONDS
        if may_defer and not is_present:
            raise StateIsBehind(partial(self._wait, is_done, time.monotonic() + REPLAY_PATIENCE))
        # The patience counts from the start of the pass, so that the requests in a queue share it.
        self._wait(is_done, (self._busy_since or time.monotonic()) + PRESENT_PATIENCE)

    def _wait(self, is_done: Callable[[], bool], deadline: float) -> None:
        with self._progress:
            self._progress.wait_for(is_done, deadline - time.monotonic())

    def _keep_following(self) -> None:
        while True:
            self._is_due.wait(POLL_SECONDS)
            self._is_due.clear()
            if self._is_closed:
                return
            self._follow_or_warn()

    def _follow_or_warn(self) -> None:
        self._busy_since = time.monotonic()
        try:
            self._follow()
        except Exception as error:  # whatever is wrong with the store, requests are still answered
            self._note_failure(error)
        else:
            if not self.is_up:
                log.warning("The store %s is back.", self.store)
            self.is_up = True
        finally:
            self._busy_since = None
            self._announce_progress()

    def _note_failure(self, error: Exception) -> None:
        if self.is_up:
            cause = (
                str(error)
                if isinstance(error, CtrflowError)
                else f"The store {self.store} failed: {error!r}."
            )
            log.warning("Warning: %s Live features will age until it is back.", cause)
        self.is_up = False

    def _announce_progress(self) -> None:
        with self._progress:
            self._progress.notify_all()

    def _follow(self) -> None:
        """Counts the entries up to the store's head."""
        marks = self.store.marks()
        if self._identity is None or (marks.identity == self._identity and marks.trimmed > self._position):
            self._start(marks)
        elif marks.identity != self._identity or marks.head < self._position:
            # The store is new, or has lost data. The state keeps what it has counted.
            self._position = self._checkpointed = 0 if marks.identity != self._identity else marks.head
        self._identity, state = marks.identity, self._live.state
        while (
            self._position < marks.head
            and not self._is_closed
            and (entries := self.store.read(self._position))
        ):
            if self.store.marks().trimmed > self._position:  # another server has trimmed the log meanwhile
                return self._follow()
            for position, batch in merged(entries):
                self._counter.count(batch, state)
                self._position = position
            self._announce_progress()
            state.tidy(now=state.present())
        if self._keeps_store and self._position > self._checkpointed + CHECKPOINT_BYTES:
            self._write_checkpoint(state)

    def _start(self, marks: Marks) -> None:
        """Starts from the bundle's state, or from a checkpoint if newer rows have been trimmed."""
        live, checkpoint = self._live, None
        if marks.trimmed and milliseconds(newest_trimmed(self.store)) > live.limits.newest:
            checkpoint = read_checkpoint(self.store, live.definitions.digest)
            if not checkpoint:
                log.warning(
                    "Warning: this version's live features are older than the events that the store keeps, "
                    "so they lack those in between. A retrain brings them back from the log files."
                )
        if checkpoint:
            live.state, self._position = checkpoint.state, max(checkpoint.position, marks.trimmed)
            return
        state = LiveState.open(live.definitions, live.state_file)
        for erasure in past_erasures(self.store):
            state.erase(erasure)
        live.state, self._position = state, marks.trimmed

    def _write_checkpoint(self, state: LiveState) -> None:
        """Writes a checkpoint and trims the log, unless another server has just done so."""
        self._checkpointed = checkpoint_positions(self.store).get(state.definitions.digest, 0)
        if self._position > self._checkpointed + CHECKPOINT_BYTES:
            write_checkpoint(self.store, Checkpoint(state, self._position))
            self._checkpointed = self._position
            trim_log(self.store, self._position - 2 * CHECKPOINT_BYTES)
