"""A long job as numbered pieces, which ``torchrun``'s ranks share and ``--resume`` reuses.

Each finished piece is stored whole in a folder beside the output. The folder's name holds a digest
of the inputs, so pieces of different jobs never mix. It is deleted once the output is written.
"""

import contextlib
import datetime
import functools
import glob
import hashlib
import io
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, distributed

from unrolled_vamp.core.entries import MAX_MATRIX_ENTRIES
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.runner import Item, Result, Runner
from unrolled_vamp.io.arrays import split_spec
from unrolled_vamp.io.atomic import atomic_write, expand_home
from unrolled_vamp.io.checkpoint import locate
from unrolled_vamp.operators.sharded import Sharded
from unrolled_vamp.operators.streamed import LARGEST_TO_LOAD, Streamed

_PATIENCE = datetime.timedelta(days=30)  # For the other ranks' pieces. A dead rank shows at once.
_DIGEST_BYTES = 6


class Job(Runner):
    """Deals the pieces out to the ranks, and skips those that an earlier run has stored."""

    shows_progress = True
    shares_rows = False
    """Whether all ranks work on every piece, each with its own rows of the matrix."""

    def __init__(self, options: Mapping[str, Any], rank: int, ranks: int) -> None:
        self.rank, self.ranks, self.resumes = rank, ranks, options["resume"]
        self.out = expand_home(options["out"])
        self.folder = self.out.parent / f"{self.out.name}.{self._agreed(_digest, options)}.pieces"
        if self.resumes and (others := self.folders()) and self.folder not in others:
            raise InputError(
                f"{others[0]} holds a job with other inputs or options. Give the same ones, or "
                "leave out --resume to start again."
            )

    def folders(self) -> list[Path]:
        """The folders of all unfinished jobs that have this output."""
        digest = "[0-9a-f]" * 2 * _DIGEST_BYTES
        return sorted(self.out.parent.glob(f"{glob.escape(self.out.name)}.{digest}.pieces"))

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        if len(items) == self.ranks == 1 and not self.resumes:  # The output itself follows at once.
            return super().map(work, items)
        numbers = range(self.done, self.done + len(items))
        paths = {number: self.folder / f"{number}.pt" for number in numbers}
        left = self._agreed(
            lambda: [n for n in numbers if not (self.resumes and paths[n].exists())]
        )
        own = left if self.shares_rows else left[self.rank :: self.ranks]
        is_quiet = len(own) < 2 or not self.shows_progress
        for self.done in track(
            own, "Reconstructing", console=Console(stderr=True), disable=is_quiet
        ):
            result = work(items[self.done - numbers.start])
            if self.rank == 0 or not self.shares_rows:
                _store(paths[self.done], result)
                shutil.rmtree(self.folder / "products", ignore_errors=True)
        self.done = numbers.stop
        self._wait()
        return map(_load, paths.values())

    def finish(self) -> None:
        self._wait()
        if self.rank:
            raise SystemExit(0)

    def operator(self, matrix: Any, pieces: int) -> Any:
        """The operator for a large matrix on disk, in a job of so many pieces.

        The ranks share its rows, unless each can hold it and has a piece of its own to work on.
        """
        rows, columns = matrix.shape
        is_huge = rows * columns > MAX_MATRIX_ENTRIES
        self.shares_rows = self.ranks > 1 and (is_huge or pieces < self.ranks <= rows)
        own = slice(rows * self.rank // self.ranks, rows * (self.rank + 1) // self.ranks)
        operator: Any = Sharded(matrix, own) if self.shares_rows else Streamed(matrix)
        if is_huge:
            operator.multiply = functools.partial(self._recall, operator.multiply)
        return operator

    def _recall(self, multiply: Callable[..., Tensor], values: Tensor, is_adjoint: bool) -> Tensor:
        """A product, which is stored under a digest of its input until its piece is finished.

        One piece of a huge matrix may take hours, nearly all in its products. The solver is
        deterministic, so a resumed piece asks for the same ones, and soon is where it was stopped.
        """
        digest = hashlib.sha256(values.numpy(force=True).tobytes()).hexdigest()
        shape = "x".join(map(str, values.shape))
        path = self.folder / "products" / f"{digest}-{shape}-{values.dtype}-{is_adjoint}.pt"
        stored = self._agreed(lambda: _load(path) if self.resumes and path.exists() else None)
        if stored is not None:
            return stored.to(values.device)
        result = multiply(values, is_adjoint)
        if self.rank == 0:
            _store(path, result)
        return result

    def _agreed(self, find: Callable[..., Any], *arguments: Any) -> Any:
        """What the first rank finds, on every rank."""
        found = [None if self.rank else find(*arguments)]
        if self.ranks > 1:
            distributed.broadcast_object_list(found)
        return found[0]

    def _wait(self) -> None:
        if self.ranks > 1:
            distributed.monitored_barrier(timeout=_PATIENCE)


@contextlib.contextmanager
def running(options: Mapping[str, Any]) -> Iterator[Job]:
    """The job that the options describe. Of ``torchrun``'s ranks, only the first may print."""
    rank, ranks = 0, int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
    with contextlib.ExitStack() as afterwards:
        if ranks > 1:
            distributed.init_process_group("gloo")
            afterwards.callback(distributed.destroy_process_group)
            rank = distributed.get_rank()
            if options["device"] == "cuda":
                local_rank = int(os.environ.get("LOCAL_RANK", 0))
                torch.cuda.set_device(local_rank % torch.cuda.device_count())
        if rank:
            logging.disable()
            afterwards.enter_context(contextlib.redirect_stdout(io.StringIO()))
            afterwards.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield (job := Job(options, rank, ranks))
        for folder in job.folders():
            shutil.rmtree(folder)


def _digest(options: Mapping[str, Any]) -> str:
    """A digest of all that decides the results: the options, and the files that they name."""
    facts: list[Any] = []
    for name in sorted(options.keys() - {"out", "resume", "as_json", "device"}):
        value = options[name]
        with contextlib.suppress(InputError):  # Many options name no file.
            if isinstance(value, str):
                path, variable = (locate(value), None) if name == "model" else split_spec(value)
                value = variable, _identity(path)
        facts.append((name, value))
    return hashlib.blake2b(repr(facts).encode(), digest_size=_DIGEST_BYTES).hexdigest()


def _identity(path: Path) -> Any:
    """A small file's digest. A large one is not read for this: its size and time stand for it."""
    if (status := path.stat()).st_size > LARGEST_TO_LOAD:
        return status.st_size, status.st_mtime_ns
    return hashlib.sha256(path.read_bytes()).digest()


def _store(path: Path, result: Any) -> None:
    with atomic_write(path, overwrite=True) as temporary, temporary.open("wb") as stream:
        torch.save(result, stream)


def _load(path: Path) -> Any:
    try:
        # A piece's place in a scan is an index, which may hold these. Nothing else is unpickled.
        with torch.serialization.safe_globals([slice, (..., "builtins.Ellipsis")]):  # type: ignore[list-item]
            return torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise InputError(f"{path} is missing. All ranks must share the folder of --out.") from None
    except Exception as error:  # Torch has many ways to report a damaged file.
        raise InputError(f"{path} cannot be read. Delete it, and add --resume.") from error
