"""Rewriting a delimited file's quotes as RFC 4180 has them, which is the way that Arrow reads.

Left to itself, Arrow takes a quote that is never closed for the start of a long cell, and loses the rows
after it. It also misreads Spark's `\\"`, and the title `"Nimbus" Deluxe` in a file that quotes nothing.
"""

import re
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from ctrflow.config.data import Quoting
from ctrflow.data.readers.text import MAX_ROW_BYTES, joined
from ctrflow.errors import InputError, Remedy

MAX_ROW_LINES = 1000
_SET_IT = Remedy.with_keys("Set {quoting} to double, backslash or none.")


class Quotes:
    """One file's quoting: the `setting`, or else what its lines show. `separator` is a single byte."""

    def __init__(self, file: str, separator: str, width: int, setting: Quoting | None, header: str) -> None:
        self.style, self._setting, self._file = setting or "double", setting, file
        self._separator, self._width = separator, width
        # Programs that write commas or semicolons always quote the cells that need it.
        self._may_be_unquoted = separator not in ",;" and not header.startswith('"')
        # Two pieces of the patterns below: the separator, and any spaces around a quoted cell.
        self._s, self._pad = s, pad = re.escape(separator), " *" * (separator != " ")
        self._signs = {  # what a line may show of the file's quoting
            "quoted": rf'(^|{s}){pad}"',  # a cell starts with a quote
            "needed": rf'(^|{s}){pad}"[^"]*({s}|"")([^"]|"")*"{pad}[{s}\n]',  # it has a separator or a quote
            "escaped": rf'\\"([^"{s}\n]|"[{s}\n])',  # a backslash escapes a quote
            "stray": rf'[^"\\ {s}]{pad}"{pad}[^" {s}\n]',  # a lone quote stands in the middle of a cell
        }
        self._lines_with, self._has_backslashes = Counter[str](), False

    def standardise(self, lines: pa.Array, is_last: bool) -> tuple[pa.Array, list[int], pa.Array]:
        """Returns a batch's rows, which of them leave a quote open, and the lines to put before the next."""
        if b'"' not in (data := joined(lines).to_pybytes()):
            return lines, [], lines[:0]
        cell = f'("([^"]|"")*"|[^"{self._s}]*)'
        is_standard = not pc.match_substring_regex(lines, f"^{cell}({self._s}{cell})*\n?$").false_count
        if not self._setting and not (is_standard and self._lines_with["quoted"]):
            self._learn(lines)
        self._has_backslashes |= b"\\\\" in data
        if self.style == "none" or (self.style == "double" and is_standard):
            return lines, [], lines[:0]
        rows, unclosed, rest = self._rewrite(data.decode(), is_last)
        return pa.array(rows, pa.string()), unclosed, lines[len(lines) - rest.count("\n") :]

    def _learn(self, lines: pa.Array) -> None:
        """Sets `style` from all the lines so far. Raises InputError if that would change earlier rows."""
        counts, before, had_quoted_cells = self._lines_with, self.style, self._lines_with["quoted"]
        for name, sign in self._signs.items():
            counts[name] += pc.match_substring_regex(lines, sign).true_count
        # A few stray quotes among many quoted cells are typing errors, and do not show an unquoted file.
        tolerated_strays = max(10 * counts["needed"], counts["quoted"] / 10, counts["escaped"])
        if self._may_be_unquoted and counts["stray"] > tolerated_strays:
            self.style = "none"
        else:
            self.style = "backslash" if counts["escaped"] > counts["stray"] else "double"
        is_too_late = had_quoted_cells and (self._has_backslashes or "none" in (before, self.style))
        if self.style != before and is_too_late:
            raise InputError(f"{self._file} seems to quote its later rows unlike its first ones.", _SET_IT)

    def _rewrite(self, text: str, is_last: bool) -> tuple[list[str], list[int], str]:
        """Does the work of `standardise` row by row, for a batch that is not RFC 4180 already."""
        s, pad = self._s, self._pad
        inside = r'(?:[^"\\]|\\[\s\S])*+' if self.style == "backslash" else '(?:[^"]|"")*+'
        # Group 1 is the inside of a quoted cell. Group 2 is any other cell, such as `"Nimbus" Deluxe`.
        cell = rf'(?>{pad}"({inside})"{pad}(?=[{s}\n])|((?:(?!{pad}")|{pad}"[^"{s}\n]*+"(?!"))[^{s}\n]*+))'
        cells, row = re.compile(rf"{cell}[{s}\n]"), re.compile(rf"{cell}(?:{s}{cell})*\n")
        rows, unclosed, start = list[str](), list[int](), 0
        while start < len(text):
            line = text[start : text.index("\n", start) + 1]
            if '"' not in line:
                rows.append(line)
            elif (match := row.match(text, start)) and self._is_one_row(match[0]):
                line = match[0]
                values = (bare or self._unescaped(quoted) for quoted, bare in cells.findall(line))
                quoted_cells = ('"' + value.replace('"', '""') + '"' for value in values)
                rows.append(self._separator.join(quoted_cells) + "\n")
            elif match or is_last or len(text) - start > MAX_ROW_BYTES:
                unclosed.append(len(rows))
                rows.append(line)
            else:
                break  # the next batch may close the quote
            start += len(line)
        return rows, unclosed, text[start:]

    def _unescaped(self, inside: str) -> str:
        return re.sub(r'\\(["\\])', r"\1", inside) if self.style == "backslash" else inside.replace('""', '"')

    def _is_one_row(self, text: str) -> bool:
        """Returns whether lines are one row, and not several rows that lie between two stray quotes."""
        lines = text.split("\n")[:-1]
        # TSV is often written without quoting, so there a line of the full width is a row by itself.
        are_rows = self._separator == "\t" and all(line.count("\t") == self._width - 1 for line in lines)
        return len(lines) == 1 or (len(lines) <= MAX_ROW_LINES and not are_rows)
