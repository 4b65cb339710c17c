"""The reader of text tables, as programs and spreadsheets save them.

Only lines above the first row of numbers can be a title or a header. From there on every cell
must be a number, so that no row is lost silently.
"""

import json
import re
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays.cells import (
    WHITESPACE,
    counts_from,
    find_separator,
    is_number,
    parse_number,
    split,
)
from unrolled_vamp.io.arrays.variables import check_size

MAX_TEXT_BYTES = 2**30
INDEX_NAMES = {"", "index", "unnamed: 0"}

_MISSING = r"#?n/a|na|null|none|#[a-z/0]+[!?]"
_COMMENT = re.compile(rf"\s*(?!{_MISSING})(#|%|```)", re.IGNORECASE)
_DAMAGED_NUMBER = re.compile(rf"[-+(\[]*\.?\d\S*|{_MISSING}", re.IGNORECASE)
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)
_INTEGER = re.compile(r"[-+]?\d+")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Line(NamedTuple):
    number: int
    text: str


def read_text(path: Path) -> np.ndarray:
    """Read a ``.csv``, ``.tsv`` or ``.txt`` file as a two-dimensional array."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the limit of 1 GiB for text. Save it as a .npy file.")
    with path.open("rb") as stream:
        encoding = json.detect_encoding(stream.read(4))
    with path.open(encoding=encoding, errors="replace") as stream:
        lines = [
            Line(number, text.rstrip("\n\x1a"))
            for number, text in enumerate(stream, 1)
            if text.strip(" \n\x1a") and not _COMMENT.match(text)
        ]
    return _Table(path, lines).values()


class _Table:
    """Finds the block of numbers among a file's titles, names, labels and empty margins."""

    def __init__(self, path: Path, lines: list[Line]) -> None:
        self.path = path
        self.separator = self._separator([line.text for line in lines])
        lengths = {line.number: len(split(line.text, self.separator)) for line in lines}
        self.lines = [line for line in lines if lengths[line.number]]
        self.empty = [line for line in lines if not lengths[line.number]]
        sample = [split(line.text, self.separator) for line in self.lines[-20:]]
        widths = Counter(len(row) for row in sample if any(map(is_number, row)))
        if not widths:
            raise InputError(f"{path} holds no rows of numbers.")
        self.width = max(widths, key=lambda width: (widths[width], width))
        self.first_column = min(next(i for i, c in enumerate(row) if c) for row in sample)
        self.labelled = self._has_labels(sample)
        self._drop_index(self._drop_header())

    def _cells(self, line: Line) -> list[str]:
        return split(line.text, self.separator)[self.first_column :]

    def _error(self, line: Line, problem: str, column: int | None = None) -> InputError:
        place = "" if column is None else f", column {self.first_column + column + 1}"
        return InputError(f"{self.path}, line {line.number}{place}: {problem}")

    def _separator(self, texts: list[str]) -> str:
        separator = find_separator(texts[-20:])
        rows = [text.strip() for text in texts if not re.search(r"[^\W\deE]", text)]
        if separator != "," or not all(re.fullmatch(r"-?\d+(,\d+([eE].*)?)?", r) for r in rows):
            return separator
        # "3,25" is two whole numbers or one decimal.
        if any(re.match(r"-0,|.*,0\d|.*[eE]|-?\d,\d{7}", row) for row in rows):
            return WHITESPACE
        named = any("," in text for text in texts[: len(texts) - len(rows)])
        if not named and any(re.fullmatch(r"-?\d\d?,\d{3,}", row) for row in rows):
            raise InputError(
                f"{self.path}: {rows[0]!r} may be two numbers, or one with a decimal comma. "
                "Add a header that names two columns, or write decimal points."
            )
        return separator

    def _has_labels(self, sample: list[list[str]]) -> bool:
        """Whether the first column holds the rows' names or dates."""
        rows = [row[self.first_column :] for row in sample if len(row) == self.width]
        firsts = [row[0] for row in rows if any(map(is_number, row))]
        label = re.compile(r"[^\W\d]|\d+[-/:]\d+[-/:]")
        return len(set(firsts)) > 1 and all(label.match(c) and not is_number(c) for c in firsts)

    def _drop_header(self) -> list[str]:
        """Drop the lines above the data, and return the columns' names if there are any."""
        names: list[str] = []
        columns = self.width - self.first_column
        for start, line in enumerate(self.lines):
            cells = self._cells(line)
            filled = [cell for cell in cells if cell]
            if not any(map(is_number, filled)):
                if len(cells) == columns and all(map(_DAMAGED_NUMBER.fullmatch, filled)):
                    break
            elif self._numbers_the_columns(line, cells, self.lines[start + 1 :]):
                return self._start_at(start + 1, cells)
            elif is_number(filled[0]) or not self._is_remark(cells, columns):
                break
            if not names and len(cells) >= columns - 1:
                names = cells
        return self._start_at(start, names)

    def _is_remark(self, cells: list[str], columns: int) -> bool:
        """Whether a line of words and numbers is a title or a note, and not a damaged row."""
        words = sum(not is_number(cell) for cell in cells if cell)
        return len(cells) < columns or 2 * words > len(cells) + self.labelled

    def _start_at(self, start: int, names: list[str]) -> list[str]:
        self.lines = self.lines[start:]
        return names

    def _numbers_the_columns(self, line: Line, cells: list[str], below: list[Line]) -> bool:
        """Whether a line of numbers is the header that pandas writes for unnamed columns."""
        if not below or not (counts_from(0, cells) or not is_number(cells[0])):
            return False
        rows = [self._cells(line) for line in below[:20]]
        if not is_number(cells[0]):
            indexed = self.labelled or (len(rows) > 1 and counts_from(0, [r[0] for r in rows]))
            numbered = counts_from(0, cells[1:]) and (len(cells) > 3 or not cells[0] or indexed)
            return len(cells) == len(rows[0]) and (numbered or (indexed and not cells[0]))
        if len(cells) != len(rows[0]):
            return False
        rest = [cell for row in rows for cell in row]
        if len(cells) < 3:  # as likely to be data, unless no other number is spelled as whole
            if any(map(_INTEGER.fullmatch, rest)):
                return False
            warnings.warn(f"{self.path}: line {line.number} was read as a header.", stacklevel=2)
            return True
        if rest[0] == str(len(cells)):
            return False
        if len(cells) >= 8 or set(rest) <= {"-1", "0", "1"}:
            return True
        if not any(map(_INTEGER.fullmatch, rest)):
            return True
        raise self._error(
            line,
            "0, 1, 2, … may be the columns' numbers or data. Delete the line if it is a header "
            "(in pandas: header=False); if it is data, write 0.0 for its first number.",
        )

    def _drop_index(self, names: list[str]) -> None:
        columns = self.width - self.first_column
        named_index = len(names) == columns > 1 and names[0].lower() in INDEX_NAMES
        if self.labelled or named_index:
            if _SUMMARY.fullmatch(self._cells(self.lines[-1])[0]):
                raise self._error(self.lines[-1], "this row sums up the others. Delete it.")
            self.first_column += 1
            if named_index and not self.labelled and len(names) > 2:
                self.first_column += names[1].lower() == "unnamed: 0"
        elif len(names) > columns and self.lines[0].text.rstrip(" ").endswith(self.separator):
            self.width = self.first_column + len(names)  # a named column without values
        elif len(names) != columns > 1 and len(self.lines) > 2:
            rows = [self._cells(line) for line in self.lines[:50]]
            firsts = [row[0] for row in rows]
            if not (counts_from(0, firsts) or counts_from(1, firsts)):
                return
            if len(names) == columns - 1:  # R, and pandas with tabs, leave the index unnamed
                self.first_column += 1
            elif not any(_INTEGER.fullmatch(cell) for row in rows for cell in row[1:]):
                raise self._error(
                    self.lines[0],
                    "the first column may number the rows or be data. Delete it if it is an "
                    "index (in pandas: index=False); if it is data, add a header that names it.",
                )

    def values(self) -> np.ndarray:
        shape = len(self.lines), self.width - self.first_column
        check_size(self.path, shape)
        self._check_decimal_marks()
        values = np.stack([self._row(line, shape[1]) for line in self.lines])
        inner = [line for line in self.empty if self.lines[0].number < line.number]
        for line in inner:
            if line.text == '""':  # how pandas writes a missing value in a single column
                raise self._error(line, "an empty cell. Write a number, or delete the row.", 0)
        if skipped := [line.number for line in inner if line.number < self.lines[-1].number]:
            message = f"skipped {len(skipped)} empty row(s), the first at line {skipped[0]}"
            warnings.warn(f"{self.path}: {message}.", stacklevel=2)
        return values

    def _row(self, line: Line, columns: int) -> np.ndarray:
        cells = self._cells(line)
        if len(cells) == columns and "_" not in line.text:
            try:
                return np.array(cells, dtype=np.float64)
            except ValueError:
                pass  # another spelling, or a fault to be located below
        if line.text.rstrip(" ").endswith(self.separator):
            cells += [""] * (columns - len(cells))
        numbers = [parse_number(cell) for cell in cells]
        if None in numbers:
            column = numbers.index(None)
            what = f"{cells[column][:40]!r} is not a number" if cells[column] else "an empty cell"
            raise self._error(line, f"{what}. Write a number, or delete the row.", column)
        if len(cells) != columns:
            raise self._error(
                line,
                f"this row has {len(cells)} values, but others have {columns}. "
                "Complete it or delete it.",
            )
        return np.array(numbers)

    def _check_decimal_marks(self) -> None:
        """Refuse commas that may group thousands."""
        marker = '"' if self.separator == "," else ","
        if not any(marker in line.text for line in self.lines):
            return
        comma, point, decimal = None, False, self.separator == ";"
        for line in self.lines:
            for column, cell in enumerate(self._cells(line)):
                point = point or "." in cell
                if "," in cell:
                    comma = comma or (line, column, cell)
                    decimal = decimal or not _THOUSANDS.fullmatch(cell)
        if comma and (point or not decimal):
            line, column, cell = comma
            raise self._error(
                line,
                f"the comma in {cell[:40]!r} may mark decimals or thousands. Save the file with "
                "one decimal mark and no thousands separators.",
                column,
            )
