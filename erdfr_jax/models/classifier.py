"""A backbone at work: the way from stored pixels to features, and on to a head."""

import dataclasses
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from erdfr_jax.config.preprocessing import Preprocessing
from erdfr_jax.models.backbone import Backbone, layout
from erdfr_jax.models.device import cpu_has_bfloat16, has_bfloat16
from erdfr_jax.models.head import Head
from erdfr_jax.models.layers import INFERENCE, Mode
from erdfr_jax.models.products import WIDE
from erdfr_jax.shapes import Tensor, Variables
from erdfr_jax.vectors import unit


@dataclass(frozen=True)
class Network:
    """All that a backbone's program depends on, its weights aside."""

    backbone: Backbone
    preprocessing: Preprocessing
    rotations: int = 1  # The features of this many rotations of an image are joined end to end.
    precision: str | None = None

    @property
    def shapes(self) -> Variables:
        return layout(self.backbone, self.preprocessing.size)[0]

    @property
    def width(self) -> int:
        known = self.backbone.module.feature_width if self.backbone.is_ours else None
        return (known or layout(self.backbone, self.preprocessing.size)[1]) * self.rotations

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(self.precision or ("bfloat16" if has_bfloat16() else "float32"))

    @property
    def mixed(self) -> bool:
        """Whether wide products round their operands to bfloat16, while all else is float32."""
        return self.precision is None and jax.default_backend() == "cpu" and cpu_has_bfloat16()

    @property
    def arithmetic(self) -> str:
        return "float32, bfloat16 products" if self.mixed else self.dtype.name

    def rounded(self, variables: Variables) -> Variables:
        """For weights that will not train: rounded once, if every product would round them."""

        def leaf(path: tuple, array: np.ndarray) -> np.ndarray:
            is_wide = path[-1].key == "kernel" and array.shape[-2] >= WIDE
            return np.asarray(array).astype(jnp.bfloat16) if is_wide else array

        rounds = self.mixed and self.backbone.is_ours
        return jax.tree.map_with_path(leaf, variables) if rounds else variables

    def products(self) -> AbstractContextManager[object]:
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
        inputs = (pixels - mean) / std
        return (inputs[..., ::-1] if self.preprocessing.bgr else inputs).astype(self.dtype)

    def at_stored_size(self, images: Array) -> Array:
        """CIFAR's and the digits' images are kept as they come, and resized batch by batch."""
        side, method = self.preprocessing.stored_size, self.preprocessing.interpolation
        if images.shape[1] == side:
            return images
        shape = len(images), side, side, 3
        return jax.image.resize(images.astype(jnp.float32), shape, method).clip(0, 255)

    def prepare(self, images: Tensor) -> Tensor:
        """The test transform of stored images."""
        size = self.preprocessing.size
        margin = (self.preprocessing.stored_size - size) // 2
        crops = self.at_stored_size(images)[:, margin : margin + size, margin : margin + size]
        return self.normalise(crops.astype(np.float32) / 255)

    def apply(
        self, variables: Variables, inputs: Tensor, mode: Mode = INFERENCE
    ) -> tuple[Array, Variables]:
        """Features, and what batch norm recorded."""
        count = inputs.shape[0]
        if self.rotations > 1:
            inputs = jnp.stack(rotated(inputs, self.rotations), 1).reshape(-1, *inputs.shape[1:])
        with self.products():
            features, recorded = self.backbone.apply(
                variables, inputs, dataclasses.replace(mode, mixed=self.mixed)
            )
        return unit(features).reshape(count, -1) if self.rotations > 1 else features, recorded


def rotated(images: Array, rotations: int) -> list[Array]:
    return [jnp.rot90(images, 4 * i // rotations, (1, 2)) for i in range(rotations)]


class Classifier(struct.PyTreeNode):
    variables: Variables
    head: Head
    network: Network = struct.field(pytree_node=False)

    def embed(self, inputs: Array) -> Array:
        return self.head.embed(self.network.apply(self.variables, inputs)[0])
