"""Refusing a path that leads among the files of a Delta Lake, Iceberg or Hudi table.

Such a table keeps the files of its old versions beside the current ones, and only its log tells them apart.
Reading them all would bring back rows that were updated or deleted.
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ctrflow.errors import InputError


class TableFormat(NamedTuple):
    """How to recognise one kind of table, and how to name it in a message."""

    title: str
    log_folder: str  # in the table's own folder
    log_file: str  # a pattern for a name in it, since other folders may be called "metadata" too
    remedy: str


DELTA = TableFormat(
    "a Delta Lake",
    "_delta_log",
    r"\d{20}\..+",
    "Name the table's own folder, on a disk or in an object store.",
)
TABLE_FORMATS = (
    DELTA,
    TableFormat(
        "an Iceberg",
        "metadata",
        r"(v\d+|\d+-[\w-]+)(\.gz)?\.metadata\.json(\.gz)?",
        "Give its catalog and its name: under the config's key iceberg, or with --catalog.",
    ),
    TableFormat(
        "a Hudi",
        ".hoodie",
        r"hoodie\.properties",
        "Export its current rows as plain Parquet to a folder outside the table, and name that folder.",
    ),
)


def refuse_table(folder: str, names_in: Callable[[str], Iterable[str]]) -> None:
    """Raises InputError if `folder` is a table. `names_in` lists a subfolder, which may not exist."""
    for form in TABLE_FORMATS:
        if any(re.fullmatch(form.log_file, name) for name in names_in(form.log_folder)):
            raise InputError(
                f"{folder} is {form.title} table, whose files also hold rows that were updated or deleted.",
                form.remedy,
            )
