"""The reader of text tables. A line is data, a header, a comment unlike a row, or an error."""

import json
import re
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays import cells
from unrolled_vamp.io.arrays.cells import THOUSANDS, kind, kinds, parse, split
from unrolled_vamp.io.arrays.headings import any_whole, counts_up, is_header, series, sums_up

_MARK = re.compile(r"\s*([#%]+|```)")
_ROW = re.compile(r"(?!\s*[#%]).*?(\d|\bnan\b|\binf\b)", re.IGNORECASE)
_PAIR = re.compile(r"\s*-?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+([eE].*)?)?\s*")
_DECIMAL = re.compile(r"\s*(-0,\d|-?[\d.]+,(0\d|\d+[eE])|-?\d,\d{7})")


class TextTable:
    """The block of numbers in a file: from line ``top``, in columns ``first`` to ``stop``."""

    def __init__(self, path: Path) -> None:
        self.path, self.is_doubtful = path, False
        self.skipped: dict[str, array[int]] = defaultdict(lambda: array("q"))
        last = [*deque((line for line in self._lines() if _ROW.match(line[1])), 20)]
        last = last[-max(3, 2**18 // len(last[-1][1])) :] if last else []
        self.separator = cells.find_separator(texts := [text for _, text in last])
        self.separator = "\t" if self._is_one_column(texts) else self.separator
        # The last rows show the layout, free of titles. Labels at either end are not data.
        self.tail = {line: split(text, self.separator) for line, text in last}
        signs = map(kinds, self.tail.values())
        spans = (re.search("[nm?](.*[nm?])?", row) for row in signs if "n" in row)
        if not (shapes := Counter((*span.span(), len(span.string)) for span in spans if span)):
            raise InputError(f"{path} holds no rows of numbers.")
        self.first, self.stop, self.width = max(shapes, key=lambda s: shapes[s] * (s[1] - s[0]))
        self._drop_index(self._drop_header())

    def _lines(self, start: int = 1) -> Iterator[tuple[int, str]]:
        with self.path.open("rb") as stream:
            encoding = json.detect_encoding(stream.read(4))
        with self.path.open(encoding=encoding, errors="replace") as stream:
            for line, text in islice(enumerate(stream, 1), start - 1, None):
                yield line, text.rstrip("\n\x1a")

    def _error(self, line: int, problem: str, column: int | None = None) -> InputError:
        place = "" if column is None else f", column {column + 1}"
        return InputError(f"{self.path}, line {line}{place}: {problem}")

    def _is_one_column(self, texts: list[str]) -> bool:
        """Whether a line such as 3,25 is one decimal, and not two whole numbers."""
        rows = [text for text in texts if not re.search(r"[^\W\deE]", text)]
        if self.separator != "," or "," not in "".join(rows) or not all(map(_PAIR.fullmatch, rows)):
            return False
        above = [*takewhile(lambda line: not _PAIR.fullmatch(line[1]), self._lines())]
        names = [text for _, text in above if text.strip() and not _MARK.match(text)]
        is_single = bool(names) and "," not in names[-1]
        if any(_DECIMAL.match(t) or (is_single and t.isdigit()) for _, t in self._lines()):
            return True
        if is_single or (not names and re.search(r"\b\d\d?,\d{3}", str(rows))):
            mend = "Name two columns in a header, or write decimal points."
            raise self._error(len(above) + 1, f"{rows[0]!r} may be two numbers, or one. {mend}")
        return False

    def _is_comment(self, text: str, is_above: bool = False) -> bool:
        """Whether a line has a comment's mark, and is no row, as #NV;1;2 and # 1;2;3 are."""
        if not (mark := _MARK.match(text)):
            return False
        row, bare = (kinds(split(part, self.separator)) for part in (text, text[mark.end() :]))
        if re.fullmatch("m[nm ]*", row[: self.stop]) and (self.stop == 1 or self.separator in text):
            return is_above and not text.strip("#")
        is_row = set(bare[max(self.first, self.stop > 1) : self.stop]) == {"n"}
        return is_above or not is_row or not self.stop <= len(bare) <= self.width

    def _drop_header(self) -> list[str]:
        """Pass the lines above the data, and return the columns' names if there are any."""
        names: list[str] = []
        for self.top, text in self._lines():  # noqa: B020
            row = self.tail.get(self.top) or split(text, self.separator)
            is_named = len(names) == self.width
            if row and not self._is_comment(text, is_above=not is_named):
                if self._is_row(row, is_named) and (is_named or not self._is_header(row)):
                    break
                names = row if not is_named and len(row) >= self.width - (not names) else names
                is_pandas = not row[0] or row[:3] == ["0", "1", "2"]
                words = " ".join(row[self.stop - 1 : self.width]).split()
                self.is_doubtful |= not is_pandas and "n" in kinds(words[-1:])
            if row or (is_named and self.stop == 1):
                self.skipped["above the numbers"].append(self.top)
        self.tail = {self.top: row} | {n: row for n, row in self.tail.items() if n > self.top}
        is_open = self.separator != " " and text.rstrip(" ").endswith(self.separator)
        self.stop += is_open and len(names) > self.stop == max(map(len, self.tail.values()))
        self.width = max(self.width, self.stop, len(names) * (self.separator != " "))
        return names

    def _is_row(self, row: list[str], is_named: bool) -> bool:
        """Whether a line is a row, however damaged, and no title."""
        signs = kinds(row).lstrip()
        inside = row[self.first : self.stop if self.width > self.stop else None]
        if "n" not in signs:
            is_slip = signs == "?" and self.width == 1 and re.fullmatch(r"\W*\d\S*", row[0])
            return bool(is_slip) or not signs.strip("m ")
        if 2 * len({cell for cell in inside if kind(cell) in "l?"}) > len(inside):
            return is_named and len(row) <= self.width
        return is_named or signs[0] in "nm" or len(row) >= self.stop

    def _is_header(self, row: list[str]) -> bool:
        """Whether the first line that is like a row names the columns, with a corner or none."""
        rows = [below for n, below in self.tail.items() if n > self.top and len(below) >= self.stop]
        start = self.first + (kinds(row[self.first : self.first + 1]) not in "nm")
        if not rows or kinds(names := row[start : self.stop]) != "n" * max(self.stop - start, 1):
            return False
        verdict = is_header(names, [below[start : self.stop] for below in rows])
        corner, *labels = ("".join(each[:start]) for each in (row, *rows))
        if labels[0]:  # Pandas writes an empty corner, numbered columns and an index.
            is_indexed = start == self.first or (len(labels) > 1 and counts_up(labels))
            is_pandas = is_indexed + (names[0] == "0" and counts_up(names)) + (not corner) >= 2
            return (is_pandas or verdict is not False) and series(corner) != series(labels[0])
        if verdict is None:
            mend = "Put # before a header, or a line of names above data."
            raise self._error(self.top, f"this row may be a header or data. {mend}")
        return verdict

    def _drop_index(self, names: list[str]) -> None:
        self.labels, rows = self.first, [r for r in self.tail.values() if len(r) >= self.stop]
        if not rows or any(rows[0][: self.first]) or self.stop - self.first < 2:
            return
        index, heads = [row[self.first] for row in rows], [n.lower() for n in names[self.first :]]
        is_count = len(index) > 2 and index[0] in ("0", "1") and counts_up(index[1:])
        if len(names) >= self.width and heads[0] in ("", "index", "unnamed: 0"):
            self.first += 1 + (heads[1:-1][:1] == ["unnamed: 0"])
        elif is_count and not names and not any_whole([row[self.first + 1 :] for row in rows]):
            mend = "Delete it if it does; if it is data, name it in a header."
            raise self._error(self.top, f"the first column may number the rows. {mend}")
        self.first += is_count and 0 < len(names) < self.width  # R leaves it out of the header

    def values(self) -> np.ndarray:
        """The numbers. Their array is all that grows with the file."""
        try:
            values = np.fromiter(self._numbers(), float).reshape(-1, self.stop - self.first)
        except TypeError:
            values = np.fromiter(self._numbers(), complex).reshape(-1, self.stop - self.first)
        labels = [series("".join(r[: self.first] + r[self.stop :])) for r in self.tail.values()]
        for k in (*range(-1, -min(4, len(labels)), -1), 0):
            others, is_marked = values[:k] if k else values[1:], labels.count(labels[k]) == 1
            if sums_up(values[k], others, is_marked) or labels[k] == "Total":
                mend = "Delete it or, if it is data, save the table as .npy."
                raise self._error([*self.tail][k], f"this row sums up the others. {mend}")
        return values

    def _numbers(self) -> Iterator[float | complex]:
        sample = [cell for row in self.tail.values() for cell in row[self.first : self.stop]]
        plain = "".join(c for c in sample if kind(c) == "n" and not THOUSANDS.fullmatch(c))
        mark, other = ",." if "," in plain or (self.separator == ";" and "." not in plain) else ".,"
        is_settled = mark in "".join(sample)
        for line, row in self._rows():
            for column, cell in enumerate(row[self.first : self.stop], self.first):
                number = parse(cell)
                if number is None or (other in cell and (is_settled or THOUSANDS.fullmatch(cell))):
                    raise self._error(line, cells.why_refused(cell), column)
                yield number

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        bottom = max(self.tail)
        for line, text in self._lines(self.top):
            row = self.tail.get(line) or split(text, self.separator)
            if self._is_comment(text):
                self.skipped["comment"].append(line)
            elif row:
                if text.rstrip(" ").endswith(self.separator):
                    row = row + [""] * (self.stop - len(row))
                outside = kinds(row[: self.labels] + row[self.stop :])
                if "n" in outside or len(row) < self.stop or len(row) > self.stop == self.width:
                    found = len(row) - self.labels + outside[: self.labels].count("n")
                    problem = f"{found} values, but others have {self.stop - self.labels}"
                    mend = "Complete or delete the row or column that ends early."
                    raise self._error(line, f"this row has {problem}. {mend}")
                yield line, row
            elif line < bottom and (self.stop == 1 or text.strip(" ")):
                self.skipped["empty"].append(line)
