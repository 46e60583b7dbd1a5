"""Convolutions on [batch, height, width, channels]."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def convolve(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    # Flax's "SAME" pads on one side at stride 2, where PyTorch pads on both.
    return lax.conv_general_dilated(
        x,
        kernel.astype(x.dtype),
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )


def upsample_convolve(x: Array, kernel: Array) -> Array:
    """Nearest 2x enlargement and then a 3x3 convolution, in 4/9 of the multiplications.

    Each of the four output phases sees only 2x2 distinct input pixels, so the taps that would
    fall on one pixel are summed first.
    """
    batch, height, width, _ = x.shape
    taps = np.array([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]], np.float32)
    merged = jnp.einsum("pai,qbj,ijcf->abcpqf", taps, taps, kernel, precision="highest")
    # Padded beforehand: XLA's CPU gradient is 50 times slower when the output outgrows the input.
    padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    phases = convolve(padded, merged.reshape(*merged.shape[:3], -1), stride=1, padding=0)
    phases = phases.reshape(batch, height + 1, width + 1, 2, 2, -1)
    rows = [
        jnp.concatenate([phases[:, p : p + height, q : q + width, p, q] for q in (0, 1)], -1)
        for p in (0, 1)
    ]
    return jnp.stack(rows, 2).reshape(batch, 2 * height, 2 * width, -1)
