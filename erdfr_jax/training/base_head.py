"""Makes the head and the class statistics from the base images' features."""

import numpy as np
from scipy.special import log_softmax

from erdfr_jax.config import BaseConfig
from erdfr_jax.data.images import place_in_class
from erdfr_jax.models.head import Head, head_of
from erdfr_jax.training.inference import embed_features, logits_of
from erdfr_jax.training.statistics import (
    Statistics,
    class_means,
    measured_statistics,
    scatter,
    spectrum,
    unit,
)

MAX_HELD_OUT = 5000
SCALES = np.geomspace(2, 128, 37)
# The least shrinkage of a covariance, times its dimensions over its degrees of freedom.
LEAST_SHRINKAGE = 1.5
# However many the images: a direction that no base class uses must not drown the others.
SHRINKAGE_FLOOR = 0.005


def held_out_of_training(labels: np.ndarray, per_class: int) -> np.ndarray:
    places = place_in_class(labels)
    return (places % 10 == 9) & (places // 10 < per_class)


def likeliest_scale(cosines: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The scale under which held-out images are likeliest, and their summed log-likelihood."""
    # As in Platt scaling, one imagined mistake keeps a faultless sample from claiming certainty.
    doubt = 1 / (len(labels) + 2)

    def likelihood(scale: float) -> float:
        logs = log_softmax(np.float32(scale) * cosines, axis=1)
        return (1 - doubt) * logs[np.arange(len(labels)), labels].sum() + doubt * logs.mean(1).sum()

    best, scale = max((likelihood(scale), scale) for scale in SCALES)
    return float(scale), float(best)


def likeliest_shrinkage(
    features: np.ndarray, labels: np.ndarray, held_out: np.ndarray, scored: np.ndarray
) -> float:
    """How far whitening shrinks the covariance: as its sampling error needs, or up to halfway.

    Backbones differ. One trained briefly hides much in its faint directions, and one trained to
    the end has only noise there. The held-out rows `scored` tell which this one is.
    """
    freedom = max(len(labels) - labels.max() - 1, 1)
    least = max(float(LEAST_SHRINKAGE * features.shape[1] / freedom), SHRINKAGE_FLOOR)
    if least >= 1 or not len(scored):
        return least
    features = unit(features)
    means = class_means(features[~held_out], labels[~held_out])
    values, axes = spectrum(features[~held_out] - means[labels[~held_out]])
    unseen, rows = ((x - means.mean(0)) @ axes for x in (features[scored], means))

    def worth(shrinkage: float) -> float:
        lengths = np.sqrt(values + shrinkage)
        cosines = unit(unseen / lengths) @ unit(rows / lengths).T
        # The second term settles a near tie, as when every held-out image is easy.
        return likeliest_scale(cosines, labels[scored])[1] - np.log(shrinkage)

    return float(max(np.geomspace(least, 1, 5), key=worth))


def prototype_head(features: np.ndarray, labels: np.ndarray, shrinkage: float | None) -> Head:
    """Given a shrinkage, the head centres and whitens."""
    features = unit(features)
    means = class_means(features, labels)
    head = head_of(means)
    if shrinkage:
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
    if not held_out.any():
        held_out = place_in_class(labels) % 5 == 1
    scored = np.flatnonzero(held_out)[:: 1 + held_out.sum() // (MAX_HELD_OUT + 1)]
    whiten = config.whiten and trained_rows is None
    shrinkage = likeliest_shrinkage(features, labels, held_out, scored) if whiten else None

    def fit(rows: np.ndarray | slice) -> tuple[Head, np.ndarray]:
        if trained_rows is None:
            head = prototype_head(features[rows], labels[rows], shrinkage)
        else:
            head = head_of(trained_rows)
        return head, embed_features(head, features)

    scale, cosines = config.scale, np.empty(0)
    if len(scored):
        trial, embeddings = fit(~held_out)
        means = unit(class_means(embeddings[~held_out], labels[~held_out]))
        cosines = np.sum(embeddings[scored] * means[labels[scored]], 1)
        scale = likeliest_scale(logits_of(trial, embeddings[scored]), labels[scored])[0]
    head, embeddings = fit(slice(None))
    return head.replace(scale=np.float32(scale)), measured_statistics(embeddings, labels, cosines)
