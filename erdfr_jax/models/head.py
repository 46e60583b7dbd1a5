"""The growing head: a fixed capacity of rows and a count of the live ones."""

from typing import Annotated, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from erdfr_jax.shapes import Features, Scalar, Scores, Tensor
from erdfr_jax.vectors import library_of, mask_logits, unit

BLOCK = 32


def product(left: Tensor, right: Tensor) -> Tensor:
    on_host = library_of(left, right) is np
    return left @ right if on_host else jnp.matmul(left, right, precision="highest")


class Head(struct.PyTreeNode):
    """logits = scale * (cosine(embed(features), rows) + bias)."""

    rows: Annotated[Tensor, "capacity width"]
    bias: Annotated[Tensor, "capacity"]
    scale: Scalar
    classes: Scalar  # How many rows are live. An array, so that growing compiles nothing.
    centre: Annotated[Tensor, "width"] = None
    whitening: Annotated[Tensor, "width width"] = None

    @property
    def live(self) -> Array:
        return jnp.arange(len(self.rows)) < self.classes

    def embed(self, features: Features) -> Features:
        """Backbone features, taken to the space that the rows live in."""
        x = unit(features)
        if self.centre is not None:
            x = x - self.centre[None]
        if self.whitening is not None:
            x = product(x, self.whitening)
        return unit(x)

    def scores(self, embeddings: Features) -> Scores:
        return self.scale * (product(embeddings, unit(self.rows).T) + self.bias[None])

    def logits(self, embeddings: Features) -> Scores:
        """For steps: a column for every row, with the unused ones masked."""
        return mask_logits(self.scores(embeddings), self.live)

    def live_logits(self, embeddings: Features) -> Scores:
        return self.scores(embeddings)[:, : int(self.classes)]

    def with_room_for(self, classes: int) -> Self:
        """The same head, its capacity grown by whole blocks if it must be."""
        capacity = max(len(self.rows), -(-classes // BLOCK) * BLOCK)
        return self.replace(rows=padded(self.rows, capacity), bias=padded(self.bias, capacity))


def padded(array: Tensor, length: int) -> np.ndarray:
    """A copy on the host, with zeros added along the first axis."""
    return np.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1))


def head_of(rows: np.ndarray, scale: float = 1.0) -> Head:
    """A head whose rows are all live."""
    bias = np.zeros(len(rows), np.float32)
    return Head(rows.astype(np.float32), bias, np.float32(scale), np.int32(len(rows)))


def random_rows(count: int, width: int, rng: np.random.Generator) -> np.ndarray:
    return (rng.uniform(-1, 1, (count, width)) / np.sqrt(width)).astype(np.float32)
