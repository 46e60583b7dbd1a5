"""The incremental step: plain cross-entropy on new and replayed samples, at separate rates.

One step serves both cases. Where the backbone moves, its inputs are images. Where it is frozen,
they are embeddings computed once, and a whole session is one small program.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from erdfr_jax import losses
from erdfr_jax.config import AugmentConfig, IncrementalConfig
from erdfr_jax.models.backbones import BACKBONES
from erdfr_jax.models.classifier import Classifier
from erdfr_jax.shard import Shard
from erdfr_jax.training import optimisers
from erdfr_jax.training.augment import augment
from erdfr_jax.training.stage import Metrics


class Samples(struct.PyTreeNode):
    """Shots or replayed samples, and which of them each step takes."""

    embeddings: Any  # By the old model.
    images: Any  # None where the backbone is frozen.
    labels: Any
    weights: Any  # Each sample's weight in the loss.
    order: Any  # [steps, batch]
    noise: Any = None  # Vectors added to the embeddings in turn: augmentation without images.


class Lesson(struct.PyTreeNode):
    """All that stays constant while one session is learned."""

    old: Classifier
    classes: Any  # The head rows that this session teaches.
    total_classes: Any
    shots: Samples
    replay: Samples | None
    rates: dict[str, Any]  # By the name of each group of parameters.
    key: Any


class IncrementalState(struct.PyTreeNode):
    step: Any
    params: dict[str, Any]  # "new_rows"; and "old_rows" and "backbone" if they move.
    momentum: Any


def moving_params(old: Classifier, config: IncrementalConfig) -> dict[str, Any]:
    """The old model's parameters that train. The others get no gradient and no momentum."""
    params = {"old_rows": old.head.rows} if config.old_rate else {}
    if not config.frozen:
        prefix = BACKBONES[old.network.backbone].last_stage if config.stages == "last" else ""
        modules = old.variables["params"]
        params["backbone"] = {name: modules[name] for name in modules if name.startswith(prefix)}
    return params


def taught(lesson: Lesson, params: dict[str, Any]) -> Classifier:
    """The classifier that `params` make of the old one."""
    old = lesson.old
    rows = jnp.asarray(params.get("old_rows", old.head.rows))
    head = old.head.replace(
        rows=rows.at[lesson.classes].set(params["new_rows"]), classes=lesson.total_classes
    )
    if "backbone" not in params:
        return old.replace(head=head)
    backbone = old.variables["params"] | params["backbone"]
    return old.replace(head=head, variables=old.variables | {"params": backbone})


def logits_of(lesson: Lesson, params: dict[str, Any], embeddings: Array) -> Array:
    """Old and new rows apart: frozen rows then cost one product, and none for their gradient."""
    head = lesson.old.head.replace(classes=lesson.total_classes)
    old = head.replace(rows=params.get("old_rows", head.rows))
    new = head.replace(rows=params["new_rows"], bias=head.bias[lesson.classes])
    return old.logits(embeddings).at[:, lesson.classes].set(new.logits(embeddings))


def incremental_step(
    state: IncrementalState,
    lesson: Lesson,
    _: Array,
    *,
    axis: str | None,
    config: IncrementalConfig,
    augmentation: AugmentConfig,
) -> tuple[IncrementalState, Metrics]:
    old, network = lesson.old, lesson.old.network
    live = jnp.arange(len(old.head.rows)) < lesson.total_classes

    def loss_on(samples: Samples, params: dict[str, Any]) -> Array:
        shard = Shard(samples.order.shape[1], axis)
        rows = shard.take(samples.order[state.step])
        embeddings = samples.embeddings[rows]
        if samples.noise is not None:
            turn = (state.step * shard.size + shard.places) % len(samples.noise)
            embeddings = old.head.normalise(embeddings + samples.noise[turn])
        if "backbone" in params:
            inputs = samples.images[rows]
            if samples is lesson.shots:
                keys = shard.keys(jax.random.fold_in(lesson.key, state.step))
                pixels = augment(keys, inputs, network.preprocessing.size, augmentation)
                inputs = network.normalise(pixels)
            embeddings = taught(lesson, params).embed(inputs)
        logits = logits_of(lesson, params, embeddings)
        if samples is lesson.replay and config.loss == "distill":
            old_logits = old.head.logits(samples.embeddings[rows])
            each = losses.distillation(old_logits, logits, old.head.live)
        else:
            each = losses.cross_entropy(logits, samples.labels[rows], live)
        return shard.mean(each * samples.weights[rows])

    def loss_of(params: dict[str, Any]) -> Array:
        loss = loss_on(lesson.shots, params)
        return loss + loss_on(lesson.replay, params) if lesson.replay else loss

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    directions, momentum = optimisers.sgd(config.weight_decay).update(
        Shard(1, axis).agree(gradients), state.momentum, state.params
    )
    if "old_rows" in directions:
        directions["old_rows"] = jnp.where(old.head.live[:, None], directions["old_rows"], 0)
    progress = optimisers.fraction(state.step, jnp.int32(config.steps))
    factor = optimisers.stepped(progress, (0.4, 0.7), 0.5)
    params = {
        group: optimisers.descend(values, directions[group], factor * lesson.rates[group])
        for group, values in state.params.items()
    }
    return IncrementalState(state.step + 1, params, momentum), {"loss": loss}


def frozen_session(
    starts: IncrementalState,
    constants: tuple[Lesson, Array],
    batch: Array,
    *,
    axis: str | None,
    config: IncrementalConfig,
) -> tuple[dict[str, Any], Array]:
    """Every step of a session, for several starts and sets of shot weights side by side.

    Returns each one's parameters, and its logits of all the shots.
    """
    lesson, shot_weights = constants

    def fit(start: IncrementalState, weights: Array) -> tuple[dict[str, Any], Array]:
        own = lesson.replace(shots=lesson.shots.replace(weights=weights))

        def advance(state: IncrementalState, _: None) -> tuple[IncrementalState, Metrics]:
            return incremental_step(
                state, own, batch, axis=axis, config=config, augmentation=AugmentConfig()
            )

        if config.steps:
            start = jax.lax.scan(advance, start, length=config.steps)[0]
        return start.params, logits_of(lesson, start.params, lesson.shots.embeddings)

    # One step count for all, so that they share each batch and its old logits.
    axes = starts.replace(step=None, params=0, momentum=0)
    return jax.vmap(fit, (axes, 0))(starts, shot_weights)
