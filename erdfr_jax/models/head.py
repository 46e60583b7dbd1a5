"""The growing head: a fixed capacity of rows and a count of the live ones."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from erdfr_jax.losses import mask_logits, unit

BLOCK = 32


class Head(struct.PyTreeNode):
    """logits = scale * (embed(features) . rows + bias).

    A cosine head takes embeddings and rows to unit length. An imported linear one does not.
    """

    rows: Any  # [capacity, width]
    bias: Any  # [capacity]
    scale: Any
    classes: Any  # How many rows are live. An array, so that growing compiles nothing.
    centre: Any = None  # [width]
    whitening: Any = None  # [width, width]
    cosine: bool = struct.field(pytree_node=False, default=True)

    @property
    def live(self) -> Array:
        return jnp.arange(len(self.rows)) < self.classes

    def normalise(self, vectors: Any) -> Array:
        return unit(vectors) if self.cosine else vectors

    def embed(self, features: Any) -> Array:
        """Backbone features, taken to the space that the rows live in."""
        x = self.normalise(features)
        if self.centre is not None:
            x = x - self.centre[None]
        if self.whitening is not None:
            x = jnp.matmul(x, self.whitening, precision="highest")
        return self.normalise(x)

    def logits(self, embeddings: Any) -> Array:
        scores = jnp.matmul(embeddings, self.normalise(self.rows).T, precision="highest")
        return mask_logits(self.scale * (scores + self.bias[None]), self.live)

    def with_room_for(self, classes: int) -> Self:
        """The same head, its capacity grown by whole blocks if it must be."""
        capacity = max(len(self.rows), -(-classes // BLOCK) * BLOCK)
        return self.replace(rows=padded(self.rows, capacity), bias=padded(self.bias, capacity))


def padded(array: Any, length: int) -> np.ndarray:
    """A copy on the host, with zeros added along the first axis."""
    return np.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1))


def head_of(rows: np.ndarray, scale: float = 1.0) -> Head:
    """A cosine head whose rows are all live."""
    bias = np.zeros(len(rows), np.float32)
    return Head(rows.astype(np.float32), bias, np.float32(scale), np.int32(len(rows)))


def random_rows(count: int, width: int, rng: np.random.Generator) -> np.ndarray:
    return (rng.uniform(-1, 1, (count, width)) / np.sqrt(width)).astype(np.float32)
