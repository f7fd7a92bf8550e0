"""Errors whose message is written for the user, and helpers that word such messages."""

import difflib
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

# Who reads a message: the owner of a config, the user of a command that takes flags in place of a config, or
# a client of the server, who can change only what it sends.
Audience = Literal["owner", "flags", "client"]

# A limit for `quote` that keeps a feature's name whole. The names of live features differ only at their ends.
MAX_NAME = 200


class Remedy(NamedTuple):
    """What to do about bad input, as whole sentences for each audience. The owner's remedy is the default."""

    owner: str  # may name config keys, such as data.encoding
    flags: str | None = None  # names flags instead, such as --encoding
    client: str | None = None  # says what to send

    @classmethod
    def with_keys(cls, text: str) -> "Remedy":
        """Returns a remedy in which `{skip_rows}` becomes data.skip_rows, or the flag --skip-rows."""
        flags = re.sub(r"\{(\w+)\}", lambda key: "--" + key[1].replace("_", "-"), text)
        return cls(re.sub(r"\{(\w+)\}", r"data.\1", text), flags)


class CtrflowError(Exception):
    """A failure that ctrflow can explain. The command line exits with status 1."""


class InputError(CtrflowError, ValueError):
    """Bad config, data or arguments, which no retry can cure. The command line exits with status 2.

    The message is built from the fields, as "FILE, row ROW, column COLUMN: CAUSE REMEDY". Only `cause` is
    needed, and it may be a whole message. `str(error)` is the message for the config's owner.
    """

    def __init__(
        self,
        cause: object,
        remedy: Remedy | str = "",
        *,
        file: str | None = None,
        row: int | None = None,
        column: str | None = None,
    ) -> None:
        self.cause = str(cause)
        self.remedy = Remedy(remedy) if isinstance(remedy, str) else remedy
        self.file = file  # or other words for where the rows came from
        self.row = row  # from 1, after the header
        self.column = column
        # Dask and `copy` rebuild an error by calling its class with this text, and then restore its fields.
        super().__init__(self.message())

    def at(self, file: str, row: int | None = None, column: str | None = None) -> "InputError":
        """Returns an error with the same cause and remedy, which says where the bad input is."""
        return InputError(self.cause, self.remedy, file=file, row=row, column=column)

    def explanation(self, audience: Audience = "owner") -> str:
        """Returns the cause and the audience's remedy, without the location."""
        remedy = getattr(self.remedy, audience) or self.remedy.owner
        return f"{self.cause} {remedy}" if remedy else self.cause

    def message(self, audience: Audience = "owner") -> str:
        """Returns the location, the cause and the audience's remedy."""
        parts = (self.file, self.row and f"row {self.row}", self.column and f"column {self.column}")
        location = ", ".join(part for part in parts if part)
        return f"{location}: {self.explanation(audience)}" if location else self.explanation(audience)


class MissingColumn(InputError):
    """The input lacks a column that is needed. `name` is the first such column."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class TooFewRows(InputError):
    """The rows cannot be split, but more rows of the same kind could be."""


class NewerFormatError(InputError):
    """A later release of ctrflow wrote the file."""


class TransientError(CtrflowError):
    """A service is down, a disk is full or a file is changing. The same run may work a little later."""


def refuse_newer_format(what: object, found: int, newest: int) -> None:
    """Raises NewerFormatError if `what` has a format version above the `newest` that this release reads."""
    if found > newest:
        raise NewerFormatError(
            f"{what} has format {found}, but this ctrflow reads up to {newest}. Upgrade ctrflow."
        )


def quote(value: object, limit: int = 60) -> str:
    """Returns a user's value in quotes for a message, cut short and with control characters escaped."""
    text = str(value)
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:limit])
    return f'"{shown}..."' if len(text) > limit else f'"{shown}"'


def suggest(wrong: str, choices: Iterable[str], lead: str = "There are") -> str:
    """Returns a sentence that names the choice nearest to `wrong`, or lists the choices when none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(wrong.lower(), by_lower, n=1):
        return f"Did you mean {quote(by_lower[near[0]])}?"
    listed = ", ".join(quote(choice) for choice in list(by_lower.values())[:20])
    return f"{lead}: {listed}{', ...' if len(by_lower) > 20 else ''}." if listed else "There are none."
