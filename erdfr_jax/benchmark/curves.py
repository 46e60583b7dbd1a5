"""Training curves, where TensorBoard is installed."""

import time
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import jax

from erdfr_jax.shapes import Scalar

CurvePoint = tuple[str, int, Mapping[str, Scalar]]  # A group, a step, and values by name.


def append_curves(path: Path, points: Sequence[CurvePoint]) -> None:
    """Adds to an event file. TensorBoard's own writer has a thread, which hides a full disk."""
    if not find_spec("tensorboard"):
        return
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        for group, step, values in points:
            scalars = [
                Summary.Value(tag=f"{group}/{name}", simple_value=float(value))
                for name, value in jax.device_get(values).items()
            ]
            event = Event(wall_time=time.time(), step=step, summary=Summary(value=scalars))
            RecordWriter(file).write(event.SerializeToString())
