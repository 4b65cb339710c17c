"""Writing a file whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from unrolled_vamp.core.errors import InputError


def check_unused(path: str | os.PathLike[str]) -> Path:
    """The path, unless something is there already. Call it before long work, to fail early."""
    path = Path(path)
    if os.path.lexists(path):
        raise InputError(f"{path} already exists. Choose another name, or delete it first.")
    return path


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str], overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path of the same name, which becomes ``path`` if the block succeeds."""
    path = Path(path) if overwrite else check_unused(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        temporary = Path(folder, path.name)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path if overwrite else check_unused(path))
