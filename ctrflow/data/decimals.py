"""Decimal commas and thousands separators in a delimited file, rewritten as plain numbers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.cells import is_text, single_values
from ctrflow.data.locations import DataFile
from ctrflow.errors import InputError, quote

_GAP = r"[ '\x{a0}\x{202f}\x{2019}]"


def _number(mark: str, group: str) -> str:
    return rf"^[+-]?(\d*|[1-9]\d{{0,2}}((\{group}|{_GAP})\d{{3}})+)(\{mark}\d+)?([eE][+-]?\d+)?$"


_READS_WITH = {".": _number(".", ","), ",": _number(",", ".")}


class Decimals:
    """Only 1,234 and 1.234 can be read in two ways. For those, the column's other values decide; then
    `data.decimal`; then the file's other columns. Failing all, a point marks decimals, except in a file
    that separates its cells by semicolons.
    """

    def __init__(self, file: DataFile, separator: str, setting: str | None) -> None:
        self._file, self._separator, self._setting = file, separator, setting
        self._seen: dict[str, set[str]] = {}  # the marks that each column has shown for sure
        self._used: dict[str, str] = {}

    def could_matter(self, block: bytes) -> bool:
        if self._separator == ",":
            return b'"' in block
        return self._separator == ";" or self._setting == "," or b"," in block

    def rewrite(self, cells: dict[str, pa.Array], numbers: np.ndarray) -> dict[str, pa.Array]:
        """`cells` are numeric columns, and `numbers` their rows, or 0 where that is not known."""
        readings = {}
        for name, raw in cells.items():
            if is_text(text := single_values(raw)) and pc.match_substring_regex(text, "[.,]").true_count:
                text = pc.utf8_trim_whitespace(text)
                point, comma = (pc.match_substring_regex(text, _READS_WITH[mark]) for mark in ".,")
                sure = {".": pc.and_not(point, comma), ",": pc.and_not(comma, point)}
                either = pc.and_(pc.and_(point, comma), pc.match_substring_regex(text, "[.,]"))
                self._seen.setdefault(name, set()).update(mark for mark in sure if sure[mark].true_count)
                readings[name] = text, sure, either
        for name, (text, sure, either) in readings.items():
            if either.true_count:
                mark = self._decide(name, text.filter(either), int(numbers[pc.index(either, True).as_py()]))
                sure[mark] = pc.or_(sure[mark], either)
            elif name in self._used and self._seen[name] - {self._used[name]} and not self._setting:
                other = sure["," if self._used[name] == "." else "."]
                self._refuse(name, text.filter(other), int(numbers[pc.index(other, True).as_py()]))
            with_comma = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
            with_point = pc.replace_substring(text, ",", "")
            cells[name] = pc.if_else(sure[","], with_comma, pc.if_else(sure["."], with_point, text))
        return cells

    def rewrite_ids(self, raw: pa.Array) -> pa.Array:
        """An id that a null turned into 7.0 is written 7,0 by a program that uses decimal commas."""
        return pc.replace_substring_regex(raw, r"^\s*(-?\d+),0\s*$", r"\1")

    def _decide(self, name: str, values: pa.Array, row: int) -> str:
        only_points = not pc.match_substring(values, ",").true_count
        setting = None if self._separator == "," and only_points else self._setting
        default = {"."} if only_points and self._separator != ";" else set()
        others = set().union(*self._seen.values()) if self._separator != "," or not only_points else set()
        for marks in (self._seen[name], {setting} if setting else set(), others or default):
            if len(marks) == 1 and self._used.setdefault(name, next(iter(marks))) in marks:
                return self._used[name]
            if len(marks) == 1:
                break
        return self._refuse(name, values, row)

    def _refuse(self, name: str, values: pa.Array, row: int) -> str:
        where = f"{self._file}, row {row}" if row else self._file
        raise InputError(
            f"{where}, column {name}: with {quote(values[0].as_py())}, it is not clear whether "
            'a point or a comma marks decimals. Set data.decimal to "." or ",".'
        )
