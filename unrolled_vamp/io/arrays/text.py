"""The reader of text tables.

Every line is data, a header, a comment that is not shaped like a row, or an error. The last rows of
a file hold no titles, so they show its separator and which columns are numbers. The lines at the
top are then skipped until one has that form. Patterns such as "[nm?]" match a row's signature,
which the module `cells` explains.
"""

import json
import logging
import re
import warnings
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays import cells
from unrolled_vamp.io.arrays.cells import (
    THOUSANDS,
    counts_up,
    kind,
    label_pattern,
    signature,
    split,
)
from unrolled_vamp.io.arrays.variables import check_size

MAX_TEXT_BYTES = 2**30
_COMMENT_MARK = re.compile(r"\s*([#%]+|```)")
_HOLDS_A_NUMBER = re.compile(r"(?!\s*[#%]).*?(\d|\bnan\b|\binf\b)", re.IGNORECASE)
# A line that can be one number with a decimal comma, such as 21,5 or 1.234,5 or 18.
_ONE_NUMBER = re.compile(r"\s*-?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+([eE].*)?)?\s*")
# Such a line that is hardly two whole numbers: -0,5 or 1,05 or 1,5e3 or 0,1234567.
_SURELY_DECIMAL = re.compile(r"\s*(-0,\d|-?[\d.]+,(0\d|\d+[eE])|-?\d,\d{7})")
_TWO_OR_ONE = "may be two numbers, or one. Name two columns in a header, or write decimal points."


def read_text(path: Path, length: int | None, reader: type["TextTable"]) -> tuple[np.ndarray, str]:
    """The numbers in a text file, and the file's name together with what was skipped in it.

    Lines such as 21,5 with no header are two columns, unless they could just as well be signals of
    ``length`` entries in one column. Then they are refused.
    """
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the limit of 1 GiB for text. Save it as a .npy file.")
    table = reader(path)
    values, skipped = table.values(), table.describe_skipped()
    if table.may_be_one_column and length in (1, len(values)):
        raise table.error(table.top, f"{','.join(table.sample[table.top])!r} {_TWO_OR_ONE}")
    if table.may_have_lost_data or "empty" in table.skipped:
        warnings.warn(f"{path}: skipped {skipped}.", stacklevel=4)
    elif skipped:
        logging.getLogger(__name__).info("%s: skipped %s.", path, skipped)
    return values, f"{path}, without {skipped}," if skipped else str(path)


