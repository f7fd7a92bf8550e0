"""Rewriting a delimited file's decimal commas and thousands separators as plain numbers."""

from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.data.readers.text import joined
from ctrflow.data.sources.data_file import DataFile
from ctrflow.data.types.number import GAPS
from ctrflow.data.values.cells import is_text, single_values
from ctrflow.errors import InputError, Remedy, quote

# One value that shows its mark decides for at most this many that do not, so that a slip decides nothing.
DOUBTS_PER_PROOF = 10


def _number(mark: str, group: str) -> str:
    return rf"^[+-]?(\d*|[1-9]\d{{0,2}}((\{group}|{GAPS})\d{{3}})+)(\{mark}\d+)?([eE][+-]?\d+)?$"


_READS_WITH = {".": _number(".", ","), ",": _number(",", ".")}


def _holds(cells: pa.Array, mark: bytes) -> bool:
    return mark in joined(cells).to_pybytes()


class Decimals:
    """Finds one file's decimal mark as its batches are read. `setting` is `data.decimal`.

    Only numbers like 1,234 and 1.234 can be read in two ways. For those, the setting decides, or else the
    column's other values, or else the file's. Without any sign of commas, a point marks decimals, except in a
    file that separates its cells by semicolons.
    """

    def __init__(self, file: DataFile, separator: str, setting: str | None) -> None:
        self._file, self._separator, self._setting = file, separator, setting
        self._proofs: defaultdict[str, Counter[str]] = defaultdict(Counter)  # of each mark, by column
        self._used: dict[str, str] = {}

    def rewrite_batch(
        self, cells: dict[str, pa.Array], ids: dict[str, pa.Array], numbers: np.ndarray
    ) -> dict[str, pa.Array]:
        """Returns those of a batch's numeric `cells`, and of its columns of `ids`, that need rewriting."""
        saw_commas = any(proofs[","] for proofs in self._proofs.values())
        expects_commas = saw_commas or self._separator == ";" or self._setting == ","
        if not (expects_commas or any(_holds(column, b",") for column in cells.values())):
            self._used |= {n: "." for n in cells.keys() - self._used.keys() if _holds(cells[n], b".")}
            return {}
        changed = self.rewrite(cells, numbers)
        comma_leads = [proofs[","] - proofs["."] for proofs in self._proofs.values()]  # in each column
        has_points = self._setting == "." or min(comma_leads, default=0) < 0
        has_commas = self._setting == "," or max(comma_leads, default=0) > 0
        if has_commas or (self._separator == ";" and not has_points):
            # A null turns a column of whole ids into floats, which such a program writes as 7,0.
            for name, raw in ids.items():
                is_whole = pc.match_substring_regex(raw, r"^\s*(-?\d+,0)?\s*$")
                if is_whole.true_count == len(raw):
                    changed[name] = pc.replace_substring(raw, ",0", "")
        return changed

    def rewrite(self, cells: dict[str, pa.Array], numbers: np.ndarray) -> dict[str, pa.Array]:
        """Returns `cells` with plain numbers. `numbers` are the row numbers for messages, or 0 if unknown."""
        readings = {}
        for name, raw in cells.items():
            if is_text(text := single_values(raw)) and pc.match_substring_regex(text, "[.,]").true_count:
                text = pc.utf8_trim_whitespace(text)
                point, comma = (pc.match_substring_regex(text, _READS_WITH[mark]) for mark in ".,")
                sure = {".": pc.and_not(point, comma), ",": pc.and_not(comma, point)}
                either = pc.and_(pc.and_(point, comma), pc.match_substring_regex(text, "[.,]"))
                self._proofs[name].update({mark: sure[mark].true_count for mark in sure})
                readings[name] = text, sure, either
        for name, (text, sure, either) in readings.items():
            if either.true_count:
                if not (mark := self._decide(name, text.filter(either))):
                    raise self._unclear(name, text, either, numbers)
                sure[mark] = pc.or_(sure[mark], either)
            elif not self._setting and self._used.get(name) == "." and sure[","].true_count:
                raise self._unclear(name, text, sure[","], numbers)
            plain = pc.if_else(sure["."], pc.replace_substring(text, ",", ""), text)
            if self._setting != ".":  # under which 1,5 is no number
                with_comma = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
                plain = pc.if_else(sure[","], with_comma, plain)
            cells = cells | {name: plain}
        return cells

    def _decide(self, name: str, doubts: pa.Array) -> str | None:
        """Returns the decimal mark for a column's values that read both ways, or None if it is unclear."""
        only_points, proofs = not pc.match_substring(doubts, ",").true_count, self._proofs[name]
        if self._setting:
            return None if self._setting == "," and proofs["."] else self._setting
        if not proofs.total() and not (only_points and self._separator == ","):
            proofs = sum(self._proofs.values(), Counter())
        if only_points and not proofs[","] and (proofs["."] or self._separator != ";"):
            mark = "."
        elif len(shown := list(+proofs)) == 1 and proofs.total() * DOUBTS_PER_PROOF >= len(doubts):
            mark = shown[0]
        else:
            return None
        return mark if self._used.setdefault(name, mark) == mark else None

    def _unclear(self, name: str, text: pa.Array, where: pa.Array, numbers: np.ndarray) -> InputError:
        position = pc.index(where, True).as_py()
        remedy = Remedy.with_keys('Set {decimal} to "." or ",".')
        if self._setting:
            remedy = Remedy.with_keys('Other values here have a decimal point, but {decimal} is ",".')
        value = quote(text[position].as_py())
        cause = f"with {value}, it is not clear whether a point or a comma marks decimals."
        return InputError(cause, remedy).at(str(self._file), int(numbers[position]) or None, name)
