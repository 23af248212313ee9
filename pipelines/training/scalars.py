"""Curves for TensorBoard."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path


@contextlib.contextmanager
def scalar_log(folder: Path) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
    """Yields `write(step, values)`. It writes at once: on `SummaryWriter`'s thread, a full disk ends in a traceback."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    folder.mkdir(exist_ok=True)
    with (folder / f"events.out.tfevents.{time.time():.6f}.roicache.{os.getpid()}").open("wb") as file:
        records = RecordWriter(file)
        records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

        def write(step: int, values: Mapping[str, float]) -> None:
            summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
            records.write(Event(wall_time=time.time(), step=step, summary=summary).SerializeToString())
            file.flush()

        yield write
