"""Numbers that are not data: the columns' numbers or wavelengths, an index, and totals."""

import re

import numpy as np

from unrolled_vamp.io.arrays.cells import parse


def counts_up(cells: list[str]) -> bool:
    return cells[0].isdecimal() and all(c == str(n) for n, c in enumerate(cells, int(cells[0])))


def any_whole(rows: list[list[str]]) -> bool:
    return any(cell.lstrip("+-").isdecimal() for row in rows for cell in row)


def series(label: str) -> str:
    """What is left of a label without its number or letter, which s1 and s2 share."""
    return re.sub(r"\d+|\b\w$", "0", label)


def is_header(names: list[str], rows: list[list[str]]) -> bool | None:
    """Whether the first row's numbers name the columns of the rows below. None: they may."""
    if names[0] == "0" and counts_up(names):  # as pandas numbers them
        if len(names) < 3 or counts_up(rows[-1]) or not any_whole(rows):
            return not any_whole(rows)
        return len(names) >= 8 or set().union(*rows) <= {"-1", "0", "1"} or None
    table = np.array([[parse(cell) or 0 for cell in row] for row in (names, *rows)]).real
    is_sorted = abs(np.sign(np.diff(np.nan_to_num(table))).sum(1)) == len(names) - 1
    is_typed = len(names) > 1 and min(map(len, names)) < 10  # Programs write data in full digits.
    is_apart = abs(table[0]).min() > 10 * abs(table[1:]).max() > 0
    is_grid = len(names) > 2 and table[0].min() >= 100 and len({*np.diff(table[0])}) == 1
    is_alone = not is_sorted.all() if is_grid else len(names) >= 8 and not is_sorted[1:].any()
    is_rounder = len(names) > 2 < len(rows) and "".join(names).isdecimal() and not any_whole(rows)
    return None if is_sorted[0] and is_typed and (is_apart or is_alone or is_rounder) else False


def sums_up(row: np.ndarray, others: np.ndarray, is_marked: bool) -> bool:
    """Whether a row is the others' total. If its label marks it out, their mean counts too."""
    if len(others) < 3 - is_marked or not np.isfinite(others).all() or (others == row).all(1).any():
        return False
    total, spread, largest = others.sum(0), others.std(0), abs(others).max(0)
    slack = min(1e-3 ** (1 / len(row)), 0.03)  # room for rounding, and little for chance
    is_sum = abs(row - total) <= slack * np.maximum(abs(total), largest)
    is_mean = abs(row - total / len(others)) <= slack * spread + 1e-9 * largest
    stands_out = (abs(row) > 1.5 * largest).mean() >= 0.5
    return (is_sum | is_mean).all() if is_marked else is_sum.all() and stands_out
