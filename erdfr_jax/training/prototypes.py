"""Head rows made from class means: the baseline, and where training starts."""

import numpy as np

from erdfr_jax.models.head import Head, padded
from erdfr_jax.training.state import SessionState
from erdfr_jax.training.statistics import class_means, class_sums, unit, usual_lead

# Shots lie closer to their own mean than unseen images do, so they start with a larger lead.
SHOT_LEAD = 1.5


def earlier_counts(state: SessionState, classes: np.ndarray) -> np.ndarray:
    """How many images each of these classes has been taught with before."""
    known = state.statistics.counts if state.statistics else np.zeros(0, np.float32)
    return padded(known, max(len(known), classes.max() + 1))[classes]


def rows_of_means(head: Head, means: np.ndarray) -> np.ndarray:
    if head.cosine:
        return unit(means)
    # A linear row's length sets its logits, which must compete fairly with the old ones.
    lead = SHOT_LEAD * usual_lead(int(head.classes))
    return means * lead / np.square(means).sum(1, keepdims=True)


def prototype_rows(
    state: SessionState, classes: np.ndarray, embeddings: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Each class's mean embedding. The row of a known class stands in for its earlier images."""
    head = state.classifier.head
    known, index = classes < int(head.classes), np.searchsorted(classes, labels)
    sums = class_sums(embeddings, index, len(classes))
    before = np.asarray(head.rows)[classes[known]]
    rows = rows_of_means(head, class_means(embeddings, index))
    if state.statistics:
        lengths = np.linalg.norm(state.statistics.means[classes[known]], axis=1)
        sums[known] += unit(before) * (lengths * earlier_counts(state, classes)[known])[:, None]
    length = 1 if head.cosine else np.linalg.norm(before, axis=1, keepdims=True)
    rows[known] = unit(sums[known]) * length
    return rows
