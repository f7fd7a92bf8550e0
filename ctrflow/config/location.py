"""The config's keys that say where rows are kept: in files, in a data lake's table or in a database."""

import re
from collections.abc import Callable
from typing import ClassVar, Self

from pydantic import field_validator, model_validator

from ctrflow.config.values import Duration, Text
from ctrflow.errors import quote
from ctrflow.records import Settings

VARIABLE = re.compile(r"\$\{(\w+)\}")  # of the environment
_SECRET = re.compile(r"://[^/:]*:[^@]+@|(password|pwd|secret|token|key)(=|%3D)[^&;]", re.IGNORECASE)


class IcebergConfig(Settings):
    """These keys name an [Iceberg table](sources.md#iceberg)."""

    catalog: Text
    """The catalog's name in `.pyiceberg.yaml` or in the `PYICEBERG_CATALOG__` environment variables."""
    table: Text
    """The table's name with its namespace, such as `web.impressions`."""


class SqlConfig(Settings):
    """These keys give a [query to a database](sources.md#sql)."""

    url: Text
    """The database's SQLAlchemy URL. `${NAME}` stands for an environment variable, from which any password
    must come.
    """
    query: Text
    """A `select` statement that gives all the rows."""
    lookback: Duration = Duration(seconds=86_400)
    """How far before the champion's newest trained row a retrain asks for the logs' rows, so as to find late
    rows and corrected labels.
    """

    @property
    def title(self) -> str:
        """Words for the query, as a message names it."""
        return f"the query {quote(' '.join(self.query.split()))}"

    @field_validator("url")
    @classmethod
    def _has_no_secret(cls, url: str) -> str:
        if _SECRET.search(VARIABLE.sub("", url)):
            raise ValueError(
                "this holds a secret, which would be stored with each run. Put the URL or its password in an "
                "environment variable, and write ${NAME} in its place"
            )
        return url


class Location(Settings):
    """Where some rows are kept. Exactly one of the keys is set."""

    IS_OPTIONAL: ClassVar[bool] = False  # whether all the keys may be unset instead

    path: Text | None = None
    iceberg: IcebergConfig | None = None
    """An [Iceberg table](#iceberg-keys) that holds the rows. If unset, `path` or `sql` gives them."""
    sql: SqlConfig | None = None
    """A [query](#sql-keys) whose result is the rows. If unset, `path` or `iceberg` gives them."""

    @model_validator(mode="after")
    def _has_one_place(self) -> Self:
        places = sum(map(bool, (self.path, self.iceberg, self.sql)))
        if places > 1 or not (places or self.IS_OPTIONAL):
            raise ValueError("say where the rows are with exactly one of path, iceberg and sql")
        return self

    @property
    def origin(self) -> str:
        """Words for the place, as a message names it."""
        if self.sql:
            return self.sql.title
        return f"the table {self.iceberg.table}" if self.iceberg else str(self.path)

    def with_path(self, change: Callable[[str], str]) -> Self:
        """Returns a copy with `change` applied to its path, if it has one."""
        return self.model_copy(update={"path": self.path and change(self.path)})

    def at_path(self, path: str) -> Self:
        """Returns a copy whose rows are at `path` instead."""
        return self.model_copy(update={"path": path, "iceberg": None, "sql": None})
