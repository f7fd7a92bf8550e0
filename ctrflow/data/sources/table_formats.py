"""Refuses the files of Delta Lake, Iceberg and Hudi tables.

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
    spark_name: str
    log_folder: str  # in the table's own folder
    log_file: str  # a pattern for a name in it, since other folders may be called "metadata" too


TABLE_FORMATS = (
    TableFormat("a Delta Lake", "delta", "_delta_log", r"\d{20}\..+"),
    TableFormat("an Iceberg", "iceberg", "metadata", r"(v\d+|\d+-[\w-]+)(\.gz)?\.metadata\.json(\.gz)?"),
    TableFormat("a Hudi", "hudi", ".hoodie", r"hoodie\.properties"),
)


def refuse_table(folder: str, names_in: Callable[[str], Iterable[str]]) -> None:
    """Raises InputError if `folder` is a table. `names_in` lists a subfolder, which may not exist."""
    for form in TABLE_FORMATS:
        if any(re.fullmatch(form.log_file, name) for name in names_in(form.log_folder)):
            raise InputError(
                f"{folder} is {form.title} table, which ctrflow cannot read: its files also hold rows that "
                "were updated or deleted. Export its current rows as plain Parquet to a folder outside the "
                f'table, and name that folder. In Spark: spark.read.format("{form.spark_name}")'
                ".load(TABLE).write.parquet(FOLDER)"
            )
