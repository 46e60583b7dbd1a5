"""Progress bars, and training curves for TensorBoard."""

import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

CurvePoint = tuple[str, int, Mapping[str, Any]]  # A group, a step, and values by name.


def progress_bar(label: str, total: int, done: int = 0) -> tqdm:
    """Redrawn often on a terminal, and seldom into a log file."""
    live = sys.stderr.isatty()
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        leave=False,
        delay=0.5 if live else 5,
        mininterval=0.2 if live else 5,
        miniters=1,
        disable=jax.process_index() > 0,
    )


class CurveWriter:
    """One process's event file. SummaryWriter writes from a thread, which hides a full disk."""

    def __init__(self, folder: Path) -> None:
        from tensorboardX.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        self.records = RecordWriter(str(folder / f"events.out.tfevents.{time.time():.3f}"))

    def write(self, points: Sequence[CurvePoint]) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        for group, step, values in points:
            scalars = [
                Summary.Value(tag=f"{group}/{name}", simple_value=float(value))
                for name, value in jax.device_get(values).items()
            ]
            event = Event(wall_time=time.time(), step=step, summary=Summary(value=scalars))
            self.records.write(event.SerializeToString())
        self.records.flush()
