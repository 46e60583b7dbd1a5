"""The vision transformer, under the names of DINOv2's checkpoints in transformers.

Reference: Dosovitskiy et al., "An Image is Worth 16x16 Words", ICLR 2021.
"""

import functools
import math
from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from erdfr_jax.config.preprocessing import Preprocessing
from erdfr_jax.models.backbone import Backbone
from erdfr_jax.models.layers import Mode, per_channel
from erdfr_jax.models.products import mixed_matmul, quick_gelu
from erdfr_jax.shapes import Arrays, Tree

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
    patch: int
    trained_grid: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        batch, grid, small = (
            images.shape[0],
            images.shape[1] // self.patch,
            nn.initializers.normal(),
        )
        size, name = (self.patch, self.patch), "patch_embeddings.projection"
        project = nn.Conv(self.width, size, self.patch, "VALID", dtype=images.dtype, name=name)
        first = self.param("cls_token", small, (1, 1, self.width))
        places = self.param("position_embeddings", small, (1, 1 + self.trained_grid**2, self.width))
        trained = places[0, 1:].reshape(self.trained_grid, self.trained_grid, -1)
        if grid != self.trained_grid:
            resize = bicubic_weights(self.trained_grid, grid)
            trained = jnp.einsum("ai,bj,ijc->abc", resize, resize, trained, precision="highest")
        patches = project(images) + trained[None].astype(images.dtype)
        first = jnp.tile(first + places[:, :1], (batch, 1, 1)).astype(images.dtype)
        return jnp.concatenate([first, patches.reshape(batch, -1, self.width)], 1)


