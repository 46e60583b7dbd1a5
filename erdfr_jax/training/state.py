"""What is threaded from one session to the next."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import struct

from erdfr_jax.models.classifier import Classifier
from erdfr_jax.training.statistics import Statistics


class SessionState(struct.PyTreeNode):
    classifier: Classifier
    statistics: Statistics | None  # None once the backbone has moved and left them behind.
    adversaries: Any = None  # The generator and auxiliary model, where they are carried over.


@dataclass(frozen=True)
class Pool:
    """One session's stand-ins for the old classes."""

    embeddings: np.ndarray
    labels: np.ndarray
    images: np.ndarray | None = None  # As the backbone takes them.
    anchored: np.ndarray | None = None  # Where given, these are replayed in place of `embeddings`.

    @property
    def replayed(self) -> np.ndarray:
        return self.embeddings if self.anchored is None else self.anchored
