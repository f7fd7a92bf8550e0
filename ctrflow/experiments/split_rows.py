"""The split that an experiment was trained and tested on, and its rows in the form that a user can take."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from ctrflow.config.schema import Config
from ctrflow.data.sources.source import Source
from ctrflow.data.splitting.assignment import Part
from ctrflow.data.splitting.clocks import is_date
from ctrflow.data.splitting.stage import SplitSummary, read_part
from ctrflow.data.types import type_of
from ctrflow.data.values.columns import Column
from ctrflow.errors import InputError
from ctrflow.features.state import Constant, with_constants


@dataclass(frozen=True)
class SplitRows:
    """A split's folder, with the resolved config and the files that it was made from."""

    config: Config
    source: Source
    folder: Path

    def require_folder(self) -> None:
        """Raises InputError if the split has been deleted, since an experiment can outlive its stages."""
        if not self.folder.exists():
            raise InputError(
                f"This experiment's rows were deleted from {self.folder}. Call ctrflow.fit again."
            )

    def summary(self) -> SplitSummary:
        """Returns what the split holds."""
        self.require_folder()
        return SplitSummary.read(self.folder)

    def raw_table(self, part: Part, with_live: bool, constants: Sequence[Constant] = ()) -> pa.Table:
        """Returns the rows of one part, under the columns' own names, as a client would send them.

        `constants` replace the logged values of their columns.
        """
        data, columns = self.summary(), dict[str, Column]()
        for column in sorted(data.columns, key=_display_order):
            if not column.holds_details and (with_live or not column.live):
                columns.setdefault(column.name, column)
        rows = pa.concat_tables(
            read_part(self.folder, part, keys={column.key for column in columns.values()})
        )
        rows = with_constants(rows, constants)
        is_counter = not is_date(data.tested_until or 0)

        def raw(column: Column) -> pa.ChunkedArray:
            cells = rows[column.key]
            return cells if column.role == "time" and is_counter else type_of(column).to_raw(cells)

        return pa.table({name: raw(column) for name, column in columns.items()})


def _display_order(column: Column) -> tuple[bool, ...]:
    """Puts the time first and the labels last. A feature comes before a group of the same name."""
    return column.role != "time", column.role == "label", bool(column.live), column.role == "group"
