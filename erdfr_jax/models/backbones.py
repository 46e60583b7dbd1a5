"""The backbones, by the names that `--backbone` takes."""

import functools
from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp

from erdfr_jax.models.dinov2 import DinoV2
from erdfr_jax.models.layers import INFERENCE, Variables, shapes_of
from erdfr_jax.models.resnet import ResNet, ResNet12
from erdfr_jax.preprocessing import Preprocessing


@dataclass(frozen=True)
class Backbone:
    module: nn.Module
    width: int
    last_stage: str  # The start of the names of the modules that `stages=last` moves.
    preprocessing: Preprocessing  # For datasets that have no standard one of their own.
    hub_weights: str | None = None


BICUBIC_224 = Preprocessing(224, 256, interpolation="bicubic")


def cifar_resnet(widths: tuple[int, ...], depth: int) -> Backbone:
    module = ResNet(widths, (depth,) * len(widths), small_images=True)
    return Backbone(module, widths[-1], f"layer{len(widths)}", Preprocessing(32, 32))


def imagenet_resnet(depths: tuple[int, ...], bottleneck: bool, hub_weights: str) -> Backbone:
    module = ResNet((64, 128, 256, 512), depths, bottleneck)
    usual = Preprocessing(224, 256) if ".tv_" in hub_weights else BICUBIC_224
    return Backbone(module, 2048 if bottleneck else 512, "layer4", usual, hub_weights)


def dinov2(width: int, hub_weights: str) -> Backbone:
    return Backbone(DinoV2(width), width, "encoder.layer.11", BICUBIC_224, hub_weights)


BACKBONES = {
    "small": cifar_resnet((16, 32), 1),
    "resnet20": cifar_resnet((16, 32, 64), 3),
    "resnet12": Backbone(ResNet12(), 640, "layer4", Preprocessing(84, 92)),
    "resnet18": imagenet_resnet((2, 2, 2, 2), False, "timm/resnet18.tv_in1k"),
    "resnet34": imagenet_resnet((3, 4, 6, 3), False, "timm/resnet34.a1_in1k"),
    "resnet50": imagenet_resnet((3, 4, 6, 3), True, "timm/resnet50.a1_in1k"),
    "resnet101": imagenet_resnet((3, 4, 23, 3), True, "timm/resnet101.a1_in1k"),
    "resnet152": imagenet_resnet((3, 8, 36, 3), True, "timm/resnet152.a1_in1k"),
    "dinov2_small": dinov2(384, "facebook/dinov2-small"),
    "dinov2_base": dinov2(768, "facebook/dinov2-base"),
}


@functools.cache
def variable_shapes(name: str) -> Variables:
    """No backbone's variables depend on the size of its images."""
    module = BACKBONES[name].module
    return shapes_of(lambda key: module.init(key, jnp.zeros((1, 32, 32, 3)), INFERENCE))
