"""Paths as users type them, and writing a file whole or not at all."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from unrolled_vamp.core.errors import InputError

PathLike = str | os.PathLike[str]
SCRATCH_PREFIX = ".partial-"
"""How the folders begin in which files are written before they take their place."""


def expand_home(path: PathLike) -> Path:
    """Replace a leading ``~`` by the home folder. A name such as ``~old.npy`` stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  Path.expanduser raises on that name.


def check_destination(path: PathLike) -> Path:
    """Return the path, if a file can be made or replaced there. Call it before long work.

    The check makes the file and its missing folders inside a scratch folder, which it then deletes.
    """
    path = expand_home(path)
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file in it.")
        place = path.parent.resolve() / path.name
        base = next(folder for folder in place.parents if folder.exists())
        if not base.is_dir():
            raise InputError(f"Cannot write {path}: {base} is not a folder. Choose another place.")
        with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=base) as scratch:
            trial = Path(scratch, place.relative_to(base))
            trial.parent.mkdir(parents=True, exist_ok=True)
            trial.touch()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    return path


def check_unused(path: PathLike) -> Path:
    """Return the path, if a file can be made there and none exists yet."""
    return check_destination(_refuse_existing(expand_home(path)))


def _refuse_existing(path: Path) -> Path:
    for part in filter(os.path.lexists, _files_of(path)[::-1]):
        raise InputError(f"{part} already exists. Choose another name, or delete it first.")
    return path


def _files_of(path: Path) -> list[Path]:
    """The files that a name stands for: a ``.cfl`` comes with a header, which is put first."""
    return [path.with_suffix(".hdr"), path] if path.suffix.lower() == ".cfl" else [path]


@contextlib.contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """Add ``path`` to an `OSError` that names no file or only a scratch one, as on a full disk."""
    try:
        yield
    except OSError as error:
        if error.filename is not None and SCRATCH_PREFIX not in str(error.filename):
            raise
        # NumPy reports a short write with no error number.
        reason = os.strerror(error.errno) if error.errno else f"The write stopped early ({error})"
        raise OSError(error.errno or errno.EIO, reason, str(path)) from error


@contextlib.contextmanager
def atomic_write(path: PathLike, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path of the same name, which becomes ``path`` if the block succeeds."""
    path = expand_home(path) if overwrite else _refuse_existing(expand_home(path))
    path.parent.resolve().mkdir(parents=True, exist_ok=True)
    with (
        naming_failures(path),
        tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=path.parent) as folder,
    ):
        temporary = Path(folder, path.name)
        yield temporary
        for part in _files_of(temporary):
            with part.open("rb+") as file:
                os.fsync(file.fileno())
        for part in _files_of(path if overwrite else _refuse_existing(path)):
            Path(folder, part.name).replace(part)
