"""Paths as users type them, and writing a file whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from unrolled_vamp.core.errors import InputError

PathLike = str | os.PathLike[str]


def expand_home(path: PathLike) -> Path:
    """The path with a leading ``~`` as the home folder. A name such as ``~old.npy`` stays."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  Path.expanduser raises on that name.


def check_destination(path: PathLike) -> Path:
    """The path, if a file can be made or replaced there. Call it before long work.

    It makes the file and its missing folders in a scratch folder, and so leaves nothing behind.
    """
    path = expand_home(path)
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file in it.")
        place = path.parent.resolve() / path.name
        base = next(folder for folder in place.parents if folder.exists())
        if not base.is_dir():
            raise InputError(f"Cannot write {path}: {base} is not a folder. Choose another place.")
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=base) as scratch:
            trial = Path(scratch, place.relative_to(base))
            trial.parent.mkdir(parents=True, exist_ok=True)
            trial.touch()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    return path


def check_unused(path: PathLike) -> Path:
    """As `check_destination`, and nothing may be there yet."""
    return check_destination(_free(expand_home(path)))


def _free(path: Path) -> Path:
    for part in filter(os.path.lexists, _parts(path)[::-1]):
        raise InputError(f"{part} already exists. Choose another name, or delete it first.")
    return path


def _parts(path: Path) -> list[Path]:
    """The files that a name stands for: BART's arrays have a header."""
    return [path.with_suffix(".hdr"), path] if path.suffix.lower() == ".cfl" else [path]


@contextlib.contextmanager
def atomic_write(path: PathLike, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path of the same name, which becomes ``path`` if the block succeeds."""
    path = expand_home(path) if overwrite else _free(expand_home(path))
    path.parent.resolve().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        temporary = Path(folder, path.name)
        yield temporary
        for part in _parts(temporary):
            with part.open("rb+") as file:
                os.fsync(file.fileno())
        for part in _parts(path if overwrite else _free(path)):
            Path(folder, part.name).replace(part)
