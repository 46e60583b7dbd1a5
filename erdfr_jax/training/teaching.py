"""Turns a session's shots and replay pool into a classifier that knows the new classes."""

import dataclasses

import jax
import numpy as np

from erdfr_jax.config import Config, Favour, IncrementalConfig
from erdfr_jax.data.images import LabelledImages, place_in_class
from erdfr_jax.models.head import random_rows
from erdfr_jax.training import calibration, incremental, optimisers
from erdfr_jax.training.incremental import IncrementalState, Lesson, Samples
from erdfr_jax.training.parallel import new_key, no_batch, pmapped, replicate
from erdfr_jax.training.prototypes import earlier_counts, prototype_rows
from erdfr_jax.training.stage import Loop, Stage
from erdfr_jax.training.state import Pool, SessionState
from erdfr_jax.training.statistics import deviations

FOLDS = 5
MAX_SHOT_BATCH = 256
NOISE_VECTORS = 1021  # A prime, so that a shot meets different ones at any batch size.
# The new rows' rate, in units where the loss's curvature is the same at any scale.
RELATIVE_RATE = 0.05


def shot_weights(state: SessionState, labels: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Weights with a mean of one, under which every class counts alike however many its shots."""
    classes, index = np.unique(labels, return_inverse=True)
    totals = earlier_counts(state, classes) + np.bincount(index, used)
    return (used * len(labels) / (len(classes) * totals[index])).astype(np.float32)


def class_worth(state: SessionState, classes: int, favour: Favour) -> np.ndarray:
    """All classes weigh alike, or for balance the later ones together as much as the base ones."""
    worth = np.ones(classes, np.float32)
    if favour == "balance" and state.statistics:
        base = int(state.statistics.base_classes)
        worth[base:] = base / max(classes - base, 1)
    return worth


def replay_order(pool: Pool, config: IncrementalConfig, rng: np.random.Generator) -> np.ndarray:
    shape = (config.steps, config.replay_size)
    if not config.even_replay:
        return np.resize(rng.permutation(len(pool.labels)), shape)
    chances = 1 / np.bincount(pool.labels)[pool.labels]
    return rng.choice(len(chances), shape, p=chances / chances.sum())


def plan_lesson(
    state: SessionState,
    shots: LabelledImages,
    embeddings: np.ndarray,
    pool: Pool | None,
    config: IncrementalConfig,
    favour: Favour,
    rng: np.random.Generator,
) -> Lesson:
    old, classes, count = state.classifier, np.unique(shots.labels), len(shots.labels)
    frozen, batch = config.frozen, min(count, MAX_SHOT_BATCH)
    total, replay, shot_share = max(int(old.head.classes), classes.max() + 1), None, 1.0
    if pool:
        worth = class_worth(state, total, favour)
        of_old, of_shots = worth[: int(old.head.classes)], worth[classes].sum()
        if config.replay_weight is None:
            shot_share = of_shots / (of_shots + of_old.sum())
            weights = (1 - shot_share) * worth[pool.labels] / of_old.mean()
        else:
            shot_share = batch / (batch + config.replay_weight * config.replay_size)
            weights = np.full(len(pool.labels), 1 - shot_share, np.float32)
        images, order = None if frozen else pool.images, replay_order(pool, config, rng)
        replay = Samples(pool.replayed, images, pool.labels, weights, order)
    new_rate = config.new_rate
    if new_rate is None:
        sharpness = float(old.head.scale) ** 2 * np.square(embeddings).sum(1).mean()
        new_rate = RELATIVE_RATE * len(classes) / (shot_share * sharpness)
    rates = {"new_rows": new_rate, "old_rows": config.old_rate, "backbone": config.backbone_rate}
    weights = np.float32(shot_share) * shot_weights(state, shots.labels, np.ones(count))
    order = np.resize(rng.permutation(count), (config.steps, batch))
    noise = None
    if frozen and config.shot_noise and state.statistics:
        noise = config.shot_noise * deviations(state.statistics, NOISE_VECTORS, rng)
    return Lesson(
        old=old,
        classes=classes,
        total_classes=np.int32(total),
        shots=Samples(
            embeddings, None if frozen else shots.images, shots.labels, weights, order, noise
        ),
        replay=replay,
        rates={group: np.float32(rate) for group, rate in rates.items()},
        key=new_key(rng),
    )


def first_params(
    state: SessionState,
    lesson: Lesson,
    used: np.ndarray,
    config: IncrementalConfig,
    rng: np.random.Generator,
) -> dict[str, object]:
    shots, head = lesson.shots, lesson.old.head
    rows = prototype_rows(state, lesson.classes, shots.embeddings[used], shots.labels[used])
    if config.rows == "random":
        known = lesson.classes < int(head.classes)
        rows = np.where(known[:, None], rows, random_rows(len(rows), rows.shape[1], rng))
    return {"new_rows": rows, **incremental.moving_params(lesson.old, config)}


def first_state(params: dict[str, object]) -> IncrementalState:
    return IncrementalState(np.int32(0), params, optimisers.start(optimisers.sgd(), params))


def moving_stage(
    state: SessionState, lesson: Lesson, config: Config, rng: np.random.Generator
) -> Stage:
    everything = np.ones(len(lesson.shots.labels), bool)
    start = first_state(first_params(state, lesson, everything, config.incremental, rng))
    step = pmapped(
        incremental.incremental_step, config=config.incremental, augmentation=config.augment
    )
    return Stage("incremental", [step], start, lesson, config.incremental.steps)


def teach_moving(
    state: SessionState, lesson: Lesson, config: Config, rng: np.random.Generator, loop: Loop
) -> SessionState:
    """Trains the backbone too, which leaves the class statistics behind."""
    params = jax.device_get(loop(moving_stage(state, lesson, config, rng)).params)
    classifier = incremental.taught(lesson, params)
    return state.replace(classifier=jax.device_get(classifier), statistics=None)


def teach_frozen(
    state: SessionState, lesson: Lesson, config: Config, rng: np.random.Generator
) -> SessionState:
    """Trains the head on all shots and, to calibrate it, once without each fold of them."""
    shots, statistics = lesson.shots, state.statistics
    assert statistics is not None
    calibrating, head = config.favour != "none", lesson.old.head
    if calibrating:
        # Rows trained under an offset would learn to undo it.
        statistics = statistics.replace(offset=calibration.neutral_offset(head, statistics))
    old = lesson.old.replace(head=calibration.with_offset(head, statistics))
    lesson = lesson.replace(old=old)
    # The only photo of a class is never left out.
    alone = np.bincount(shots.labels)[shots.labels] == 1
    fold = np.where(alone, -1, place_in_class(shots.labels) % FOLDS)
    subsets = [np.ones(len(fold), bool)]
    subsets += [fold != i for i in range(FOLDS if calibrating else 0)]
    starts = [first_params(state, lesson, used, config.incremental, rng) for used in subsets]
    whole = shot_weights(state, shots.labels, subsets[0])
    weights = [shots.weights * shot_weights(state, shots.labels, used) / whole for used in subsets]
    head_only = lesson.replace(old=old.replace(variables={}))
    inputs = (
        first_state(jax.tree.map(lambda *x: np.stack(x), *starts)),
        (head_only, np.stack(weights)),
    )
    session = pmapped(incremental.frozen_session, config=config.incremental)
    params, logits = jax.device_get(session(*replicate(inputs), no_batch()))
    classifier = incremental.taught(lesson, {group: x[0] for group, x in params.items()})
    head = jax.device_get(classifier.head)
    statistics = statistics.with_images(shots.embeddings, shots.labels)
    statistics = calibration.with_new_rivals(statistics, head, int(old.head.classes), rng)
    if calibrating and head.classes > statistics.base_classes:
        left_out = np.flatnonzero((fold >= 0) & (shots.labels >= statistics.base_classes))
        logits = logits[1 + fold[left_out], left_out, : int(head.classes)]
        statistics = calibration.calibrated(
            statistics, head, logits, shots.labels[left_out], config.favour, rng
        )
    head = calibration.with_offset(head, statistics)
    return state.replace(classifier=classifier.replace(head=head), statistics=statistics)


def teach_prototypes(
    state: SessionState, embeddings: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> SessionState:
    """The `prototypes` baseline: no training, no replay and no calibration."""
    old, classes = state.classifier.head, np.unique(labels)
    rows = np.array(old.rows)
    rows[classes] = prototype_rows(state, classes, embeddings, labels)
    head = old.replace(rows=rows, classes=np.int32(max(old.classes, classes.max() + 1)))
    if statistics := state.statistics:
        # A later session may calibrate with the left-out shots of an earlier one.
        statistics = statistics.with_images(embeddings, labels)
        statistics = calibration.with_new_rivals(statistics, head, int(old.classes), rng)
    return state.replace(classifier=state.classifier.replace(head=head), statistics=statistics)


def as_finetuning(config: Config) -> Config:
    """The `finetune` baseline: everything trains, at one rate, on the new images alone."""
    rate = config.incremental.finetune_rate
    changed = dataclasses.replace(
        config.incremental, stages="all", new_rate=rate, old_rate=rate, backbone_rate=rate
    )
    return dataclasses.replace(config, incremental=changed)
