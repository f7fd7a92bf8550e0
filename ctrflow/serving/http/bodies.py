"""Decompressing a request's body and parsing its JSON, within the server's limits."""

import json
import sys
import zlib
from typing import Any

import numpy as np
from pydantic_core import from_json

from ctrflow.errors import InputError, quote
from ctrflow.jit import jit
from ctrflow.serving.protocol.limits import (
    MAX_BODY_BYTES,
    MAX_DEPTH,
    MAX_VALUES,
    Refusal,
    check_values,
    too_large,
)


def decompress(body: bytes, encoding: str) -> bytes:
    """Undo the `Content-Encoding` of `body`. Decompression stops at the limit on a body's size."""
    if (encoding := encoding.strip().lower()) == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise Refusal(415, f"Content-Encoding {quote(encoding)} is not read here. Use gzip, deflate or none.")
    stream = zlib.decompressobj(32 + zlib.MAX_WBITS)  # this setting detects gzip or deflate by the header
    try:
        plain = stream.decompress(body, MAX_BODY_BYTES + 1)
    except zlib.error:
        plain = b""
    if len(plain) > MAX_BODY_BYTES:
        raise too_large()
    if not stream.eof or stream.unused_data:
        raise InputError(f"The body is not one whole {encoding} stream, as its Content-Encoding says.")
    return plain


def read_json(text: bytes, rows_key: str = "inputs") -> dict[str, Any]:
    """Parse a JSON object, and raise `InputError` if it nests too deeply or holds too many values.

    `rows_key` is the key that the error suggests for a body that is no object.
    """
    check_long_json(text)
    try:
        found = from_json(text, cache_strings="keys")  # this parser stops at MAX_DEPTH by itself
    except ValueError:
        _check_limits(text)
        try:  # json is slower, but takes a byte order mark, and leaves bad text for its column's error
            found = json.loads(text.decode("utf-8-sig", "surrogateescape"))
        except json.JSONDecodeError as error:
            raise InputError(f"The body is not JSON: {error}.") from None
        except ValueError:
            digits = sys.get_int_max_str_digits()
            raise InputError(f"The body has an integer of over {digits:,} digits. Send it as text.") from None
    if not isinstance(found, dict):
        raise InputError(f'The body must be a JSON object, such as {{"{rows_key}": [...]}}. See /docs.')
    return found


def check_long_json(text: bytes) -> None:
    """Raise `InputError` if a text that is long enough to hold too many values is beyond a limit."""
    if len(text) > 2 * MAX_VALUES:
        _check_limits(text)


def _check_limits(text: bytes) -> None:
    depth, values = _measure(np.frombuffer(text, np.uint8))
    if depth > MAX_DEPTH:
        raise InputError(f"The body nests {depth:,} levels deep, and the limit is {MAX_DEPTH}.")
    check_values(values, "The body")


@jit(nogil=True)
def _measure(text: np.ndarray) -> tuple[int, int]:
    """Return the deepest nesting and the number of values, without parsing the text.

    The limits are checked first because, as Python objects, values take up to 20 times their bytes.
    """
    at = depth = deepest = commas = 0
    while at < len(text):
        byte = text[at]
        if byte == ord('"'):
            at += 1
            while at < len(text) and text[at] != ord('"'):
                at += 2 if text[at] == ord("\\") else 1
        elif byte == ord(","):
            commas += 1
        elif byte | 32 == ord("{"):  # or [
            depth += 1
            deepest, commas = max(deepest, depth), commas + (depth > 5)  # no row nests this deeply
        elif byte | 32 == ord("}"):
            depth -= 1
        at += 1
    return deepest, commas + 1
