"""Pure losses. Each returns one value an example, and the caller reduces.

`live` [classes] marks the head's rows that are in use. The others take no part in any loss.

Reference: Liu et al., "Few-Shot Class-Incremental Learning via Entropy-Regularized Data-Free
Replay", ECCV 2022.
"""

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from erdfr_jax.vectors import mask_logits, unit


def cross_entropy(logits: Array, labels: Array, live: Array) -> Array:
    """[batch, classes], [batch] -> [batch]."""
    return optax.softmax_cross_entropy_with_integer_labels(mask_logits(logits, live), labels)


def with_margin(logits: Array, labels: Array, margin: float) -> Array:
    """Cross-entropy when the label's logit must lead by `margin` (Wang et al., "CosFace", 2018)."""
    handicap = margin * jax.nn.one_hot(labels, logits.shape[-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits - handicap, labels)


def entropy(logits: Array, live: Array) -> Array:
    """The entropy of the softmax, in nats. [batch, classes] -> [batch]."""
    log_probabilities = jax.nn.log_softmax(mask_logits(logits, live))
    return -(jnp.exp(log_probabilities) * log_probabilities).sum(-1)


def auxiliary_loss(old_logits: Array, auxiliary_logits: Array, live: Array) -> Array:
    """The paper's L_A: the mean absolute difference of logits. [batch, classes] -> [batch]."""
    chex.assert_equal_shape([old_logits, auxiliary_logits])
    return jnp.abs(old_logits - auxiliary_logits).mean(-1, where=live[None])


def generator_loss(
    old_logits: Array, auxiliary_logits: Array, live: Array, entropy_weight: float
) -> Array:
    """The paper's L_G*: low where the two models differ and the old one is uncertain."""
    disagreement = auxiliary_loss(old_logits, auxiliary_logits, live)
    return -disagreement - entropy_weight * entropy(old_logits, live)


def distillation(old_logits: Array, logits: Array, live: Array) -> Array:
    """KL(old || new) over the live classes: the ablation that stands in for relabelling."""
    log_old, log_new = (jax.nn.log_softmax(mask_logits(x, live)) for x in (old_logits, logits))
    return optax.losses.kl_divergence_with_log_targets(log_new, log_old)


def contrastive(features: Array, scale: float) -> Array:
    """InfoNCE: each view picks out its image's other views. [batch, views, width] -> [batch]."""
    batch, views, width = features.shape
    flat = unit(features).reshape(-1, width)
    others = ~jnp.eye(len(flat), dtype=bool)
    log_probabilities = jax.nn.log_softmax(mask_logits(scale * flat @ flat.T, others))
    image = jnp.repeat(jnp.arange(batch), views)
    partners = others & (image[:, None] == image[None])
    return -log_probabilities.mean(-1, where=partners).reshape(batch, views).mean(-1)


def between_class_cosine(features: Array, labels: Array) -> Array:
    """The mean cosine to the features of other classes. [batch, width], [batch] -> [batch].

    Raising it draws the classes together, which leaves features that transfer to new ones
    (Oh et al., "CLOSER", ECCV 2024).
    """
    differs = labels[:, None] != labels[None]
    cosines = unit(features) @ unit(features).T
    return jnp.where(differs, cosines, 0).sum(-1) / jnp.maximum(differs.sum(-1), 1).astype(float)
