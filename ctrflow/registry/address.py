"""Which MLflow store the environment names. This module does not import MLflow, so checks are quick."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from ctrflow.data.sources.urls import without_secrets
from ctrflow.environment import home
from ctrflow.errors import InputError

TRACKING, REGISTRY = "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"

_DATABRICKS = re.compile(
    r"databricks(-uc)?(:|$)|uc:|https://[^/]*\.(databricks\.com|azuredatabricks\.net)(:\d+)?(/|$)"
)
# The libraries below MLflow would take a part of these passwords for the host, and send it to a name server.
_UNESCAPED_PASSWORD = re.compile(
    r"https?://[^/:@]*:[^@]*[/?#][^@]*@"  # requests ends the password at a slash, question mark or hash
    r"|(?!http)[\w+]+://[^:/]*:[^@]*@[^/?]*@"  # SQLAlchemy ends it at the first at sign
    r"|[\w+]+://[^:/@]*:\d+/[^@]*\?[^@]*@"  # even if that sign is in the query
)
_SEPARATORS = re.compile(r"[?&][\w-]+=|[:/@?#&]")


def tracking_uri() -> str:
    """The address of the store of runs: the user's, or else the SQLite file in the home."""
    return os.environ.get(TRACKING) or f"sqlite:///{home() / 'mlflow.db'}"


def registry_uri() -> str:
    """The address of the store of registered models, which by default is the store of runs."""
    return os.environ.get(REGISTRY) or tracking_uri()


def sqlite_file() -> Path | None:
    """The file of the tracking store, or None if the store is not SQLite."""
    if not (uri := os.environ.get(TRACKING)):
        return home() / "mlflow.db"
    found = re.match(r"sqlite:///([^?]+)", uri)
    return Path(found[1]).resolve() if found else None


def local_database() -> Path | None:
    """The home's own database, or None if the user has named another store."""
    own = home() / "mlflow.db"
    return own if sqlite_file() in (own, own.resolve()) else None


def check_addresses() -> None:
    """Raise if MLflow's variables name a store that ctrflow cannot use."""
    for variable in (TRACKING, REGISTRY):
        uri = os.environ.get(variable, "")
        if _DATABRICKS.match(uri):
            raise InputError(
                f"{variable} names Databricks or Unity Catalog, whose registries ctrflow does not support. "
                "Set it to an MLflow server or an SQL database, or unset it to use the local registry."
            )
        if _UNESCAPED_PASSWORD.match(uri):
            raise InputError(
                f"The password in {variable} has a character that ends it early. "
                "Write each / in it as %2F, each @ as %40, each ? as %3F and each # as %23."
            )
        if re.match(r"https?://.*\?", uri):  # MLflow would append each call's path to the query, and log it
            raise InputError(
                f"{variable} has a query, which MLflow cannot send. Remove it from the ? on, and put any "
                "token in MLFLOW_TRACKING_TOKEN."
            )


def hide_secrets(text: str) -> str:
    """Remove the secrets of all URLs in `text`, and those of MLflow's addresses wherever they appear.

    A driver or a server may quote a password without the URL around it.
    """
    text = without_secrets(text)
    for uri in filter(None, map(os.environ.get, (TRACKING, REGISTRY))):
        hidden = set(_SEPARATORS.split(uri)) - {"", *_SEPARATORS.split(without_secrets(uri))}
        for secret in sorted({*hidden, *map(unquote, hidden)}, key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return text
