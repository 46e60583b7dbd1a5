"""Progress bars."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
from tqdm import tqdm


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
