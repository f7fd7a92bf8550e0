"""Checking a request's values in one compiled pass, which costs far less than an array for each column.

The values arrive as MessagePack, the quickest way out of Python objects of mixed types. The pass takes only
those that need no decision. A column with any other is marked odd, and goes to its role's own function.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrflow.data.storage.hashing import text_buffers
from ctrflow.data.types.bag import MAX_BAG_LENGTH
from ctrflow.data.types.id import has_only_plain_ids, may_be_respelt, special_words
from ctrflow.data.types.number import MAX_MAGNITUDE, numeric_nulls
from ctrflow.data.values.columns import Column
from ctrflow.jit import jit
from ctrflow.pointers import pointer

_NUMBER, _ID, _BAG = range(3)  # kinds of columns
_ODD, _NULL, _WHOLE, _SIGNED, _NEGATIVE, _FLOAT, _TEXT, _LIST = range(8)  # kinds of values
_EXACT = 1e15  # a whole float under this is the id that the integer is


class Unpacked(NamedTuple):
    """Checked values, by column and row. Only the first `counts[column]` rows of a column are filled."""

    counts: np.ndarray
    nulls: np.ndarray  # of each column: its nulls or empty bags. -1 if it is odd, and so not filled
    numbers: np.ndarray  # NaN for a null
    spans: np.ndarray  # [columns, rows, 2]: of an id in `text`, and empty for a null; of a bag in `items`
    items: np.ndarray  # [ids, 2]: spans in `text`
    text: np.ndarray
    vectors: Sequence[pa.Array] = ()  # the checked cells of each vector column, which the pass only counts


class Unpacker:
    def __init__(self, columns: Sequence[Column]) -> None:
        kinds = {"categorical": _ID, "multi_hot": _BAG}
        self._columns = np.array(
            [
                (kinds.get(c.role, _NUMBER), c.codes or 0, ord(c.separator) if _is_byte(c.separator) else -1)
                for c in columns
            ]
        )
        words = sorted({word.encode() for column in columns for word in special_words(column) if word})
        self._words = text_buffers(pa.array([word.decode() for word in words], pa.string()))
        self._openings = np.zeros(256, np.int64)  # the longest word that starts with each byte
        np.maximum.at(self._openings, [word[0] for word in words], [len(word) for word in words])
        self._null_numbers = np.array(list({n for c in columns for n in numeric_nulls(c.nulls)}), np.float64)

    def unpack(self, pieces: Sequence[bytes], is_checked: np.ndarray, rows: int) -> Unpacked:
        """Each piece is a list of at most `rows` values, or is empty for a column that is known to be odd."""
        sizes = np.fromiter(map(len, pieces), np.int64, len(pieces))
        rules = (self._columns, is_checked, *self._words, self._openings, self._null_numbers)
        return Unpacked(*_unpack(np.frombuffer(b"".join(pieces), np.uint8), sizes, rows, *rules))


def _is_byte(separator: str) -> bool:
    return len(separator) == 1 and separator.isascii()


def _tags() -> np.ndarray:
    """For each first byte of a value: its kind, the bytes of its number or length, or that number itself."""
    tags = np.zeros((256, 3), np.int64)
    for first, count, kind in ((0, 128, _WHOLE), (0x90, 16, _LIST), (0xA0, 32, _TEXT)):
        tags[first : first + count] = [(kind, 0, number) for number in range(count)]
    tags[0xE0:] = [(_NEGATIVE, 0, magnitude) for magnitude in range(32, 0, -1)]
    for first, kind, sizes in (
        (0xC0, _NULL, [0]),
        (0xC4, _TEXT, [1, 2, 4]),
        (0xCB, _FLOAT, [8]),
        (0xCC, _WHOLE, [1, 2, 4, 8]),
        (0xD0, _SIGNED, [1, 2, 4, 8]),
        (0xD9, _TEXT, [1, 2, 4]),
        (0xDC, _LIST, [2, 4]),
    ):
        tags[first : first + len(sizes)] = [(kind, size, 0) for size in sizes]
    return tags


_TAGS = _tags()


@jit(inline="always")
def _value(packed: np.ndarray, at: int) -> tuple[int, np.uint64, int]:
    """Its kind; its magnitude, bits or length; and the place after those."""
    tag = packed[at]
    kind, size, number = _TAGS[tag, 0], _TAGS[tag, 1], np.uint64(_TAGS[tag, 2])
    for byte in range(size):
        number = number << np.uint64(8) | np.uint64(packed[at + 1 + byte])
    if kind == _SIGNED:
        spare = 64 - 8 * size
        signed = np.int64(number) << spare >> spare
        kind, number = (_NEGATIVE, np.uint64(-signed)) if signed < 0 else (_WHOLE, number)
    return kind, number, at + 1 + size


@jit
def _unpack(
    joined: np.ndarray,
    sizes: np.ndarray,
    rows: int,
    columns: np.ndarray,
    is_checked: np.ndarray,
    words: np.ndarray,
    word_offsets: np.ndarray,
    openings: np.ndarray,
    null_numbers: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """One function, since Numba counts references to every array that it passes to another.

    Bytes go through pointers, since an array's test for a negative index costs more than the work on a byte.
    """
    counts, nulls = np.zeros(len(columns), np.int64), np.zeros(len(columns), np.int64)
    numbers, spans = np.empty((len(columns), rows)), np.empty((len(columns), rows, 2), np.int64)
    items = np.empty((sizes[columns[:, 0] == _BAG].sum() + 1, 2), np.int64)
    texts = np.empty(3 * len(joined), np.uint8)  # a number has at most three characters for each byte
    packed = pointer(np.int64(joined.ctypes.data), np.uint8)
    text = pointer(np.int64(texts.ctypes.data), np.uint8)
    next_column = item = end = 0
    for column in range(len(columns)):
        role, codes, separator = columns[column, 0], columns[column, 1], columns[column, 2]
        at, next_column, checks = next_column, next_column + sizes[column], not is_checked[column]
        is_odd = at == next_column
        if not is_odd:
            _, length, at = _value(packed, at)
            counts[column] = length
        for row in range(counts[column]):
            kind, number, after = _value(packed, at)
            if role == _NUMBER:
                value, at = np.nan, after
                if kind == _FLOAT:
                    value = float(np.uint64(number).view(np.float64))
                elif kind in (_WHOLE, _NEGATIVE):
                    value = float(number) if kind == _WHOLE else -float(number)
                is_odd = kind in (_ODD, _TEXT, _LIST) or abs(value) > MAX_MAGNITUDE
                for null in range(len(null_numbers) if checks else 0):
                    is_odd |= value == null_numbers[null]
                numbers[column, row] = value
                nulls[column] += value != value
                if is_odd:
                    break
                continue

            # An id is read as a bag of at most one.
            values, is_split, first = 1, role == _BAG and kind == _TEXT, item
            if role == _BAG and kind == _LIST:
                values, at = int(np.int64(number)), after
            elif is_split and number:  # it may be a printed list
                opening = packed[after]
                is_odd = separator < 0 or opening <= 32 or opening in (ord("["), ord("{"), ord("("))
            pieces = 0
            for _ in range(values):
                kind, number, at = _value(packed, at)
                start = end
                if kind == _FLOAT:
                    value = float(np.uint64(number).view(np.float64))
                    kind = _NULL if value != value else _ODD
                    if abs(value) < _EXACT and value == np.floor(value):
                        kind, number = _NEGATIVE if value < 0 else _WHOLE, np.uint64(abs(value))
                if kind == _TEXT:
                    for _ in range(np.int64(number)):
                        text[end] = packed[at]
                        end, at = end + 1, at + 1
                elif kind in (_WHOLE, _NEGATIVE):
                    text[end] = ord("-")
                    end, rest = end + 1 + (kind == _NEGATIVE), number
                    while rest >= np.uint64(10):
                        end, rest = end + 1, rest // np.uint64(10)
                    for place in range(end - 1, start - 1 + (kind == _NEGATIVE), -1):
                        text[place], number = np.uint64(48) + number % np.uint64(10), number // np.uint64(10)
                elif kind != _NULL:
                    is_odd = True
                    break
                if is_split and end > start and end - start <= openings[text[start]]:
                    is_odd |= _is_word(text, start, end, words, word_offsets)
                is_plain = kind != _TEXT or (is_split and has_only_plain_ids(text, start, end, separator))
                while start <= end:
                    stop = start if is_split else end
                    while stop < end and text[stop] != separator:
                        stop += 1
                    if stop > start:
                        items[item, 0], items[item, 1] = start, stop
                        item += role == _BAG
                        if checks:
                            is_odd |= not is_plain and may_be_respelt(text, start, stop)
                            if stop - start <= openings[text[start]]:
                                is_odd |= _is_word(text, start, stop, words, word_offsets)
                            if codes:
                                is_odd |= not 0 <= code_of(text, start, stop) < codes
                    spans[column, row, 0], spans[column, row, 1] = start, stop
                    start, pieces = stop + 1, pieces + 1
            if role == _BAG:
                spans[column, row, 0], spans[column, row, 1] = first, item
            nulls[column] += spans[column, row, 0] == spans[column, row, 1]
            is_odd |= pieces > MAX_BAG_LENGTH
            if is_odd:
                break
        if is_odd:
            nulls[column] = -1
    return counts, nulls, numbers, spans, items, texts


@jit(inline="always")
def _is_word(text: np.ndarray, start: int, stop: int, words: np.ndarray, offsets: np.ndarray) -> bool:
    found = False
    for word in range(len(offsets) - 1):
        if offsets[word + 1] - offsets[word] == stop - start:
            same = 0
            while start + same < stop and words[offsets[word] + same] == text[start + same]:
                same += 1
            found |= start + same == stop
    return found


@jit(inline="always")
def code_of(text: np.ndarray, start: int, stop: int) -> int:
    """The number that this text spells in the one way that a code may be spelt, or else below 0."""
    code = -1 if stop - start > 10 or (stop - start > 1 and text[start] == ord("0")) else 0
    for at in range(start, min(stop, start + 10)):
        digit = int(np.int64(text[at])) - ord("0")
        code = 10 * code + digit if code >= 0 and 0 <= digit <= 9 else -1
    return code
