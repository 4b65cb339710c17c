"""Which way a file holds its signals. It stands alone so that the help imports no reader."""

from enum import StrEnum


class Layout(StrEnum):
    """Whether each signal is a row or a column of its file."""

    rows = "rows"
    columns = "columns"
