"""Checking a request's values in one compiled pass, which costs far less than an array for each column.

The values arrive as MessagePack, which is the quickest way out of Python objects of mixed types. The pass
takes only plain values, which need no conversion and cannot be errors. A column with any other value needs
the fallback: the caller reads that column with its column type, and runs the pass again.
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
from ctrflow.data.values.packed_list import PackedList
from ctrflow.jit import jit
from ctrflow.pointers import pointer

_NUMBER, _ID, _BAG = range(3)  # kinds of columns
_UNSUPPORTED, _NULL, _WHOLE, _SIGNED, _NEGATIVE, _FLOAT, _TEXT, _LIST = range(8)  # kinds of values
_EXACT = 1e15  # a whole float under this limit is the same id as the integer that it equals


class Unpacked(NamedTuple):
    """A request's checked values, in flat arrays that are indexed by column and row.

    Only the first `counts[column]` rows of a column are filled. A column of numbers fills `numbers`, and a
    column of ids or bags fills `spans`. A span is a start and a stop. An id's span is in `text`, and is empty
    for a null. A bag's span is in `items`.
    """

    counts: np.ndarray  # [columns] int64: the request's rows, or 1 for a value that all rows share
    nulls: np.ndarray  # [columns] int64: how many nulls or empty bags, or -1 if it needs the fallback
    numbers: np.ndarray  # [columns, rows] float64, with NaN for a null
    spans: np.ndarray  # [columns, rows, 2] int64
    items: np.ndarray  # [ids, 2] int64: the span in `text` of each id of each bag
    text: np.ndarray  # uint8: the UTF-8 bytes of all ids
    vectors: Sequence[pa.Array] = ()  # the checked cells of each vector column, which the pass only counts


class Unpacker:
    """Runs the compiled pass for these columns, whose options it holds as arrays."""

    def __init__(self, columns: Sequence[Column]) -> None:
        kinds = {"categorical": _ID, "multi_hot": _BAG}
        # [columns, 3]: each column's kind, its number of codes or 0, and its separator's byte or -1.
        self._columns = np.array(
            [
                (kinds.get(c.role, _NUMBER), c.codes or 0, ord(c.separator) if _is_byte(c.separator) else -1)
                for c in columns
            ]
        )
        words = sorted({word.encode() for column in columns for word in special_words(column) if word})
        self._words = text_buffers(pa.array([word.decode() for word in words], pa.string()))
        # [columns, 256]: the length of each column's longest special word, by the word's first byte.
        self._longest_words = np.zeros((len(columns), 256), np.int32)
        for longest, column in zip(self._longest_words, columns, strict=True):
            for word in map(str.encode, filter(None, special_words(column))):
                longest[word[0]] = max(longest[word[0]], len(word))
        null_numbers = {n for c in columns if c.role not in kinds for n in numeric_nulls(c.nulls)}
        self._null_numbers = np.array(list(null_numbers), np.float64)

    def unpack(self, pieces: Sequence[bytes], is_checked: np.ndarray, rows: int) -> Unpacked:
        """Checks a request of `rows` rows. `pieces` has a MessagePack list for each column.

        A list has at most `rows` values. Empty bytes stand for a column that is known to need the fallback.
        `is_checked` [columns] bool marks the columns whose values have been read by their type already.
        """
        sizes = np.fromiter(map(len, pieces), np.int64, len(pieces))
        rules = (self._columns, is_checked, *self._words, self._longest_words, self._null_numbers)
        return Unpacked(*_unpack(np.frombuffer(b"".join(pieces), np.uint8), sizes, rows, *rules))


def unpack_vectors(cells: PackedList, length: int) -> pa.Array | None:
    """Returns a column of vectors in its checked form, or None if it needs the fallback.

    Each plain vector is null, or a list of `length` numbers within MAX_MAGNITUDE.
    """
    matrix, is_null = np.zeros((len(cells), length), np.float32), np.zeros(len(cells), bool)
    if not _unpack_vectors(np.frombuffer(cells.data, np.uint8), matrix, is_null):
        return None
    mask = pa.array(is_null) if is_null.any() else None
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), length, mask=mask)


def _is_byte(separator: str) -> bool:
    return len(separator) == 1 and separator.isascii()


def _tags() -> np.ndarray:
    """Returns MessagePack's first bytes as a [256, 3] table.

    A row has the value's kind, how many further bytes hold its number or length, and that number or length
    itself if the first byte holds it.
    """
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
    """Reads the header of the MessagePack value that starts at `packed[at]`.

    Returns the value's kind, a number, and the position after the header. The number is an integer's
    magnitude, a float's bits, or the length of a text or a list.
    """
    tag = packed[at]
    kind, size, number = _TAGS[tag, 0], _TAGS[tag, 1], np.uint64(_TAGS[tag, 2])
    for byte in range(size):
        number = number << np.uint64(8) | np.uint64(packed[at + 1 + byte])
    if kind == _SIGNED:
        spare = 64 - 8 * size
        signed = np.int64(number) << spare >> spare
        kind, number = (_NEGATIVE, np.uint64(-signed)) if signed < 0 else (_WHOLE, number)
    return kind, number, at + 1 + size


@jit(inline="always")
def _as_float(kind: int, number: np.uint64) -> float:
    """Returns the number that `_value` has read, or NaN for a value of any other kind."""
    if kind == _FLOAT:
        return float(np.uint64(number).view(np.float64))
    return float(number) if kind == _WHOLE else -float(number) if kind == _NEGATIVE else np.nan


@jit
def _unpack(
    joined: np.ndarray,
    sizes: np.ndarray,
    rows: int,
    columns: np.ndarray,
    is_checked: np.ndarray,
    words: np.ndarray,
    word_offsets: np.ndarray,
    longest_words: np.ndarray,
    null_numbers: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Returns the arrays of `Unpacked`. `joined` has each column's MessagePack list, of `sizes` bytes each.

    `columns`, the special words, `longest_words` and `null_numbers` are the arrays of `Unpacker`. Word n is
    `words[word_offsets[n] : word_offsets[n + 1]]`.

    This is one long function, since Numba counts references to every array that one function passes to
    another. Bytes are read through pointers, since an array's test for a negative index costs more than the
    work on a byte.
    """
    counts, nulls = np.zeros(len(columns), np.int64), np.zeros(len(columns), np.int64)
    numbers, spans = np.empty((len(columns), rows)), np.empty((len(columns), rows, 2), np.int64)
    items = np.empty((sizes[columns[:, 0] == _BAG].sum() + 1, 2), np.int64)
    texts = np.empty(3 * len(joined), np.uint8)  # a number has at most three characters for each byte
    packed = pointer(np.int64(joined.ctypes.data), np.uint8)
    text = pointer(np.int64(texts.ctypes.data), np.uint8)
    next_column = item = end = 0  # positions in `packed`, in `items` and in `text`
    for column in range(len(columns)):
        role, codes, separator = columns[column, 0], columns[column, 1], columns[column, 2]
        at = next_column
        next_column += sizes[column]
        checks = not is_checked[column]
        needs_fallback = at == next_column
        if not needs_fallback:
            _, length, at = _value(packed, at)
            counts[column] = length
        for row in range(counts[column]):
            kind, number, after = _value(packed, at)
            if role == _NUMBER:
                value, at = _as_float(kind, number), after
                needs_fallback = kind in (_UNSUPPORTED, _TEXT, _LIST) or abs(value) > MAX_MAGNITUDE
                for null in range(len(null_numbers) if checks else 0):
                    needs_fallback |= value == null_numbers[null]
                numbers[column, row] = value
                nulls[column] += value != value
                if needs_fallback:
                    break
                continue

            # An id is read as a bag of at most one.
            values, first = 1, item
            is_split = role == _BAG and kind == _TEXT  # a bag that is written as a|b|c
            if role == _BAG and kind == _LIST:
                values, at = int(np.int64(number)), after
            elif is_split and number:  # the text may be a printed list
                opening = packed[after]
                needs_fallback = separator < 0 or opening <= 32 or opening in (ord("["), ord("{"), ord("("))
            pieces = 0
            for _ in range(values):
                kind, number, at = _value(packed, at)
                start = end
                if kind == _FLOAT:
                    value = float(np.uint64(number).view(np.float64))
                    kind = _NULL if value != value else _UNSUPPORTED
                    if abs(value) < _EXACT and value == np.floor(value):
                        kind, number = _NEGATIVE if value < 0 else _WHOLE, np.uint64(abs(value))
                if kind == _TEXT:
                    for _ in range(np.int64(number)):
                        text[end] = packed[at]
                        end, at = end + 1, at + 1
                elif kind in (_WHOLE, _NEGATIVE):  # count the digits, and then write them backwards
                    text[end] = ord("-")
                    end, rest = end + 1 + (kind == _NEGATIVE), number
                    while rest >= np.uint64(10):
                        end, rest = end + 1, rest // np.uint64(10)
                    for place in range(end - 1, start - 1 + (kind == _NEGATIVE), -1):
                        text[place] = np.uint64(48) + number % np.uint64(10)
                        number //= np.uint64(10)
                elif kind != _NULL:
                    needs_fallback = True
                    break
                if is_split and end > start and end - start <= longest_words[column, text[start]]:
                    needs_fallback |= _is_word(text, start, end, words, word_offsets)
                is_plain = kind != _TEXT or (is_split and has_only_plain_ids(text, start, end, separator))
                while start <= end:  # once for each id in the value's text
                    stop = start if is_split else end
                    while stop < end and text[stop] != separator:
                        stop += 1
                    if stop > start:
                        items[item, 0], items[item, 1] = start, stop
                        item += role == _BAG
                        if checks:
                            needs_fallback |= not is_plain and may_be_respelt(text, start, stop)
                            if stop - start <= longest_words[column, text[start]]:
                                needs_fallback |= _is_word(text, start, stop, words, word_offsets)
                            if codes:
                                needs_fallback |= not 0 <= code_of(text, start, stop) < codes
                    spans[column, row, 0], spans[column, row, 1] = start, stop
                    start, pieces = stop + 1, pieces + 1
            if role == _BAG:
                spans[column, row, 0], spans[column, row, 1] = first, item
            nulls[column] += spans[column, row, 0] == spans[column, row, 1]
            needs_fallback |= pieces > MAX_BAG_LENGTH
            if needs_fallback:
                break
        if needs_fallback:
            nulls[column] = -1
    return counts, nulls, numbers, spans, items, texts


