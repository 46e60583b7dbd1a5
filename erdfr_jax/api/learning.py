"""Makes a model from folders of photos, and teaches it more, through the benchmarks' sessions."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from erdfr_jax import replay, sessions
from erdfr_jax.config import LEARN_FLAGS, TRAIN_FLAGS, Favour
from erdfr_jax.data.folders import class_folders, decoded_classes
from erdfr_jax.errors import UserError
from erdfr_jax.flagfiles import photo_config
from erdfr_jax.paths import PathLike, local_path
from erdfr_jax.reporting.progress import counting, loop_with_progress
from erdfr_jax.starting import pretrained_source, untrained_start
from erdfr_jax.storage.model_folder import Model, event
from erdfr_jax.training.calibration import accuracy_lost
from erdfr_jax.training.state import SessionState
from erdfr_jax.training.statistics import statistics_from_rows, unit


@dataclass(frozen=True)
class Effect:
    """What `learn` did. `old_accuracy_lost` is in points, estimated from class statistics."""

    added: tuple[str, ...]
    improved: tuple[str, ...]
    old_accuracy_lost: float | None  # None where the backbone moved, which voids the statistics.
    most_alike: dict[str, list[tuple[str, float]]]  # Old classes, and their rows' cosines.


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def photo_counts(classes: Mapping[str, Sequence[Path]]) -> dict[str, int]:
    return {name: len(photos) for name, photos in classes.items()}


def train(
    photos: PathLike, *, backbone: str | None = None, settings: Mapping[str, Any] | None = None
) -> Model:
    """A model of the classes in `photos`, a folder with one folder for each class.

    `settings` holds flags of `erdfr train` by name, such as `{"base.steps": 300}`.
    """
    config = photo_config({**(settings or {}), **given(backbone=backbone)}, TRAIN_FLAGS)
    classes = class_folders(local_path(photos))
    if len(classes) < 2:
        raise UserError(f"{photos} holds one class folder, and a classifier needs two or more.")
    start = untrained_start(config)
    data = decoded_classes(classes, list(classes), start.network.preprocessing)
    stage = sessions.plan_base(start, data, config, np.random.default_rng([config.seed, 0]))
    with counting("photos", len(data.labels)) as progress:
        state = sessions.learn_base(start, stage, data, config, loop_with_progress, progress)
    source = pretrained_source(config)
    first = event(
        "train", len(classes), pretrained=source and Path(source).name, photos=photo_counts(classes)
    )
    return Model(state, tuple(classes), (first,))


def learn(
    model: Model,
    photos: PathLike,
    *,
    favour: Favour | None = None,
    settings: Mapping[str, Any] | None = None,
) -> tuple[Model, Effect]:
    """A new model that also knows the classes in `photos`. A known name improves that class.

    `settings` holds flags of `erdfr learn` by name, such as `{"generator.space": "pixels"}`.
    """
    config = photo_config({**(settings or {}), **given(favour=favour)}, LEARN_FLAGS)
    classes = class_folders(local_path(photos))
    added = new_names(list(classes), model.class_names)
    names, old = model.class_names + added, with_statistics(model.state, config.precision)
    shots = decoded_classes(classes, names, old.classifier.network.preprocessing)
    rng = np.random.default_rng([config.seed, len(model.history)])
    with counting("photos", len(shots.labels)) as progress:
        state, _ = sessions.learn_session(
            old, shots, replay.data_free(config), config, rng, loop_with_progress, progress
        )
    state = jax.device_get(state.replace(adversaries=None))
    heads = old.classifier.head, state.classifier.head
    lost = state.statistics and accuracy_lost(*heads, state.statistics, rng)
    effect = Effect(
        added,
        improved=tuple(name for name in classes if name not in added),
        old_accuracy_lost=lost,
        most_alike=most_alike(state, names, len(model.class_names)),
    )
    space = config.generator.space if config.method == "erdfr" else None
    entry = event(
        "learn", len(names), method=config.method, replay=space, photos=photo_counts(classes)
    )
    return Model(state, names, (*model.history, entry)), effect


def new_names(names: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    added = tuple(name for name in names if name not in known)
    spellings = {name.casefold().strip(): name for name in known}
    for name in added:
        if twin := spellings.get(name.casefold().strip()):
            raise UserError(
                f"The model has a class {twin!r}, and there is a folder {name!r}. Spell it the "
                "same to improve that class, or name it apart to add a new one."
            )
    return added


def with_statistics(state: SessionState, precision: str | None) -> SessionState:
    """A model whose backbone has moved has no statistics, so they come from its rows."""
    classifier = state.classifier
    network = dataclasses.replace(classifier.network, precision=precision)
    statistics = state.statistics or statistics_from_rows(classifier.head)
    return SessionState(classifier.replace(network=network), statistics)


def most_alike(
    state: SessionState, names: Sequence[str], old_classes: int
) -> dict[str, list[tuple[str, float]]]:
    rows = unit(state.classifier.head.rows[: len(names)])
    return {
        name: [(names[i], float(cosines[i])) for i in np.argsort(-cosines)[:3]]
        for name, cosines in zip(
            names[old_classes:], rows[old_classes:] @ rows[:old_classes].T, strict=True
        )
    }
