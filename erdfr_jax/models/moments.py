"""Estimates a ResNet's features' mean and spread from its batch-norm parameters, with no image."""

import numpy as np
from scipy.special import ndtr

from erdfr_jax.models.resnet import ResNet
from erdfr_jax.shapes import Variables

# The share of one position's deviation that is left after averaging over the feature map.
POOLING = 0.7


def rectified(mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of a Gaussian after ReLU."""
    deviation = np.sqrt(variance + 1e-12)
    ratio = mean / deviation
    positive, density = ndtr(ratio), np.exp(-(ratio**2) / 2) / np.sqrt(2 * np.pi)
    first = mean * positive + deviation * density
    second = (mean**2 + variance) * positive + mean * deviation * density
    return first, np.maximum(second - first**2, 0)


def feature_moments(module: ResNet, variables: Variables) -> tuple[np.ndarray, float]:
    """The features' mean, and their typical distance from it.

    A batch norm's output has its bias as mean and its scale as deviation. Each block of the last
    stage adds one such output to its shortcut, and rectifies the sum.
    """
    blocks = [variables["params"][f"layer4.{i}"] for i in range(module.depths[-1])]
    shortcut = blocks[0]["downsample.1"]
    mean, variance = shortcut["bias"], shortcut["scale"] ** 2
    for block in blocks:
        norm = block["bn3" if module.bottleneck else "bn2"]
        mean, variance = rectified(mean + norm["bias"], variance + norm["scale"] ** 2)
    return mean.astype(np.float32), POOLING * float(np.sqrt(variance.sum()))
