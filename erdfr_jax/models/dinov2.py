"""The DINOv2 vision transformer, under the names of its Hugging Face checkpoints."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from erdfr_jax.models.layers import Mode, per_channel

PATCH = 14
TRAINED_GRID = 37
HEAD_WIDTH = 64


def bicubic_weights(source: int, target: int) -> np.ndarray:
    """PyTorch's bicubic resize as a [target, source] matrix. JAX's uses another cubic."""
    centres = (np.arange(target) + 0.5) * source / target - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    t, a = np.abs(taps - centres[:, None]), -0.75
    weights = np.where(t <= 1, ((a + 2) * t - a - 3) * t**2 + 1, a * (((t - 5) * t + 8) * t - 4))
    picks = np.eye(source)[taps.clip(0, source - 1).astype(int)]
    return np.einsum("tk,tks->ts", weights, picks).astype(np.float32)


class Patches(nn.Module):
    width: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        batch, grid, zeros = images.shape[0], images.shape[1] // PATCH, nn.initializers.zeros
        name = "patch_embeddings.projection"
        project = nn.Conv(self.width, (PATCH, PATCH), PATCH, "VALID", dtype=images.dtype, name=name)
        first = self.param("cls_token", zeros, (1, 1, self.width))
        places = self.param("position_embeddings", zeros, (1, 1 + TRAINED_GRID**2, self.width))
        resize = bicubic_weights(TRAINED_GRID, grid)
        trained = places[0, 1:].reshape(TRAINED_GRID, TRAINED_GRID, -1)
        resized = jnp.einsum("ai,bj,ijc->abc", resize, resize, trained, precision="highest")
        patches = project(images) + resized[None].astype(images.dtype)
        first = jnp.tile(first + places[:, :1], (batch, 1, 1)).astype(images.dtype)
        return jnp.concatenate([first, patches.reshape(batch, -1, self.width)], 1)


class LayerScale(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        return x * per_channel(self.param("lambda1", nn.initializers.ones, x.shape[-1:]), x)


class Layer(nn.Module):
    class_token_only: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, _, width = x.shape

        def dense(name: str, inputs: Array, features: int = width) -> Array:
            return nn.Dense(features, dtype=x.dtype, name=name)(inputs)

        def heads(name: str, inputs: Array) -> Array:
            projected = dense(f"attention.attention.{name}", inputs)
            return projected.reshape(batch, -1, width // HEAD_WIDTH, HEAD_WIDTH).swapaxes(1, 2)

        y = nn.LayerNorm(dtype=x.dtype, name="norm1")(x)
        keys, values = heads("key", y), heads("value", y)
        if self.class_token_only:
            x, y = x[:, :1], y[:, :1]
        affinity = (heads("query", y) * HEAD_WIDTH**-0.5) @ keys.swapaxes(2, 3)
        attention = nn.softmax(affinity.astype(jnp.float32)).astype(x.dtype)
        y = (attention @ values).swapaxes(1, 2).reshape(x.shape)
        x += LayerScale(name="layer_scale1")(dense("attention.output.dense", y))
        y = dense("mlp.fc1", nn.LayerNorm(dtype=x.dtype, name="norm2")(x), 4 * width)
        y = dense("mlp.fc2", nn.gelu(y, approximate=False))
        return x + LayerScale(name="layer_scale2")(y)


class DinoV2(nn.Module):
    """Gives the class token, so the last layer need not compute the patches' outputs."""

    width: int
    depth: int = 12

    @nn.compact
    def __call__(self, images: Array, mode: Mode) -> Array:
        x = Patches(self.width, name="embeddings")(images)
        for i in range(self.depth):
            x = Layer(class_token_only=i == self.depth - 1, name=f"encoder.layer.{i}")(x)
        return nn.LayerNorm(name="layernorm")(x[:, 0].astype(jnp.float32))
