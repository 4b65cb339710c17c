"""A run's folder: what it holds, and the checks that come before any work."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.atomic import SCRATCH_PREFIX, PathLike, expand_home

MODEL_FILE, STATE_FILE, LOG_FOLDER = "model.safetensors", "training-state.pt", "logs"
STARTED_FILE = ".started"
"""Marks a run that has not saved its state yet, so that it can be resumed if it stops early."""
LOCK_FILE = ".lock"
"""Locked while a run is in progress. The operating system unlocks it if the process dies."""


def holds_a_run(folder: Path) -> bool:
    """Whether a run has begun in ``folder``."""
    # The order matters: the first process writes the state and then deletes the marker.
    return (folder / STARTED_FILE).exists() or (folder / STATE_FILE).exists()


@contextlib.contextmanager
def claimed(name: PathLike | None, resume: bool, leads: bool) -> Iterator[Path | None]:
    """Yield the run's folder, locked, if it is writable and holds nothing that would be lost.

    Only the process that ``leads`` locks and writes. A run that is refused leaves nothing behind.
    One thread may claim the same folder again inside the block.
    """
    folder = None if name is None else expand_home(name)
    if resume and folder is None:
        raise InputError("To resume a run, name its folder (--out).")
    if resume and folder is not None and not holds_a_run(folder):
        raise InputError(
            f"{folder} holds no run to resume. Check the name, or leave out --resume to start one."
            + ("" if leads else " Every process must see the folder.")
        )
    if folder is None or not leads:  # The other processes may start after the first has written.
        yield folder
        return
    if os.path.isfile(folder):  # noqa: PTH113  Path.is_file raises on a name that is too long.
        raise InputError(f"{folder} is a file. A run needs a folder: choose another name.")
    was_started = os.path.lexists(folder / STARTED_FILE)
    new_folders = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    lock = _lock(folder)
    try:
        _check_free(folder, resume)
        (folder / STARTED_FILE).touch()
        for left_by_a_kill in folder.glob(f"{SCRATCH_PREFIX}*") if resume else ():
            shutil.rmtree(left_by_a_kill)
        yield folder
    except InputError:
        if not was_started:
            (folder / STARTED_FILE).unlink(missing_ok=True)
        raise
    finally:
        if lock.lock_counter == 1:
            with contextlib.suppress(OSError):  # On Windows, the release deletes it.
                (folder / LOCK_FILE).unlink()
        lock.release()
        for path in new_folders:
            with contextlib.suppress(OSError):  # A folder that holds anything stays.
                path.rmdir()


def _lock(folder: Path) -> filelock.BaseFileLock:
    """Make the folder, and keep other processes and threads out until the lock is released."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder.resolve() / LOCK_FILE, is_singleton=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"Another run is training in {folder}. Choose another folder, or wait until it ends."
        ) from None
    except OSError as error:
        raise InputError(
            f"The run's folder {folder} cannot be written: {error.strerror}. Choose another."
        ) from None
    return lock


def _check_free(folder: Path, resume: bool) -> None:
    has_state = (folder / STATE_FILE).exists()
    if has_state and not resume:
        raise InputError(
            f"{folder} already holds a run. Choose another folder, or continue it with --resume."
        )
    if not has_state and (folder / MODEL_FILE).exists():
        raise InputError(f"{folder / MODEL_FILE} already exists. Choose another folder.")
