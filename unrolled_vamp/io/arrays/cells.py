"""Cells of a text table: how a line splits, and how a number may be spelled."""

import csv
import re
from collections.abc import Sequence

WHITESPACE = " "
SEPARATORS = (";", "\t", "|", ",", WHITESPACE)

_SPELLINGS = str.maketrans({"−": "-", ",": ".", "\u00a0": None, "\u202f": None})
_IMAGINARY_UNIT = re.compile(r"(?<=[\d.fnN])[iI](?=\)?$)")
_SPACED_SIGN = re.compile(r"\s*([+-])\s*")


def split(line: str, separator: str) -> list[str]:
    """The cells of a line, without the empty ones at its end."""
    if separator == WHITESPACE:
        line = line.replace("\t", " ").strip()
    if '"' in line:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        cells = line.split() if separator == WHITESPACE else line.split(separator)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def parse_number(cell: str) -> float | complex | None:
    """The value of a cell, with a decimal point or comma, real or complex; None for text.

    >>> parse_number("-1,5"), parse_number("1 - 2i"), parse_number("volts")
    (-1.5, (1-2j), None)
    """
    if "_" in cell or cell.lower() == "j":  # Python would read both as numbers
        return None
    cell = cell.translate(_SPELLINGS)
    try:
        return float(cell)
    except ValueError:
        cell = _IMAGINARY_UNIT.sub("j", _SPACED_SIGN.sub(r"\1", cell))
    try:
        return complex(cell) if "j" in cell.lower() else None
    except ValueError:
        return None


def is_number(cell: str) -> bool:
    return parse_number(cell) is not None


def find_separator(lines: Sequence[str]) -> str:
    """The separator under which most of the lines are numbers, after a label at most."""

    def score(separator: str) -> tuple[int, int]:
        optional = separator in (",", WHITESPACE)
        rows = [split(line, separator) for line in lines if optional or separator in line]
        numeric = [[is_number(cell) for cell in row[:64] if cell] for row in rows]
        whole = sum(any(row) and all(row[1:]) for row in numeric)
        return whole, 0 if whole else sum(map(sum, numeric))

    return max(SEPARATORS, key=score)


def counts_from(start: int, cells: Sequence[str]) -> bool:
    """Whether the cells spell ``start``, ``start + 1`` and so on, as pandas numbers an axis."""
    return all(cell == str(number) for number, cell in enumerate(cells, start))
