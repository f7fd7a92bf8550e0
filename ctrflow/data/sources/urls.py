"""Recognising URLs, hiding their secrets, opening their file systems and explaining their failures."""

import re
from typing import Any

import fsspec

from ctrflow.errors import InputError, Remedy

_REFUSALS = (301, 400, 401, 403, 404, 405, 410)  # the HTTP statuses that another try would get again
_BAD_SETTINGS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError")
_DATABASE = r"\b(?:postgres(?:ql)?|mysql|mariadb|mssql)(?:\+\w+)?://"
_GIVE_A_QUERY = Remedy("Give a database and its query under sql.", flags="For a database, give --query.")
_USER = r"[^/\s:@?\[]*:(?!:|\d+(?:[/?#\s'\"]|$))"  # a name and a colon, but not a host and its port
_QUERY = r"\?[\w.%-]+="  # any other "?" may belong to a glob
_REST = r"(?:[^\s'\"]|['\"](?=\w))*"  # of a URL, which may stand in quotes
# Each pattern's group is kept, and the rest of its match is secret. People do not escape their passwords.
_SECRETS = tuple(
    map(
        re.compile,
        [
            rf"({_DATABASE}){_USER}[^@\n]*@(?:(?:(?!{_QUERY})\S)*@)?",  # a password of any characters
            rf"({_DATABASE})(?:(?!{_QUERY})\S)*@",  # one that starts like a port
            rf"(://){_USER}(?:(?!://)[^\s@])*@(?:[^/\s?]*@)?",  # a password with a "/"
            rf"(://)(?:(?!{_QUERY})[^/\s])*@",  # any other login. A later "@" belongs to a file's name
            rf"(https?://[^\s?]*)\?{_REST}",
            rf"(\S){_QUERY}{_REST}",  # HTTP libraries quote a path and its query without the host
        ],
    )
)


def is_url(path: str) -> bool:
    """Returns whether `path` is an fsspec URL, such as s3://logs or zip::logs.zip, and not a local path."""
    return re.match(r"[A-Za-z][\w+.-]*(://|::)", path) is not None


def without_secrets(text: str) -> str:
    """Returns `text` without its URLs' logins and queries, which may hold passwords or signatures."""
    for pattern in _SECRETS:
        text = pattern.sub(r"\1", text)
    return text


def file_system(url: str) -> tuple[Any, str]:
    """Returns the fsspec file system of a URL, and the URL's path within that file system."""
    try:
        system, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        is_database = re.match(rf"{_DATABASE}|sqlite:", url)
        raise InputError(
            f"{without_secrets(url)} cannot be opened: {failure_reason(error)}.",
            _GIVE_A_QUERY if is_database else "",
        ) from None
    return system, path


def is_refusal(error: BaseException) -> bool:
    """Returns whether the name or the credentials are at fault, and not the store or the network."""
    if isinstance(error, FileNotFoundError) and error.__cause__:  # on the web, fsspec's word for any failure
        return is_refusal(error.__cause__)
    if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
        return True
    if isinstance(error, TimeoutError):  # for which S3 has status 400
        return False
    # botocore's, which is optional, and so known by its names. aiohttp's errors have a status.
    answer = getattr(error.__cause__ or error, "response", None)
    status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(answer, dict) else None
    return getattr(error, "status", status) in _REFUSALS or type(error).__name__ in _BAD_SETTINGS


def failure_reason(error: BaseException) -> str:
    """Returns a library error's text for use in a message, without secrets or a closing full stop."""
    if isinstance(error, FileNotFoundError) and not error.strerror:
        return failure_reason(error.__cause__) if error.__cause__ else "No such file"
    return without_secrets(getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