class LayerScale(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        return x * per_channel(self.param("lambda1", nn.initializers.ones, x.shape[-1:]), x)


class Dense(nn.Module):
    features: int
    mixed: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def times(left: Array, right: Array) -> Array:
            return mixed_matmul(left, right) if self.mixed else left @ right.astype(left.dtype)

        rows = x.reshape(-1, x.shape[-1])
        shape = x.shape[-1], self.features
        y = times(rows, self.param("kernel", nn.initializers.lecun_normal(), shape))
        if self.has_variable("params", "down"):  # Only while an adapter trains.
            factors = self.variables["params"]
            y += times(times(rows, factors["down"]), factors["up"])
        y += per_channel(self.param("bias", nn.initializers.zeros, shape[1:]), y)
        return y.reshape(*x.shape[:-1], -1)


class Layer(nn.Module):
    heads: int
    hidden: int
    layer_scale: bool
    epsilon: float
    class_token_only: bool
    mixed: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, _, width = x.shape
        matmul, half = (mixed_matmul, jnp.bfloat16) if self.mixed else (jnp.matmul, x.dtype)

        def dense(name: str, inputs: Array, features: int = width) -> Array:
            return Dense(features, self.mixed, name=name)(inputs)

        def heads(name: str, inputs: Array) -> Array:
            projected = dense(f"attention.attention.{name}", inputs)
            return projected.reshape(batch, -1, self.heads, width // self.heads).swapaxes(1, 2)

        def scaled(name: str, inputs: Array) -> Array:
            return LayerScale(name=name)(inputs) if self.layer_scale else inputs

        y = nn.LayerNorm(self.epsilon, dtype=x.dtype, name="norm1")(x)
        keys, values = heads("key", y), heads("value", y)
        if self.class_token_only:
            x, y = x[:, :1], y[:, :1]
        affinity = (
            matmul(heads("query", y), keys.mT).astype(jnp.float32) * (width // self.heads) ** -0.5
        )
        # A softmax whose division comes after the product, where there is less to divide.
        weights = jnp.exp(affinity - lax.stop_gradient(affinity.max(-1, keepdims=True))).astype(
            half
        )
        y = matmul(weights, values) / weights.sum(-1, keepdims=True, dtype=jnp.float32)
        y = y.astype(x.dtype).swapaxes(1, 2).reshape(x.shape)
        x += scaled("layer_scale1", dense("attention.output.dense", y))
        y = dense(
            "mlp.fc1", nn.LayerNorm(self.epsilon, dtype=x.dtype, name="norm2")(x), self.hidden
        )
        y = quick_gelu(y) if self.mixed else nn.gelu(y, approximate=False)
        return x + scaled("layer_scale2", dense("mlp.fc2", y))


# Equal layers are traced once, which saves half a second of every command.
@functools.partial(jax.jit, static_argnums=(0, 2))
def layer_params(layer: Layer, key: Array, width: int) -> Tree:
    return layer.init(key, jnp.zeros((1, 2, width)))["params"]


@functools.partial(jax.jit, static_argnums=0)
def apply_layer(layer: Layer, params: Tree, x: Array) -> Tree:
    return layer.apply({"params": params}, x)


class ViT(nn.Module):
    """Gives the class token, so the last layer need not compute the patches' outputs."""

    width: int
    depth: int = 12
    patch: int = 16
    trained_grid: int = 14
    heads: int = 0  # 0: one for every 64 of the width.
    hidden: int = 0  # 0: four times the width.
    layer_scale: bool = False
    epsilon: float = 1e-6

    @property
    def feature_width(self) -> int:
        return self.width

    @nn.compact
    def __call__(self, images: Array, mode: Mode) -> Array:
        x = Patches(self.width, self.patch, self.trained_grid, name="embeddings")(images)
        sizes = self.heads or self.width // HEAD_WIDTH, self.hidden or 4 * self.width
        for i in range(self.depth):
            last, name = i == self.depth - 1, f"encoder.layer.{i}"
            layer = Layer(*sizes, self.layer_scale, self.epsilon, last, mode.mixed, parent=None)
            if self.is_initializing():
                self.put_variable(
                    "params", name, layer_params(layer, self.make_rng("params"), self.width)
                )
            x = apply_layer(layer, self.get_variable("params", name), x)
        return nn.LayerNorm(self.epsilon, name="layernorm")(x[:, 0].astype(jnp.float32))


SIZES = "width", "depth", "patch", "trained_grid", "heads", "hidden", "layer_scale", "epsilon"


def as_backbone(
    module: ViT, usual: Preprocessing | None = None, hub_weights: str | None = None
) -> Backbone:
    last = f"encoder.layer.{module.depth - 1}"
    return Backbone(module, usual, last_stage=last, hub_weights=hub_weights)


TELLING = {
    "embeddings.patch_embeddings.projection.weight",
    "embeddings.position_embeddings",
    "encoder.layer.0.mlp.fc1.weight",
}


def module_for(weights: Arrays, config: Mapping[str, int | float]) -> ViT:
    """The ViT of a state dict. `config` is a hub repository's, for what shapes cannot tell."""
    width, _, patch, _ = weights["embeddings.patch_embeddings.projection.weight"].shape
    return ViT(
        width,
        sum(name.endswith(".norm1.weight") for name in weights),
        patch,
        math.isqrt(weights["embeddings.position_embeddings"].shape[1] - 1),
        int(config.get("num_attention_heads", 0)),
        len(weights["encoder.layer.0.mlp.fc1.weight"]),
        "encoder.layer.0.layer_scale1.lambda1" in weights,
        config.get("layer_norm_eps", 1e-6),
    )


DINO = Preprocessing(224, 256, interpolation="bicubic")
AUGREG = Preprocessing(224, 248, False, "bicubic", (0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
VARIANTS = {}
for size, width in (("small", 384), ("base", 768)):
    dinov2 = ViT(width, patch=14, trained_grid=37, layer_scale=True)
    VARIANTS[f"dinov2_{size}"] = as_backbone(dinov2, DINO, f"facebook/dinov2-{size}")
    hub_name = f"timm/vit_{size}_patch16_224.augreg_in21k_ft_in1k"
    VARIANTS[f"vit_{size}"] = as_backbone(ViT(width), AUGREG, hub_name)
