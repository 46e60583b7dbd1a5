"""A backbone and a head, and the way from stored pixels to features."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from erdfr_jax.losses import unit
from erdfr_jax.models.backbones import BACKBONES
from erdfr_jax.models.device import has_bfloat16
from erdfr_jax.models.head import Head
from erdfr_jax.models.layers import INFERENCE, Mode, Variables
from erdfr_jax.preprocessing import Preprocessing


@dataclass(frozen=True)
class Network:
    """All that a backbone's program depends on, its weights aside."""

    backbone: str
    preprocessing: Preprocessing
    turns: int = 1  # The features of this many turns of an image are joined end to end.
    precision: str | None = None

    @property
    def width(self) -> int:
        return BACKBONES[self.backbone].width * self.turns

    @property
    def dtype(self) -> Any:
        return jnp.dtype(self.precision or ("bfloat16" if has_bfloat16() else "float32"))

    def products(self) -> AbstractContextManager[Any]:
        """Products traced in here, and their gradients, are as precise as `dtype`.

        Left alone, a TPU rounds float32 operands to bfloat16, and a recent GPU to TF32.
        """
        exact = self.dtype == jnp.float32
        return jax.default_matmul_precision("highest") if exact else nullcontext()

    def normalise(self, pixels: Array) -> Array:
        """Pixels from 0 to 1, as the backbone takes them."""
        mean, std = (
            np.array([[[x]]], np.float32) for x in (self.preprocessing.mean, self.preprocessing.std)
        )
        return ((pixels - mean) / std).astype(self.dtype)

    def prepare(self, images: Array) -> Array:
        """The test transform of stored images."""
        size = self.preprocessing.size
        margin = (images.shape[1] - size) // 2
        crops = images[:, margin : margin + size, margin : margin + size]
        return self.normalise(crops.astype(jnp.float32) / 255)

    def apply(
        self, variables: Variables, inputs: Array, mode: Mode = INFERENCE
    ) -> tuple[Array, Variables]:
        """Features, and what batch norm recorded: `batch_stats` in training, otherwise `gaps`."""
        if self.turns > 1:
            turned = [jnp.rot90(inputs, 4 * i // self.turns, (1, 2)) for i in range(self.turns)]
            inputs = jnp.stack(turned, 1).reshape(-1, *inputs.shape[1:])
        with self.products():
            features, recorded = BACKBONES[self.backbone].module.apply(
                variables, inputs, mode, mutable="batch_stats" if mode.train else "gaps"
            )
        if self.turns > 1:
            features = unit(features).reshape(-1, self.width)
        return features, dict(recorded)


class Classifier(struct.PyTreeNode):
    variables: Variables
    head: Head
    network: Network = struct.field(pytree_node=False)

    def embed(self, inputs: Array) -> Array:
        return self.head.embed(self.network.apply(self.variables, inputs)[0])
