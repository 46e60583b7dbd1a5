"""Classifies photos, and scores a model on labelled ones."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from erdfr_jax import metrics
from erdfr_jax.data.folders import class_folders, labelled_paths, photos_in
from erdfr_jax.data.photos import CHUNK, decode_each
from erdfr_jax.errors import UserError, first_few
from erdfr_jax.shapes import Features
from erdfr_jax.storage.model_folder import Model
from erdfr_jax.system.paths import PathLike, local_path
from erdfr_jax.system.progress import counting
from erdfr_jax.training.embedding import features_of
from erdfr_jax.training.parallel import replicate

OnError = Callable[[UserError], None]


@dataclass(frozen=True)
class Prediction:
    path: str
    label: str
    probability: float
    top: list[tuple[str, float]]  # The likeliest classes and their probabilities, best first.


@dataclass(frozen=True)
class Evaluation:
    """In percent. Base classes are the model's first ones, and novel ones were learned later."""

    accuracy: float
    base_accuracy: float | None
    novel_accuracy: float | None
    harmonic_mean: float | None
    per_class: dict[str, float]
    photos: int
    skipped_classes: list[str]  # Folders whose names the model does not have.


def fail(error: UserError) -> None:
    raise error


def photo_features(
    model: Model, paths: Sequence[Path], on_error: OnError
) -> Iterator[tuple[Sequence[Path], Features]]:
    """The readable photos and their features, with only a chunk in memory at a time."""
    network, variables = model.learner.network, model.learner.variables
    variables = variables if network.backbone.on_host else replicate(variables)

    def readable() -> Iterator[tuple[Path, np.ndarray]]:
        photos = decode_each(paths, network.preprocessing)
        for path, pixels in zip(paths, photos, strict=True):
            if isinstance(pixels, UserError):
                on_error(pixels)
            else:
                yield path, pixels

    stream = readable()
    with counting("photos", len(paths)) as progress:
        while chunk := list(itertools.islice(stream, CHUNK)):
            names, pixels = zip(*chunk, strict=True)
            yield names, features_of(network, variables, np.stack(pixels), progress)


def photo_logits(
    model: Model, paths: Sequence[Path], on_error: OnError
) -> Iterator[tuple[Path, np.ndarray]]:
    for names, features in photo_features(model, paths, on_error):
        yield from zip(names, np.asarray(model.learner.score(features)), strict=True)


def photo_files(paths: PathLike | Iterable[PathLike], on_error: OnError) -> list[Path]:
    files: list[Path] = []
    for item in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = local_path(item)
        found = list(photos_in(path)) if path.is_dir() else [path]
        if not found:
            on_error(UserError(f"{path} holds no photos"))
        files += found
    return files


def embed(model: Model, paths: PathLike | Iterable[PathLike]) -> Features:
    """The backbone's features of photos and folders of photos, a row for each."""
    chunks = [features for _, features in photo_features(model, photo_files(paths, fail), fail)]
    return np.concatenate([np.empty((0, model.learner.network.width), np.float32), *chunks])


def predict(
    model: Model, paths: PathLike | Iterable[PathLike], *, top: int = 5, on_error: OnError = fail
) -> list[Prediction]:
    """Classifies photos and folders of photos.

    A bad file raises `UserError`. Given `on_error`, it is passed there, and the rest are done.
    """
    if top < 1:
        raise UserError(f"top must be 1 or more, not {top}.")
    predictions = []
    for path, logits in photo_logits(model, photo_files(paths, on_error), on_error):
        weights = np.exp(logits.astype(float) - logits.max())
        best = np.argsort(-logits, kind="stable")[:top]
        ranked = [(model.class_names[i], float(weights[i] / weights.sum())) for i in best]
        predictions.append(Prediction(str(path), *ranked[0], ranked))
    return predictions


def evaluate(model: Model, photos: PathLike) -> Evaluation:
    """Scores the model, among all its classes, on a folder with one folder for each class."""
    found, known = class_folders(local_path(photos)), set(model.class_names)
    classes = {name: paths for name, paths in found.items() if name in known}
    if not classes:
        raise UserError(
            f"No folder in {photos} is named for a class of the model, such as "
            f"{first_few(model.class_names, 3)}."
        )
    paths, label_list = labelled_paths(classes, model.class_names)
    labels = np.array(label_list)
    predictions = np.array([logits.argmax() for _, logits in photo_logits(model, paths, fail)])
    right, counts = np.bincount(labels, predictions == labels), np.bincount(labels)
    return Evaluation(
        **metrics.session_metrics(predictions, labels, model.history[0]["classes"]),
        per_class={
            model.class_names[i]: 100 * float(right[i] / counts[i]) for i in np.unique(labels)
        },
        photos=len(labels),
        skipped_classes=[name for name in found if name not in known],
    )
