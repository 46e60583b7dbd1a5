"""Makes the head and the class statistics from the base images' features."""

import numpy as np

from erdfr_jax.config import BaseConfig
from erdfr_jax.data.images import place_in_class
from erdfr_jax.models.head import Head, head_of
from erdfr_jax.training.calibration import likeliest_scale
from erdfr_jax.training.inference import embed_features, logits_of
from erdfr_jax.training.statistics import (
    Statistics,
    class_means,
    measured_statistics,
    scatter,
    unit,
)

MAX_HELD_OUT = 5000


def held_out_of_training(labels: np.ndarray, per_class: int) -> np.ndarray:
    places = place_in_class(labels)
    return (places % 10 == 9) & (places // 10 < per_class)


def prototype_head(features: np.ndarray, labels: np.ndarray, whiten: bool) -> Head:
    features = unit(features)
    means = class_means(features, labels)
    head = head_of(means)
    if whiten:
        # Fewer images than dimensions give a poor covariance, which is then shrunk further.
        shrinkage = max(1, features.shape[1] / max(len(labels) - len(means), 1))
        whitening = scatter(features - means[labels], shrinkage, power=-0.5)
        head = head.replace(centre=means.mean(0), whitening=whitening)
    return head.replace(rows=unit(class_means(embed_features(head, features), labels)))


def fit_base_head(
    features: np.ndarray,
    labels: np.ndarray,
    held_out: np.ndarray,
    trained_rows: np.ndarray | None,
    config: BaseConfig,
) -> tuple[Head, Statistics]:
    """Fits twice: without the held-out images to see how unseen ones fare, then on all."""

    def fit(rows: np.ndarray | slice) -> tuple[Head, np.ndarray]:
        if trained_rows is None:
            head = prototype_head(features[rows], labels[rows], config.whiten)
        else:
            head = head_of(trained_rows)
        return head, embed_features(head, features)

    if not held_out.any():
        held_out = place_in_class(labels) % 5 == 1
    scale, cosines = config.scale, np.empty(0)
    if held_out.any():
        trial, embeddings = fit(~held_out)
        means = unit(class_means(embeddings[~held_out], labels[~held_out]))
        rows = np.flatnonzero(held_out)
        rows = rows[:: -(-len(rows) // MAX_HELD_OUT)]
        cosines = np.sum(embeddings[rows] * means[labels[rows]], 1)
        scale = likeliest_scale(logits_of(trial, embeddings[rows]), labels[rows])
    head, embeddings = fit(slice(None))
    return head.replace(scale=np.float32(scale)), measured_statistics(embeddings, labels, cosines)