class TextTable:
    """The block of numbers in a file. Lines count from 1, and columns from 0.

    Attributes:
        top: The first line of data.
        first, stop: The numbers stand in the columns ``first:stop``.
        width: The number of columns, with the labels on either side.
        labels: The number of label columns on the left. A column of row numbers is not among them.
        sample: The cells of the first row and of the last few, by line.
        skipped: The lines that are not data, by the reason why.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.may_have_lost_data, self.may_be_one_column = path, False, False
        self.skipped: dict[str, array[int]] = defaultdict(lambda: array("q"))
        last = [*deque((line for line in self._lines() if _HOLDS_A_NUMBER.match(line[1])), 20)]
        # Of very long lines fewer are looked at, which bounds the time.
        last = last[-max(3, 2**18 // len(last[-1][1])) :] if last else []
        self.separator = cells.find_separator(texts := [text for _, text in last])
        self.separator = "\t" if self._is_one_column(texts) else self.separator
        self.sample = {line: self._cells(text) for line, text in last}
        # The span from a row's first number to its last votes, with its length as its weight.
        signatures = map(signature, self.sample.values())
        spans = (re.search("[nm?](.*[nm?])?", row) for row in signatures if "n" in row)
        if not (votes := Counter((*span.span(), len(span.string)) for span in spans if span)):
            raise InputError(f"{path} holds no rows of numbers.")
        self.first, self.stop, self.width = max(votes, key=lambda v: votes[v] * (v[1] - v[0]))
        self._drop_index(self._drop_header())

    def _lines(self, start: int = 1) -> Iterator[tuple[int, str]]:
        """Each line's number and text."""
        with self.path.open("rb") as stream:
            encoding = json.detect_encoding(stream.read(4))  # It tells UTF-8, -16 and -32 apart.
        with self.path.open(encoding=encoding, errors="replace") as stream:
            for line, text in islice(enumerate(stream, 1), start - 1, None):
                yield line, text.rstrip("\n\x1a")  # DOS programs end a file with \x1a.

    def _cells(self, text: str) -> list[str]:
        """The cells of a line that stands among the data."""
        return split(text, self.separator)

    def error(self, line: int, problem: str, column: int | None = None) -> InputError:
        """An error that names the file and the place in it."""
        place = "" if column is None else f", column {column + 1}"
        return InputError(f"{self.path}, line {line}{place}: {problem}")

    def _is_one_column(self, texts: list[str]) -> bool:
        """Whether a line such as 3,25 is one number with a decimal comma, and not two numbers."""
        rows = [text for text in texts if not re.search(r"[^\W\deE]", text)]  # without words
        has_commas = self.separator == "," and "," in "".join(rows)
        if not has_commas or not all(map(_ONE_NUMBER.fullmatch, rows)):
            return False
        above = [*takewhile(lambda line: not _ONE_NUMBER.fullmatch(line[1]), self._lines())]
        headers = [text for _, text in above if text.strip() and not _COMMENT_MARK.match(text)]
        has_one_name = bool(headers) and "," not in headers[-1]
        if any(
            _SURELY_DECIMAL.match(t) or (has_one_name and t.isdigit()) for _, t in self._lines()
        ):
            return True
        if has_one_name or (not headers and re.search(r"\b\d\d?,\d{3}", str(rows))):
            raise self.error(len(above) + 1, f"{rows[0]!r} {_TWO_OR_ONE}")
        self.may_be_one_column = not headers
        return False

    def _is_comment(self, text: str, is_above_header: bool = False) -> bool:
        """Whether a line is a comment. Two kinds of line begin like one and are rows.

        In #NV;1;2 the first cell is a spreadsheet's error, and # 1;2;3 was commented out.
        """
        if not (mark := _COMMENT_MARK.match(text)):
            return False
        row, bare = (signature(split(part, self.separator)) for part in (text, text[mark.end() :]))
        if re.fullmatch("m[nm ]*", row[: self.stop]) and (self.stop == 1 or self.separator in text):
            return is_above_header and not text.strip("#")  # A line of ##### frames a title.
        # Of several columns the first is not looked at, since the mark may be part of its cell.
        is_row = set(bare[max(self.first, self.stop > 1) : self.stop]) == {"n"}
        return is_above_header or not is_row or not self.stop <= len(bare) <= self.width

    def _drop_header(self) -> list[str]:
        """Move ``top`` past the lines above the data, and return the columns' names, if any."""
        names: list[str] = []
        for self.top, text in self._lines():  # noqa: B020
            row = self.sample.get(self.top) or split(text, self.separator)
            has_names = len(names) == self.width
            if row and not self._is_comment(text, is_above_header=not has_names):
                if self._is_row(row, has_names) and (has_names or not self._is_header(row)):
                    break
                # The first header may be one name short, as R leaves out that of the index.
                names = row if not has_names and len(row) >= self.width - (not names) else names
                # A skipped line that ends in a number may have been data, unless pandas wrote it.
                is_pandas = not row[0] or row[:3] == ["0", "1", "2"]
                words = " ".join(row[self.stop - 1 : self.width]).split()
                self.may_have_lost_data |= not is_pandas and "n" in signature(words[-1:])
            if row or (has_names and self.stop == 1):
                self.skipped["above the numbers"].append(self.top)
        self.sample = {self.top: row} | {n: row for n, row in self.sample.items() if n > self.top}
        # A last column that has a name and only empty cells counts, so that it is reported.
        ends_empty = self.separator != " " and text.rstrip(" ").endswith(self.separator)
        self.stop += ends_empty and len(names) > self.stop == max(map(len, self.sample.values()))
        self.width = max(self.width, self.stop, len(names) * (self.separator != " "))
        return names

    def _is_row(self, row: list[str], has_names: bool) -> bool:
        """Whether a line near the top is a row of the table, however damaged, and not a title."""
        kinds = signature(row).lstrip()
        if "n" not in kinds:  # It is a row only if it is one mistyped number, or all missing ones.
            is_typo = kinds == "?" and self.width == 1 and re.fullmatch(r"\W*\d\S*", row[0])
            return bool(is_typo) or not kinds.strip("m ")
        inside = row[self.first : self.stop if self.width > self.stop else None]
        if 2 * len({cell for cell in inside if kind(cell) in "l?"}) > len(inside):  # mostly words
            return has_names and len(row) <= self.width
        return has_names or kinds[0] in "nm" or len(row) >= self.stop

    def _is_header(self, row: list[str]) -> bool:
        """Whether the first line that looks like a row is a header of numbers.

        Its corner is the part that stands above the rows' labels or index.
        """
        rows = [r for line, r in self.sample.items() if line > self.top and len(r) >= self.stop]
        start = self.first + (signature(row[self.first : self.first + 1]) not in "nm")
        names = row[start : self.stop]
        if not rows or signature(names) != "n" * max(self.stop - start, 1):
            return False
        verdict = cells.is_numeric_header(names, [below[start : self.stop] for below in rows])
        corner, *labels = ("".join(each[:start]) for each in (row, *rows))
        if labels[0]:
            # Pandas writes an index, numbered columns and an empty corner. Two of these suffice.
            is_indexed = start == self.first or (len(labels) > 1 and counts_up(labels))
            is_pandas = is_indexed + (names[0] == "0" and counts_up(names)) + (not corner) >= 2
            is_own_label = label_pattern(corner) != label_pattern(labels[0])
            return (is_pandas or verdict is not False) and is_own_label
        if verdict is None:
            raise self.error(
                self.top,
                "this row may be a header or data. Put # before a header, or a line of names above "
                "data.",
            )
        return verdict

    def _drop_index(self, names: list[str]) -> None:
        """Move ``first`` past a column that only numbers the rows."""
        self.labels, rows = self.first, [r for r in self.sample.values() if len(r) >= self.stop]
        if not rows or any(rows[0][: self.first]) or self.stop - self.first < 2:
            return
        index, heads = [row[self.first] for row in rows], [n.lower() for n in names[self.first :]]
        is_count = len(index) > 2 and index[0] in ("0", "1") and counts_up(index[1:])
        if len(names) >= self.width and heads[0] in ("", "index", "unnamed: 0"):
            # A table that pandas has read and written again has two indices.
            self.first += 1 + (heads[1:-1][:1] == ["unnamed: 0"])
        elif is_count and not names and not cells.has_integers([r[self.first + 1 :] for r in rows]):
            raise self.error(
                self.top,
                "the first column may number the rows. Delete it if it does; if it is data, name "
                "it in a header.",
            )
        self.first += is_count and 0 < len(names) < self.width  # R gives its index no name.

    def values(self) -> np.ndarray:
        """The numbers, as (rows, columns). No other memory grows with the size of the file."""
        columns = self.stop - self.first
        check_size(self.path, (max(self.sample) - self.top + 1, columns))
        try:
            values = np.fromiter(self._numbers(), float).reshape(-1, columns)
        except TypeError:
            values = np.fromiter(self._numbers(), complex).reshape(-1, columns)
        rows = self.sample.values()
        labels = [label_pattern("".join(row[: self.first] + row[self.stop :])) for row in rows]
        for k in (*range(-1, -min(4, len(labels)), -1), 0):  # The last three rows, and the first.
            others, has_own_label = values[:k] if k else values[1:], labels.count(labels[k]) == 1
            if cells.is_total(values[k], others, has_own_label) or labels[k] == "Total":
                raise self.error(
                    [*self.sample][k],
                    "this row sums up the others. Delete it or, if it is data, save the table as "
                    ".npy.",
                )
        return values

    def _numbers(self) -> Iterator[float | complex]:
        """Each number in turn. A file has one decimal mark, so the other may separate thousands."""
        sample = [cell for row in self.sample.values() for cell in row[self.first : self.stop]]
        plain = "".join(c for c in sample if kind(c) == "n" and not THOUSANDS.fullmatch(c))
        mark, other = ",." if "," in plain or (self.separator == ";" and "." not in plain) else ".,"
        has_mark = mark in "".join(sample)
        for line, row in self._rows():
            for column, cell in enumerate(row[self.first : self.stop], self.first):
                number = cells.parse(cell)
                if number is None or (other in cell and (has_mark or THOUSANDS.fullmatch(cell))):
                    raise self.error(line, cells.why_refused(cell), column)
                yield number

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's line and cells, once the row is seen to be as long as the others."""
        bottom = max(self.sample)
        for line, text in self._lines(self.top):
            row = self._cells(text)
            if self._is_comment(text):
                self.skipped["comment"].append(line)
            elif row:
                if text.rstrip(" ").endswith(self.separator):
                    row = row + [""] * (self.stop - len(row))
                outside = signature(row[: self.labels] + row[self.stop :])
                if "n" in outside or len(row) < self.stop or len(row) > self.stop == self.width:
                    if text.count('"') % 2:
                        raise self.error(line, "a quoted cell holds a line break. Remove it.")
                    found = len(row) - self.labels + outside[: self.labels].count("n")
                    raise self.error(
                        line,
                        f"this row has {found} values, but others have {self.stop - self.labels}. "
                        "Complete or delete the row or column that ends early.",
                    )
                yield line, row
            elif line < bottom and (self.stop == 1 or text.strip(" ")):
                # A blank line in one column, or a line of bare separators, is a row of empty cells.
                self.skipped["empty"].append(line)

    def describe_skipped(self) -> str:
        """The lines and columns that `values` left out, in words. It is empty if there are none."""
        parts = []
        for reason, lines in self.skipped.items():
            more = len(np.unique(lines)) - 1
            parts.append(f"line {lines[0]}{f' and {more:,} more' if more else ''} ({reason})")
        rows = self.sample.values()
        left = [c for c in range(self.first) if any(any(row[c : c + 1]) for row in rows)]
        parts += [f"column {c + 1} (labels)" for c in (*left, *range(self.stop, self.width))]
        return ", ".join(parts)
