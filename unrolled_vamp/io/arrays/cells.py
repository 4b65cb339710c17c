"""Cells of a text table: how a line splits, and what a cell holds."""

import csv
import re

THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(([.,']\d{3})+([.,]\d+)?|( \d{3})+,\d+)")
# In every language, a spreadsheet's error is # and a word in capitals.
_MISSING = re.compile(r"(?i:#?n/a|na|null|none|err:\d+)|#[^\sa-z\d#*=-][^\sa-z]+|#{3,}")
# A date, a time, or anything with a letter that is not a number and its unit.
_LABEL = re.compile(
    r"\d+([-/.]\d+[-/.]|:)\d|\d{4}-\d\d$|(?![-+]?[\d.,]+ ?[^\W\d]\S*$).*([^\W\d]|\ufffd)"
)


def split(line: str, separator: str) -> list[str]:
    """The cells of a line, without the empty ones at its end. A space stands for any gap."""
    line = " ".join(line.split()) if separator == " " else line
    cells = [*map(str.strip, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))]
    while cells and not cells[-1] and line != '""':  # Pandas' empty cell in a single column stays.
        cells.pop()
    return cells


def parse(cell: str) -> float | complex | None:
    """The value of a cell such as -1,5 or 1 - 2i; None for text."""
    cell = cell.replace(",", ".").replace("_", "?")  # Python would read 1_0 as ten
    cell = cell if cell.isascii() else re.sub("[\u00a0\u202f]", "", cell).replace("−", "-")
    try:
        if len(cell) > 1 and cell.rstrip(")")[-1:] in "ijIJ":
            return complex(re.sub(r"[iI](?=\)?$)", "j", re.sub(r" *([+-]) *", r"\1", cell)))
        return float(cell)
    except ValueError:
        return None


def kind(cell: str) -> str:
    """n: a number; m: a missing one; l: a name, date or time; ?: other text; a space: empty."""
    if parse(cell) is not None or THOUSANDS.fullmatch(cell):
        return "n"
    return "m" if _MISSING.fullmatch(cell) else "l" if _LABEL.match(cell) else "?" if cell else " "


def kinds(row: list[str]) -> str:
    return "".join(map(kind, row))


def why_refused(cell: str) -> str:
    if kind(cell) == "n":
        return f"{cell[:40]!r} may separate thousands. Use one decimal mark, and no other marks."
    what = f"{cell[:40]!r} is not a number" if cell else "an empty cell"
    return f"{what}. Write a number, or delete the row."


def find_separator(lines: list[str]) -> str:
    """The first separator under which lines are numbers, between labels at most."""
    scores = {}
    for separator in ";\t|, ":
        rows = [kinds(split(t[:2000], separator)[:20]) for t in lines if separator in f"{t},"]
        whole = sum(bool(re.fullmatch(r"(\?|[l ]*)[nm][nm ]*[l ]*", row)) for row in rows)
        scores[separator] = whole or 1e-3 * "".join(rows).count("n")
    # A title's vote must not tip the balance: s1;0,5 also splits at its comma.
    return max(scores, key=lambda separator: scores[separator] > 0.6 * max(scores.values()))
