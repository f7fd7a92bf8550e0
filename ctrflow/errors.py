"""Errors whose message is written for the user."""

import difflib
from collections.abc import Iterable


class CtrflowError(Exception):
    """A failure that ctrflow can explain. The command line exits with status 1."""


class InputError(CtrflowError, ValueError):
    """Bad config, data or arguments, which no retry can cure. The command line exits with status 2."""


class TooFewRows(InputError):
    """The rows cannot be split, but more of the same could."""


class NewerFormatError(InputError):
    """A later ctrflow wrote the file."""


class TransientError(CtrflowError):
    """A service is down, a disk is full or a file is changing. The same run may work a little later."""


def refuse_newer_format(what: object, found: int, newest: int) -> None:
    if found > newest:
        raise NewerFormatError(
            f"{what} has format {found}, but this ctrflow reads up to {newest}. Upgrade ctrflow."
        )


def quote(value: object, limit: int = 60) -> str:
    """A user's value, cut short and with control characters escaped, for use in a message."""
    text = str(value)
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:limit])
    return f'"{shown}..."' if len(text) > limit else f'"{shown}"'


def suggest(wrong: str, choices: Iterable[str], lead: str = "There are") -> str:
    """A sentence that names the nearest choice, or lists the choices when none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(wrong.lower(), by_lower, n=1):
        return f"Did you mean {quote(by_lower[near[0]])}?"
    listed = ", ".join(quote(choice) for choice in list(by_lower.values())[:20])
    return f"{lead}: {listed}{', ...' if len(by_lower) > 20 else ''}." if listed else "There are none."
