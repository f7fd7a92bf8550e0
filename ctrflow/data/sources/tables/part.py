"""What a lake's table and a database's query have in common."""

import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from ctrflow.data.sources.data_file import DataFile
from ctrflow.errors import InputError
from ctrflow.stages import digest


@dataclass(frozen=True)
class TablePart(DataFile):
    """Rows of a table that stand in for a file: the live rows of one data file, or the result of a query.

    A part is complete from the start, and never changes. Instead, a table replaces parts with new ones that
    hold many of the same rows, and `ctrflow.data.dedup` looks for those rows among the parts that are gone.
    """

    content: str  # a text that differs between any two parts with different rows

    def names(self) -> list[str]:
        """Returns the names of the table's columns, as `ctrflow.data.readers.columnar.Tables` does."""
        raise NotImplementedError

    def tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """Yields the part's rows in order, in tables that have at least these columns."""
        raise NotImplementedError

    @property
    def snapshot(self) -> tuple[str, int] | None:
        """The table's name and the version of it that is read, if the table has versions."""
        return None

    @property
    def partition(self) -> dict[str, str | None]:
        return {}  # the table gives those columns, with their types

    def size(self) -> None:
        return None

    def stamp(self) -> str:
        return self.content

    def digest(self) -> str:
        return digest(self.content)

    def age(self) -> float:
        return float("inf")  # so nothing waits for it to settle, and parts keep their order


@dataclass(frozen=True)
class WholeTable(TablePart):
    """All the parts of a lake's table as one.

    Rows without times may be equal by chance, so they cannot be followed from part to part. They can be
    counted in the whole table, which a compaction leaves as it is.
    """

    parts: tuple[TablePart, ...] = field(compare=False)

    @classmethod
    def of(cls, parts: Sequence[TablePart]) -> "WholeTable":
        """Returns the table that has these parts."""
        assert parts[0].snapshot
        return cls(parts[0].snapshot[0], digest([part.content for part in parts]), tuple(parts))

    @property
    def snapshot(self) -> tuple[str, int] | None:
        return self.parts[0].snapshot

    def names(self) -> list[str]:
        return self.parts[0].names()

    def tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        return (table for part in self.parts for table in part.tables(names))


def require_extra(package: str, extra: str, what: str) -> None:
    """Raises InputError, which names what to install, if `package` is missing."""
    if not importlib.util.find_spec(package):
        raise InputError(f"To read {what}, install {package}: pip install 'ctrflow[{extra}]'")
