"""A run's folder: what it holds, and the checks that come before any work."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.atomic import expand_home

MODEL_FILE, STATE_FILE, LOG_FOLDER = "model.safetensors", "training-state.pt", "logs"
STARTED_FILE = ".started"
"""Stands in for the state until the first save, so that a run stopped before then can resume."""


def holds_a_run(folder: Path) -> bool:
    """Whether a run has begun in ``folder``."""
    # In this order: the first rank may be replacing one by the other just now.
    return (folder / STARTED_FILE).exists() or (folder / STATE_FILE).exists()


@contextlib.contextmanager
def claimed(
    name: str | os.PathLike[str] | None, resume: bool, leads: bool
) -> Iterator[Path | None]:
    """The run's folder, once it is seen to be writable and to hold nothing that would be lost.

    Only the process that ``leads`` writes. A run that is refused leaves nothing behind.
    """
    folder = None if name is None else expand_home(name)
    if resume and folder is None:
        raise InputError("To resume a run, name its folder (--out).")
    if resume and folder is not None and not holds_a_run(folder):
        raise InputError(
            f"{folder} holds no run to resume. Check the name, or leave out --resume to start one."
            + ("" if leads else " Every process must see the folder.")
        )
    if folder is None or not leads:  # Other ranks may start after the first has written.
        yield folder
        return
    _check_free(folder, resume)
    started = folder / STARTED_FILE
    new = [path for path in (started, *started.parents) if not os.path.lexists(path)]
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            started.touch()
        except OSError as error:
            raise InputError(
                f"The run's folder {folder} cannot be written: {error.strerror}. Choose another."
            ) from None
        yield folder
    except InputError:
        for path in new:
            with contextlib.suppress(OSError):  # Only empty folders go.
                path.unlink() if path == started else path.rmdir()
        raise


def _check_free(folder: Path, resume: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. A run needs a folder: choose another name.")
    has_state = (folder / STATE_FILE).exists()
    if has_state and not resume:
        raise InputError(
            f"{folder} already holds a run. Choose another folder, or continue it with --resume."
        )
    if not has_state and (folder / MODEL_FILE).exists():
        raise InputError(f"{folder / MODEL_FILE} already exists. Choose another folder.")
