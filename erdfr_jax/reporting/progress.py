"""Progress bars, and training curves for TensorBoard."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from erdfr_jax.training.stage import Stage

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


@contextmanager
def counting(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a bar, whose clock starts at its first call."""
    bars: list[tqdm] = []

    def advance(count: int) -> None:
        if not bars:
            bars.append(progress_bar(label, total))
        bars[0].update(count)
        if bars[0].n >= total:
            bars[0].close()

    try:
        yield advance
    finally:
        for bar in bars:
            bar.close()


def loop_with_progress(stage: Stage) -> Any:
    """Runs a stage to its end, under a progress bar, and returns its last state."""
    state = stage.state
    with progress_bar(stage.name, stage.length) as bar:
        for state, _ in stage.iterate(stage.state):  # noqa: B007
            bar.update()
    return state


def append_curves(path: Path, points: Sequence[CurvePoint]) -> None:
    """Adds to an event file. TensorBoard's own writer has a thread, which hides a full disk."""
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
