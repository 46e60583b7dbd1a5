"""Residual networks. Modules carry their PyTorch names, so weights convert by path alone."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from erdfr_jax.models.layers import Conv, Mode, conv_norm


def max_pool(x: Array, size: int, padding: int) -> Array:
    """At stride 2. Padded apart, because the ONNX converter drops a pool's own padding."""
    paddings = ((0, 0), (padding, padding), (padding, padding), (0, 0))
    padded = jnp.pad(x, paddings, constant_values=-jnp.inf) if padding else x
    return nn.max_pool(padded, window_shape=(size, size), strides=(2, 2))


class Block(nn.Module):
    """A basic block, or a bottleneck that strides in its 3x3 convolution as torchvision's does."""

    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        if self.bottleneck:
            convs = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        else:
            convs = [(self.width, 3, self.stride), (self.width, 3, 1)]
        y = x
        for i, (width, size, stride) in enumerate(convs, 1):
            conv = Conv(width, size, stride, name=f"conv{i}")
            y = conv_norm(nn.relu(y) if i > 1 else y, conv, f"bn{i}", mode)
        if x.shape[-1] != y.shape[-1] or self.stride > 1:
            shortcut = Conv(y.shape[-1], 1, self.stride, name="downsample.0")
            x = conv_norm(x, shortcut, "downsample.1", mode)
        return x + y


class ResNet(nn.Module):
    """ImageNet's ResNets, or with `small_images` CIFAR's: a 3x3 stem and no last ReLU."""

    widths: tuple[int, ...]
    depths: tuple[int, ...]
    bottleneck: bool = False
    small_images: bool = False

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        size, stride = (3, 1) if self.small_images else (7, 2)
        x = conv_norm(x, Conv(self.widths[0], size, stride, name="conv1"), "bn1", mode)
        if not self.small_images:
            x = max_pool(x, size=3, padding=1)
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True), 1):
            for i in range(depth):
                stride = 2 if stage > 1 and i == 0 else 1
                block = Block(width, stride, self.bottleneck, name=f"layer{stage}.{i}")
                x = block(nn.relu(x), mode)
        return (x if self.small_images else nn.relu(x)).mean((1, 2), dtype=jnp.float32)


class PoolingBlock(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        y = x
        for i in (1, 2, 3):
            conv = Conv(self.width, name=f"conv{i}")
            y = conv_norm(nn.leaky_relu(y, 0.1) if i > 1 else y, conv, f"bn{i}", mode)
        y += conv_norm(x, Conv(self.width, 1, name="downsample.0"), "downsample.1", mode)
        return nn.leaky_relu(max_pool(y, size=2, padding=0), 0.1)


class ResNet12(nn.Module):
    """The wide, shallow network of the few-shot literature."""

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        for stage, width in enumerate((64, 160, 320, 640), 1):
            x = PoolingBlock(width, name=f"layer{stage}.0")(x, mode)
        return x.mean((1, 2), dtype=jnp.float32)
