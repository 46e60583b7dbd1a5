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


IMAGENET_WIDTHS = (64, 128, 256, 512)
BILINEAR_224 = Preprocessing(224, 256)
BICUBIC_224 = Preprocessing(224, 256, interpolation="bicubic")

BACKBONES = {
    "small": Backbone(
        ResNet((16, 32), (1, 1), small_images=True), 32, "layer2", Preprocessing(32, 32)
    ),
    "resnet12": Backbone(ResNet12(), 640, "layer4", Preprocessing(84, 92)),
    "resnet18": Backbone(
        ResNet(IMAGENET_WIDTHS, (2, 2, 2, 2)), 512, "layer4", BILINEAR_224, "timm/resnet18.tv_in1k"
    ),
    "resnet20": Backbone(
        ResNet((16, 32, 64), (3, 3, 3), small_images=True), 64, "layer3", Preprocessing(32, 32)
    ),
    "resnet50": Backbone(
        ResNet(IMAGENET_WIDTHS, (3, 4, 6, 3), bottleneck=True),
        2048,
        "layer4",
        BICUBIC_224,
        "timm/resnet50.a1_in1k",
    ),
    "dinov2_small": Backbone(
        DinoV2(384), 384, "encoder.layer.11", BICUBIC_224, "facebook/dinov2-small"
    ),
    "dinov2_base": Backbone(
        DinoV2(768), 768, "encoder.layer.11", BICUBIC_224, "facebook/dinov2-base"
    ),
}


@functools.cache
def variable_shapes(name: str) -> Variables:
    """No backbone's variables depend on the size of its images."""
    module = BACKBONES[name].module
    return shapes_of(lambda key: module.init(key, jnp.zeros((1, 32, 32, 3)), INFERENCE))
