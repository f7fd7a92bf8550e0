"""A bundle's live features: their definitions, and the state that they are read from."""

import threading
import time
from pathlib import Path

import pyarrow as pa

from ctrflow.features.live.definitions import LIVE, Definitions
from ctrflow.features.live.events import key_hashes, milliseconds
from ctrflow.features.live.state.state import COARSE_STEP, STATE_FILE, LiveState


class LiveFeatures:
    """The live features in a bundle or in a replayed split. Threads may share it.

    The state is read at its first use, since rows that were replayed bring their features with them. A server
    replaces it with one that follows the store.
    """

    def __init__(self, folder: Path) -> None:
        self.definitions, self.state_file = Definitions.read(folder / LIVE), folder / LIVE / STATE_FILE
        self.limits = LiveState.stored_limits(self.state_file)  # those of the state as it was trained
        self._state: LiveState | None = None
        self._lock = threading.Lock()

    @classmethod
    def of(cls, folder: Path) -> "LiveFeatures | None":
        """Returns the live features in a bundle or a split, or None if it has none."""
        return cls(folder) if (folder / LIVE).is_dir() else None

    @property
    def state(self) -> LiveState:
        """The state that rows get their features from."""
        with self._lock:
            if self._state is None:
                self._state = LiveState.open(self.definitions, self.state_file)
            return self._state

    @state.setter
    def state(self, state: LiveState) -> None:
        self._state = state

    def now(self) -> float:
        """Returns the time in seconds for a row that gives none: now, as the training log would record it.

        If the log has only dates, then no training row saw anything of its own day, and no request may. If
        the log's times are ahead of the clock, as local times can be, now is still after the state's horizon.
        """
        newest, horizon, step = self.limits
        now = max(time.time(), (horizon + step) / 1000 + self.definitions.config.lag.seconds + 1)
        return now if step < COARSE_STEP else (newest + (1000 * now - newest) // step * step) / 1000

    def are_in(self, table: pa.Table) -> bool:
        """Returns whether a checked table has these features already, as replayed rows do."""
        return self.definitions.outputs[0].key in table.column_names

    def complete(self, table: pa.Table) -> pa.Table:
        """Returns a checked table with its live features, unless it has them.

        It needs the keys and the time.
        """
        if self.are_in(table):
            return table
        definitions = self.definitions
        times = milliseconds(table[definitions.time.key].to_numpy())
        found = self.state.look_up(key_hashes(table, definitions.keys), times)
        names = [*table.column_names, *(column.key for column in definitions.outputs)]
        return pa.table([*table.columns, *found.columns()], names)
