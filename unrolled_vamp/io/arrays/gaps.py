"""Text tables in which a cell may be missing, as in a recording with gaps."""

import functools
import itertools
from collections.abc import Iterator

from unrolled_vamp.io.arrays.cells import kind, split
from unrolled_vamp.io.arrays.text import TextTable


class TableWithGaps(TextTable):
    """A table whose empty cells, and cells such as NA, are NaN.

    No row may be lost, or all later samples would move in time. So a row of bare separators is a
    row of NaN wherever it stands below the header, as is a blank line inside a single column.
    """

    @functools.cached_property
    def _lines_end_in_separators(self) -> bool:
        """Whether a separator ends every row, so that no cell follows it."""
        rows = (text.rstrip(" ") for _, text in self._lines() if self.separator in text)
        return all(text.endswith(self.separator) for text in rows if text[0] not in "#%")

    def _is_row(self, row: list[str], has_names: bool) -> bool:
        """Below the header, a line with a date or a damaged number is a row, however empty."""
        has_digits = any(cell.lstrip("+-")[:1].isdigit() for cell in row)
        return (has_names and has_digits) or super()._is_row(row, has_names)

    def _cells(self, text: str) -> list[str]:
        if self.separator != " " and self.separator in text:
            text += "" if self._lines_end_in_separators else self.separator
            # A last cell that is not empty keeps `split` from dropping the empty ones before it.
            row = split(f"{text}0", self.separator)[:-1]
        else:
            row = split(text, self.separator)
        labels = getattr(self, "labels", 0)  # They are not known while the last rows are sampled.
        if labels and not any(row):
            return []
        return row[:labels] + ["nan" if kind(cell) in "m " else cell for cell in row[labels:]]

    def _drop_header(self) -> list[str]:
        names = super()._drop_header()
        above = [text for _, text in itertools.islice(self._lines(), self.top - 1)]
        self.top -= len([*itertools.takewhile(self._is_bare, reversed(above))])
        return names

    def _is_bare(self, text: str) -> bool:
        return self.separator != " " and self.separator in text and not split(text, self.separator)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        for line, row in super()._rows():
            yield from ((blank, ["nan"] * self.stop) for blank in self.skipped.pop("empty", ()))
            yield line, row
