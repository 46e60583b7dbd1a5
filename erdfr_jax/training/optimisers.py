"""Optimisers whose rates are step arguments, so that a new budget or schedule compiles nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

ADAM = optax.scale_by_adam()


def sgd(weight_decay: float = 0.0) -> optax.GradientTransformation:
    """PyTorch's SGD with Nesterov momentum 0.9."""
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.trace(0.9, nesterov=True))


def start(optimiser: optax.GradientTransformation, params: Any) -> Any:
    """The optimiser's state, all zeros, made on the host."""
    shapes = jax.eval_shape(optimiser.init, params)
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def descend(params: Any, directions: Any, rate: Array | float) -> Any:
    return jax.tree.map(lambda value, direction: value - rate * direction, params, directions)


def stepped(progress: Array, milestones: tuple[float, ...], factor: float) -> Array:
    """`factor` for every milestone passed, where progress runs from 0 to 1."""
    return jnp.prod(jnp.where(progress >= np.array(milestones, np.float32), factor, 1.0))


def warm_cosine(progress: Array) -> Array:
    return jnp.minimum(0.02 + progress / 0.05, 0.5 + 0.5 * jnp.cos(jnp.pi * progress))


def fraction(done: Array, length: Array) -> Array:
    return done.astype(jnp.float32) / length.astype(jnp.float32)