@jit
def _unpack_vectors(data: np.ndarray, matrix: np.ndarray, is_null: np.ndarray) -> bool:
    """Fills `matrix` [rows, length] and `is_null` [rows], and returns whether every vector is plain."""
    packed = pointer(np.int64(data.ctypes.data), np.uint8)
    _, _, at = _value(packed, 0)
    for row in range(len(matrix)):
        kind, length, at = _value(packed, at)
        is_null[row] = kind == _NULL
        if kind != _NULL and (kind != _LIST or length != matrix.shape[1]):
            return False
        for place in range(np.int64(length)):
            kind, number, at = _value(packed, at)
            value = _as_float(kind, number)
            if not abs(value) <= MAX_MAGNITUDE:
                return False
            matrix[row, place] = value
    return True


@jit(inline="always")
def _is_word(text: np.ndarray, start: int, stop: int, words: np.ndarray, offsets: np.ndarray) -> bool:
    """Returns whether `text[start:stop]` is a special word.

    Word n is `words[offsets[n] : offsets[n + 1]]`.
    """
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
    """Returns the code that the bytes `text[start:stop]` spell, or -1.

    A code is spelt as at most ten digits, with no sign and no leading zero.
    """
    code = -1 if stop - start > 10 or (stop - start > 1 and text[start] == ord("0")) else 0
    for at in range(start, min(stop, start + 10)):
        digit = int(np.int64(text[at])) - ord("0")
        code = 10 * code + digit if code >= 0 and 0 <= digit <= 9 else -1
    return code
