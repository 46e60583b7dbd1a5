"""Scores a session on the test images, and describes what was replayed. Nothing flows back."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from erdfr_jax import losses, metrics
from erdfr_jax.atomic import atomically
from erdfr_jax.data.images import LabelledImages, place_in_class
from erdfr_jax.models.classifier import Classifier
from erdfr_jax.training import inference
from erdfr_jax.training.inference import Progress
from erdfr_jax.training.state import Pool, SessionState

SHOWN_PER_CLASS = 4
compiled_entropy = jax.jit(lambda head, x: losses.entropy(head.logits(x), head.live))


@dataclasses.dataclass
class Examiner:
    """Holds the test images, in order of class, and their features while the backbone stands."""

    test: LabelledImages
    features: np.ndarray | None = None

    def examine(self, state: SessionState, progress: Progress) -> tuple[np.ndarray, np.ndarray]:
        """The predictions and the labels of the test images of the classes learned so far."""
        classifier = state.classifier
        network, head = classifier.network, classifier.head
        backbone_moves = state.statistics is None
        if self.features is None or backbone_moves:
            self.features = np.empty((0, network.width), np.float32)
        seen = np.searchsorted(self.test.labels, int(head.classes))
        images = self.test.images[len(self.features) : seen]
        more = inference.features_of(network, classifier.variables, images, progress)
        self.features = np.concatenate([self.features, more])
        embeddings = inference.embed_features(head, self.features)
        return inference.labels_of(head, embeddings), self.test.labels[:seen]


def replay_summary(old: Classifier, pool: Pool | None) -> dict[str, Any]:
    if pool is None:
        return {"coverage": None}
    classes = int(old.head.classes)
    entropies = inference.in_blocks(compiled_entropy, old.head, pool.embeddings)
    top = np.log(classes)
    return {
        "coverage": metrics.coverage(pool.labels, classes),
        "old_classes": classes,
        "replay_entropy": float(entropies.mean()),
        "entropy_histogram": np.histogram(entropies.clip(0, top), 20, (0, top))[0].tolist(),
    }


def save_details(
    path: Path, confusion: np.ndarray, classifier: Classifier, generated: Pool | None
) -> None:
    """What the report draws and results.json has no room for."""
    arrays: dict[str, Any] = {"confusion": confusion}
    if generated and generated.images is not None:
        labels, preprocessing = generated.labels, classifier.network.preprocessing
        shown = np.flatnonzero(place_in_class(labels[: len(generated.images)]) < SHOWN_PER_CLASS)
        stride = -(-preprocessing.size // 112)
        inputs = generated.images[shown, ::stride, ::stride].astype(np.float32)
        pixels = (inputs * preprocessing.std + preprocessing.mean).clip(0, 1)
        arrays |= {"images": (255 * pixels).astype(np.uint8), "image_labels": labels[shown]}
    with atomically(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, **arrays)
