"""The cells of a text table: how a line splits, what a cell holds, and which numbers are no data.

A row's *signature* has one letter for each cell, so that regular expressions can describe rows:

    n   a number
    m   a missing number, such as NA or #DIV/0!
    l   a label: a name, a date or a time
    ?   other text, such as 1.5x, which is probably a damaged number
        (a space) an empty cell

The thresholds here were chosen by experiment, on tables as spreadsheets and programs save them.
"""

import csv
import re

import numpy as np

THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(([.,']\d{3})+([.,]\d+)?|( \d{3})+,\d+)")
"""A number that may have thousands separators: 1,234 or 1.234,5 or 1 234,5."""
# In every language, a spreadsheet's error is # and a word in capitals.
_MISSING = re.compile(r"(?i:#?n/a|na|null|none|err:\d+)|#[^\sa-z\d#*=-][^\sa-z]+|#{3,}")
# A date, a time, or anything with a letter that is not a number followed by its unit.
_LABEL = re.compile(
    r"\d+([-/.]\d+[-/.]|:)\d|\d{4}-\d\d$|(?![-+]?[\d.,]+ ?[^\W\d]\S*$).*([^\W\d]|\ufffd)"
)


def split(line: str, separator: str) -> list[str]:
    """The cells of a line, without the empty ones at its end. The separator " " means any gap."""
    line = " ".join(line.split()) if separator == " " else line
    cells = [*map(str.strip, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))]
    # The line "" is how pandas writes an empty cell in a single column, so that cell stays.
    while cells and not cells[-1] and line != '""':
        cells.pop()
    return cells


def parse(cell: str) -> float | complex | None:
    """The value of a cell such as -1,5 or 1 - 2i. Text gives None."""
    cell = cell.replace(",", ".").replace("_", "?")  # Python would read 1_0 as ten.
    # Drop no-break spaces, and turn the typographic minus into a plain one.
    cell = cell if cell.isascii() else re.sub("[\u00a0\u202f]", "", cell).replace("−", "-")
    try:
        if len(cell) > 1 and cell.rstrip(")")[-1:] in "ijIJ":
            return complex(re.sub(r"[iI](?=\)?$)", "j", re.sub(r" *([+-]) *", r"\1", cell)))
        return float(cell)
    except ValueError:
        return None


def kind(cell: str) -> str:
    """The cell's letter in a signature."""
    if parse(cell) is not None or THOUSANDS.fullmatch(cell):
        return "n"
    return "m" if _MISSING.fullmatch(cell) else "l" if _LABEL.match(cell) else "?" if cell else " "


def signature(row: list[str]) -> str:
    """One letter for each cell of a row.

    >>> signature(["Oslo", "1,5", "", "NA", "2x"])
    'ln m?'
    """
    return "".join(map(kind, row))


def why_refused(cell: str) -> str:
    """The message for a cell that stands among the numbers and cannot be read as one."""
    if kind(cell) == "n":
        return f"{cell[:40]!r} may separate thousands. Use one decimal mark, and no other marks."
    what = f"{cell[:40]!r} is not a number" if cell else "an empty cell"
    return f"{what}. Write a number, or delete the row."


def find_separator(lines: list[str]) -> str:
    """The separator that splits the lines into numbers, with labels at most at their ends.

    A separator scores a point for each such line. If it gives none, its single numbers break ties.
    """
    scores = {}
    for separator in ";\t|, ":
        # The comma is tried on every line, since a single column holds no separator.
        tried = [line[:2000] for line in lines if separator in f"{line},"]
        rows = [signature(split(line, separator)[:20]) for line in tried]
        clean = sum(bool(re.fullmatch(r"(\?|[l ]*)[nm][nm ]*[l ]*", row)) for row in rows)
        scores[separator] = clean or 1e-3 * "".join(rows).count("n")
    # Take the first that is nearly as good as the best. A line such as s1;0,5 also splits at its
    # comma, and then one title with a comma must not be enough to make the comma win.
    return max(scores, key=lambda separator: scores[separator] > 0.6 * max(scores.values()))


def counts_up(cells: list[str]) -> bool:
    """Whether the cells are consecutive whole numbers."""
    return cells[0].isdecimal() and all(c == str(n) for n, c in enumerate(cells, int(cells[0])))


def has_integers(rows: list[list[str]]) -> bool:
    """Whether any cell is a number that is written without a decimal mark."""
    return any(cell.lstrip("+-").isdecimal() for row in rows for cell in row)


def label_pattern(label: str) -> str:
    """The label with its numbers and a last single letter blanked, so that s1 and s2 are alike."""
    return re.sub(r"\d+|\b\w$", "0", label)


def is_numeric_header(first: list[str], rows: list[list[str]]) -> bool | None:
    """Whether a first row of numbers names the columns of the ``rows`` below. None: it may."""
    if first[0] == "0" and counts_up(first):  # That is how pandas numbers its columns.
        if len(first) < 3 or counts_up(rows[-1]) or not has_integers(rows):
            return not has_integers(rows)
        return len(first) >= 8 or set().union(*rows) <= {"-1", "0", "1"} or None
    # A header of wavelengths or times is sorted and has few digits, whereas programs write data in
    # full. It must also differ from the data: in size, in being sorted, or in being whole numbers.
    table = np.array([[parse(cell) or 0 for cell in row] for row in (first, *rows)]).real
    is_sorted = abs(np.sign(np.diff(np.nan_to_num(table))).sum(1)) == len(first) - 1
    has_few_digits = len(first) > 1 and min(map(len, first)) < 10
    is_far_larger = abs(table[0]).min() > 10 * abs(table[1:]).max() > 0
    is_grid = len(first) > 2 and table[0].min() >= 100 and len({*np.diff(table[0])}) == 1
    is_more_sorted = not is_sorted.all() if is_grid else len(first) >= 8 and not is_sorted[1:].any()
    is_rounder = min(len(first), len(rows)) > 2 and "".join(first).isdecimal()
    differs = is_far_larger or is_more_sorted or (is_rounder and not has_integers(rows))
    return None if is_sorted[0] and has_few_digits and differs else False


def is_total(row: np.ndarray, others: np.ndarray, has_own_label: bool) -> bool:
    """Whether a row is the sum of the others or, under a label unlike theirs, also their mean."""
    fewest = 2 if has_own_label else 3
    if len(others) < fewest or not np.isfinite(others).all() or (others == row).all(1).any():
        return False
    total, spread, largest = others.sum(0), others.std(0), abs(others).max(0)
    # The tolerance allows for rounding, yet all columns match by chance only about once in 1000.
    tolerance = min(1e-3 ** (1 / len(row)), 0.03)
    is_sum = abs(row - total) <= tolerance * np.maximum(abs(total), largest)
    is_mean = abs(row - total / len(others)) <= tolerance * spread + 1e-9 * largest
    stands_out = (abs(row) > 1.5 * largest).mean() >= 0.5
    return (is_sum | is_mean).all() if has_own_label else is_sum.all() and stands_out
