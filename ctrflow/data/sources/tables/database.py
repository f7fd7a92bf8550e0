"""Connecting to a SQL database through SQLAlchemy, with a secret that only the environment holds."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote as percent_encoded

import sqlalchemy as sa

from ctrflow.config.location import VARIABLE
from ctrflow.data.sources.tables.part import require_extra
from ctrflow.data.sources.urls import without_secrets
from ctrflow.errors import InputError, TransientError


@contextmanager
def connect(written: str, base: Path) -> Iterator[sa.Connection]:
    """Opens a connection, on which nothing is committed. Its errors come out as ours, without the secret.

    `written` is the URL as the config has it. A SQLite file's path is relative to `base`.
    """
    url, is_open = _resolve(written, base), False
    try:
        engine = sa.create_engine(url, poolclass=sa.NullPool)
    except (sa.exc.NoSuchModuleError, ImportError) as error:
        raise InputError(f"sql.url: install SQLAlchemy's driver for {url.drivername}: {error}.") from None
    except (sa.exc.ArgumentError, ValueError):
        raise InputError(f"sql.url has a part or an option that {url.drivername} does not take.") from None
    try:
        with engine.connect() as connection:
            is_open = True
            yield connection.execution_options(postgresql_readonly=True)
    except sa.exc.SQLAlchemyError as error:
        cause = getattr(error, "orig", None) or error
        reason = " ".join(without_secrets(str(cause)).split()).rstrip(".")
        reason = reason.replace(url.password, "***") if url.password else reason
        kind = TransientError if is_outage(error) else InputError
        fault = "The SQL query failed" if is_open else "The database cannot be opened"
        raise kind(f"{fault}: {reason}.") from None


def _resolve(written: str, base: Path) -> sa.URL:
    def value(variable: re.Match[str]) -> str:
        if not (text := os.environ.get(variable[1])):
            raise InputError(f"sql.url needs the environment variable {variable[1]}, which is not set.")
        before, after = written[: variable.start()], written[variable.end() :]
        is_password = re.search("://[^/]*:$", before) and after.startswith("@")
        return percent_encoded(text, safe="") if is_password or re.search(r"[?&]\w+=$", before) else text

    try:
        url = sa.make_url(VARIABLE.sub(value, written))
    except InputError:
        raise
    except (sa.exc.ArgumentError, ValueError):  # whose message may quote a part of the password
        url = None
    # After a bare @, the rest of a password would be taken for the host.
    if url is None or (url.host and "@" in f"{url.host}{url.database}{list(url.query)}"):
        raise InputError(
            "sql.url is not a URL such as postgresql://host/database or sqlite:///logs.db.",
            "Write ${NAME} for an environment variable, and an @ within a password as %40.",
        )
    if url.drivername in ("postgres", "postgresql"):
        require_extra("psycopg", "sql", "from PostgreSQL")
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite":
        if not (path := base / Path(url.database or "").expanduser()).is_file():  # SQLite would create it
            raise InputError(f"sql.url: no SQLite file is at {path}.")
        return url.set(database=str(path))
    return url


def is_outage(error: Exception) -> bool:
    """Returns whether the database or the network is at fault, and not the query or the password."""
    cause = getattr(error, "orig", None)
    if name := getattr(cause, "sqlite_errorname", None):  # to SQLite, a missing table is operational too
        return bool(name.startswith("SQLITE_BUSY"))
    if (login := getattr(cause, "pgconn", None)) and (login.used_password or login.needs_password):
        return False
    return isinstance(error, sa.exc.OperationalError) or getattr(error, "connection_invalidated", False)
