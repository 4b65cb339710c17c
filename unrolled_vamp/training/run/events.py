"""TensorBoard's event files, written from the calling thread.

`SummaryWriter` writes from a thread of its own, which on a full disk dies with a traceback and can
leave the run waiting for it. Here that is a plain `OSError`.
"""

import os
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class EventFile:
    """One curve of each tag, for a run that stands at ``step``."""

    def __init__(self, folder: Path, step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
        self._append(file_version="brain.Event:2")
        if step:  # Hides what a stopped run logged after its last save.
            self._append(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, values: dict[str, float], step: int) -> None:
        """Add one point to each of these curves."""
        points = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._append(step=step, summary=Summary(value=points))

    def image(self, tag: str, png: bytes, step: int) -> None:
        """Add a picture."""
        picture = Summary.Value(tag=tag, image=Summary.Image(encoded_image_string=png))
        self._append(step=step, summary=Summary(value=[picture]))

    def _append(self, **fields: Any) -> None:
        with self.path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
