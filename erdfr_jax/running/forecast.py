"""Compiles a run's long steps ahead of time, and times them to say how long the run will take."""

import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

import jax
import numpy as np

from erdfr_jax.config import Config
from erdfr_jax.data.protocol import Cut
from erdfr_jax.models.classifier import Classifier
from erdfr_jax.models.head import head_of
from erdfr_jax.replay import plan_generator, trains_generator
from erdfr_jax.sessions import Start
from erdfr_jax.training.inference import batch_size_for, features_of
from erdfr_jax.training.parallel import replicate
from erdfr_jax.training.stage import Stage
from erdfr_jax.training.state import SessionState

# The work of making a replay image, and of a training step, in forward passes of the backbone.
SAMPLING_COST = 1.7
TRAINING_COST = 3


def rehearsal_stage(start: Start, cut: Cut, config: Config) -> Stage | None:
    """The generator's stage against a stand-in with the shapes that the base model will have."""
    if not trains_generator(config) or len(cut.classes) == 1:
        return None
    width = start.network.width
    head = head_of(np.ones((len(cut.classes[0]), width))).with_room_for(cut.classes[-1].stop)
    if config.base.rows == "prototypes" and config.base.whiten:
        head = head.replace(centre=np.zeros(width, "f"), whitening=np.eye(width, dtype="f"))
    state = SessionState(Classifier(start.variables, head, start.network), None)
    return plan_generator(state, config, True, np.random.default_rng(0))


def compile_ahead(stage: Stage | None, pool: Executor) -> list[Future]:
    """XLA releases the interpreter's lock, so this overlaps with decoding and other compiling."""
    if stage is None:
        return []
    inputs = *replicate((stage.state, stage.constants)), next(iter(stage.batches(0)))
    steps = dict.fromkeys(stage.program)
    return [pool.submit(lambda step: step.lower(*inputs).compile(), step) for step in steps]


def seconds_for(work: Callable[[], Any]) -> float:
    """The first call pays for set-up, which matters only where the work itself is short."""
    for _ in range(2):
        began = time.perf_counter()
        jax.block_until_ready(work())
        seconds = time.perf_counter() - began
        if seconds > 3 and jax.process_count() == 1 and jax.default_backend() == "cpu":
            break
    return seconds


def iteration_seconds(stage: Stage | None) -> float:
    if stage is None:
        return 0
    placed = stage.placed()
    return seconds_for(lambda: next(placed.iterate(placed.state)))


def expected_seconds(
    start: Start, cut: Cut, config: Config, base: Stage | None, generator: Stage | None, done: int
) -> float:
    """For the sessions from number `done` on, compilation aside."""
    network, incremental = start.network, config.incremental
    side = network.preprocessing.stored_size
    blank = np.zeros((batch_size_for(network, 2), side, side, 3), np.uint8)
    variables = replicate(start.variables)
    each = seconds_for(lambda: features_of(network, variables, blank)) / len(blank)
    sessions = len(cut.classes) - max(done, 1)
    moves = config.method == "finetune" or (
        not incremental.frozen and config.method != "prototypes"
    )
    passes = float(len(cut.test_rows) * (1 + moves * sessions) + (done == 0) * len(cut.rows[0]))
    if moves:
        batch = len(cut.rows[-1]) + incremental.replay_size * (config.method != "finetune")
        passes += TRAINING_COST * sessions * incremental.steps * batch
    rounds = 0
    if generator or config.method == "real_replay":
        settings = config.generator
        passes += SAMPLING_COST * sessions * settings.pool_size
        later = settings.warm_rounds if settings.carry_over else settings.rounds
        rounds = sessions * later + (done <= 1) * (settings.rounds - later)
    training = config.base.steps * iteration_seconds(base) + rounds * iteration_seconds(generator)
    return training + each * passes


def in_words(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"
