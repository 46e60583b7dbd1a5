"""The algorithm: session 0, and then the same function for every later session."""

from dataclasses import dataclass

import jax
import numpy as np

from erdfr_jax.config import Config
from erdfr_jax.data.images import LabelledImages, place_in_class
from erdfr_jax.models.classifier import Classifier, Network
from erdfr_jax.models.head import random_rows
from erdfr_jax.models.layers import Variables
from erdfr_jax.replay import Replay
from erdfr_jax.training import teaching
from erdfr_jax.training.base import base_stage
from erdfr_jax.training.base_head import fit_base_head, held_out_of_training
from erdfr_jax.training.calibration import with_offset
from erdfr_jax.training.inference import Progress, embeddings_of, features_of
from erdfr_jax.training.stage import Loop, Stage
from erdfr_jax.training.state import Pool, SessionState
from erdfr_jax.training.statistics import class_means, unit


def learn_session(
    state: SessionState,
    shots: LabelledImages,
    replay: Replay | None,
    config: Config,
    rng: np.random.Generator,
    loop: Loop,
    progress: Progress | None = None,
) -> tuple[SessionState, Pool | None]:
    """Learns the classes in `shots`. Old classes reach it only through `replay`."""
    state = ready_for(state, shots.labels.max() + 1, config)
    embeddings = embeddings_of(state.classifier, shots.images, progress)
    if config.method == "prototypes":
        return teaching.teach_prototypes(state, embeddings, shots.labels, rng), None
    if config.method == "finetune":
        config = teaching.as_finetuning(config)
    if config.incremental.frozen and config.incremental.mirror and config.augment.flip:
        embeddings = (embeddings + embeddings_of(state.classifier, shots.images[:, :, ::-1])) / 2

    # 1. Train the generator against the frozen old model, which labels what it generates.
    state, pool = replay(state, rng, loop) if replay else (state, None)
    # 2. Train on the shots and the replayed samples together, with plain cross-entropy.
    lesson = teaching.plan_lesson(
        state, shots, embeddings, pool, config.incremental, config.favour, rng
    )
    if config.incremental.frozen:
        return teaching.teach_frozen(state, lesson, config, rng), pool
    return teaching.teach_moving(state, lesson, config, rng, loop), pool


def ready_for(state: SessionState, classes: int, config: Config) -> SessionState:
    """The same model, with room for `classes` and the scale that sessions train at."""
    head = state.classifier.head.with_room_for(classes)
    if state.statistics:
        head = with_offset(head, state.statistics)
    if config.incremental.scale and head.cosine:
        head = head.replace(scale=np.float32(config.incremental.scale))
    return state.replace(classifier=state.classifier.replace(head=head))


@dataclass(frozen=True)
class Start:
    """The weights that session 0 starts from."""

    network: Network
    variables: Variables
    origin: str  # "random", "pretrained", or "trained" on the base classes already
    rows: np.ndarray | None = None  # A trained model's head.
    held_out: int = 0  # The images of each class that a trained model never saw.


def plan_base(
    start: Start, data: LabelledImages, config: Config, rng: np.random.Generator
) -> Stage | None:
    if start.origin == "trained" or not config.base.steps:
        return None
    classes, width = data.labels.max() + 1, start.network.width // start.network.turns
    rows = random_rows(classes * config.base.rotations, width, rng)
    training = np.flatnonzero(~held_out_of_training(data.labels, config.base.held_out))
    if start.origin == "pretrained":
        # A random head would wreck the features before it had learned anything.
        few = training[place_in_class(data.labels[training]) < 10]
        features = features_of(start.network, start.variables, data.images[few])
        rows[:classes] = unit(class_means(unit(features[:, :width]), data.labels[few]))
    return base_stage(start.network, start.variables, rows, data, training, config, rng)


def learn_base(
    start: Start,
    stage: Stage | None,
    data: LabelledImages,
    config: Config,
    loop: Loop,
    progress: Progress | None = None,
) -> SessionState:
    """Session 0: runs the planned training, if any, and fits the head and the class statistics."""
    variables, rows = start.variables, start.rows
    held_out = held_out_of_training(data.labels, config.base.held_out if stage else start.held_out)
    if stage:
        trained = jax.device_get(loop(stage))
        variables, rows = trained.variables, trained.params["rows"][: data.labels.max() + 1]
    features = features_of(start.network, variables, data.images, progress)
    rows = rows if config.base.rows == "trained" else None
    head, statistics = fit_base_head(features, data.labels, held_out, rows, config.base)
    return SessionState(Classifier(variables, head, start.network), statistics)
