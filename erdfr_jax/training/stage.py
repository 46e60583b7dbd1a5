"""A stage is a long repetition of compiled steps. A loop is whatever runs one.

Stages are driven from Python, because on the CPU a convolution's gradient is some 25 times
slower inside `lax.scan`, and on accelerators the loop costs nothing while nothing is read back.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from erdfr_jax.training.parallel import no_batch, replicate

Metrics = dict[str, jax.Array]


def no_batches(start: int) -> Iterable[Any]:
    return itertools.repeat(no_batch())


@dataclass(frozen=True)
class Stage:
    name: str
    program: Sequence[Any]  # The pmapped steps of one iteration, in order.
    state: Any
    constants: Any
    length: int
    batches: Callable[[int], Iterable[Any]] = no_batches  # From a given iteration onwards.

    def placed(self) -> "Stage":
        """The same stage with its arrays on the devices, to be run more than once."""
        state, constants = replicate((self.state, self.constants))
        return dataclasses.replace(self, state=state, constants=constants)

    def iterate(self, state: Any, start: int = 0) -> Iterator[tuple[Any, Metrics]]:
        """The state and metrics after each iteration from `start` on."""
        state, constants = replicate((state, self.constants))
        waiting: Metrics = {}
        for _, batch in zip(range(start, self.length), self.batches(start), strict=False):
            metrics: Metrics = {}
            for step in self.program:
                state, more = step(state, constants, batch)
                metrics |= more
            # Staying just one iteration ahead keeps the device busy and progress truthful.
            jax.block_until_ready(waiting)
            waiting = metrics
            yield state, metrics


# Runs a stage to its end and returns its last state.
Loop = Callable[[Stage], Any]
