"""The generator's and the auxiliary model's steps."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from erdfr_jax import losses
from erdfr_jax.config.schema import GeneratorConfig
from erdfr_jax.models.classifier import Classifier
from erdfr_jax.models.generator import Generator
from erdfr_jax.models.head import Head, random_rows
from erdfr_jax.models.layers import INFERENCE, Mode, random_variables, shapes_of
from erdfr_jax.models.shard import Shard
from erdfr_jax.shapes import Key, Scalar, Tree, Variables
from erdfr_jax.training import optimisers
from erdfr_jax.training.parallel import new_key, no_batch, pmapped, replicate
from erdfr_jax.training.stage import Metrics


class Trainee(struct.PyTreeNode):
    params: Tree
    batch_stats: Variables
    optimiser: Tree


class Adversaries(struct.PyTreeNode):
    generator: Trainee
    auxiliary: Trainee  # Its params: "backbone", "rows" and "scale".
    updates: Scalar  # Of either model, in this session.


class RoundConstants(struct.PyTreeNode):
    old: Classifier
    key: Key
    rounds: Scalar
    learn_scale: Scalar  # Whether the auxiliary model's scale trains.


def generator_module(old: Classifier, config: GeneratorConfig) -> Generator:
    classes = len(old.head.rows) if config.conditional else 0
    return Generator(old.network.preprocessing.size, classes, old.network.dtype)


def generate(
    generator: Trainee,
    old: Classifier,
    key: Array,
    shard: Shard,
    config: GeneratorConfig,
    train: bool = True,
) -> tuple[Array, Array, Variables]:
    """A batch of images, the classes that were asked for, and the new running statistics."""
    noise_key, class_key = jax.random.split(key)
    noise = jax.vmap(lambda key: jax.random.normal(key, (config.noise_size,)))(
        shard.keys(noise_key)
    )
    wanted = shard.take(jax.random.randint(class_key, (shard.size,), 0, old.head.classes))
    with old.network.products():
        images, recorded = generator_module(old, config).apply(
            {"params": generator.params, "batch_stats": generator.batch_stats},
            noise,
            wanted,
            Mode(shard, train=True) if train else INFERENCE,
            mutable="batch_stats",
        )
    return images, wanted, recorded["batch_stats"]


def auxiliary_logits(
    auxiliary: Trainee, old: Classifier, images: Array, shard: Shard, key: Array
) -> tuple[Array, Variables]:
    params = auxiliary.params
    features, recorded = dataclasses.replace(old.network, rotations=1).apply(
        {"params": params["backbone"], "batch_stats": auxiliary.batch_stats},
        images,
        Mode(shard, train=True, key=shard.own_key(key)),
    )
    head = Head(params["rows"], jnp.zeros_like(old.head.bias), params["scale"], old.head.classes)
    return head.logits(head.embed(features)), recorded.get("batch_stats", {})


def key_and_rate(
    state: Adversaries, constants: RoundConstants, config: GeneratorConfig
) -> tuple[Array, Array]:
    """The key of this update's noise, and the factor on its rate."""
    round_number = state.updates // (config.updates + config.auxiliary_updates)
    draw = state.updates if config.order == "authors" else round_number
    progress = optimisers.fraction(round_number, constants.rounds)
    factor = optax.piecewise_constant_schedule(
        1.0, dict.fromkeys((1 / 3, 2 / 3), config.rate_drop)
    )(progress)
    return jax.random.fold_in(constants.key, draw), factor


def generator_step(
    state: Adversaries,
    constants: RoundConstants,
    _: Array,
    *,
    axis: str | None,
    config: GeneratorConfig,
) -> tuple[Adversaries, Metrics]:
    shard, old, generator = Shard(config.batch_size, axis), constants.old, state.generator
    key, factor = key_and_rate(state, constants, config)
    live = old.head.live

    def loss_of(params: Tree) -> tuple[Array, tuple[Variables, Array]]:
        images, wanted, stats = generate(generator.replace(params=params), old, key, shard, config)
        mode = Mode(shard) if config.statistics_weight else INFERENCE
        features, recorded = old.network.apply(old.variables, images, mode)
        old_logits = old.head.logits(old.head.embed(features))
        imitation = auxiliary_logits(state.auxiliary, old, images, shard, key)[0]
        each = losses.generator_loss(old_logits, imitation, live, config.entropy_weight)
        if config.conditional:
            each += losses.cross_entropy(old_logits, wanted, live)
        loss = shard.mean(each) + config.statistics_weight * sum(jax.tree.leaves(recorded))
        return loss, (stats, shard.mean(losses.entropy(old_logits, live)))

    (loss, (stats, entropy)), gradients = jax.value_and_grad(loss_of, has_aux=True)(
        generator.params
    )
    directions, moments = optimisers.ADAM.update(shard.agree(gradients), generator.optimiser)
    params = optax.tree.add_scale(generator.params, -factor * config.rate, directions)
    state = state.replace(generator=Trainee(params, stats, moments), updates=state.updates + 1)
    return state, {"loss": loss, "entropy": entropy}


def auxiliary_step(
    state: Adversaries,
    constants: RoundConstants,
    _: Array,
    *,
    axis: str | None,
    config: GeneratorConfig,
) -> tuple[Adversaries, Metrics]:
    shard, old, auxiliary = Shard(config.batch_size, axis), constants.old, state.auxiliary
    key, factor = key_and_rate(state, constants, config)
    images = generate(state.generator, old, key, shard, config)[0]
    old_logits = old.head.logits(old.embed(images))

    def loss_of(params: Tree) -> tuple[Array, Variables]:
        imitation, stats = auxiliary_logits(
            auxiliary.replace(params=params), old, images, shard, key
        )
        return shard.mean(losses.auxiliary_loss(old_logits, imitation, old.head.live)), stats

    (loss, stats), gradients = jax.value_and_grad(loss_of, has_aux=True)(auxiliary.params)
    directions, momentum = optimisers.sgd(config.auxiliary_weight_decay).update(
        shard.agree(gradients), auxiliary.optimiser, auxiliary.params
    )
    directions["rows"] = jnp.where(old.head.live[:, None], directions["rows"], 0)
    directions["scale"] = jnp.where(constants.learn_scale, directions["scale"], 0)
    params = optax.tree.add_scale(auxiliary.params, -factor * config.auxiliary_rate, directions)
    state = state.replace(auxiliary=Trainee(params, stats, momentum), updates=state.updates + 1)
    return state, {"auxiliary_loss": loss}


def sample_step(
    generator: Trainee,
    constants: tuple[Classifier, Array],
    _: Array,
    *,
    axis: str | None,
    config: GeneratorConfig,
) -> tuple[Array, Array]:
    """A batch of images to replay, and the old model's embeddings of them."""
    shard, (old, key) = Shard(config.batch_size, axis), constants
    # The authors sample with running statistics, which lag behind the faster conditional one.
    images = generate(generator, old, key, shard, config, train=config.conditional)[0]
    return shard.gather(images), shard.gather(old.embed(images))


def without_budgets(config: GeneratorConfig) -> GeneratorConfig:
    """The settings that a step's program depends on."""
    return dataclasses.replace(config, rounds=1, warm_rounds=0, pool_size=1, anchor=True)


def new_adversaries(
    old: Classifier, config: GeneratorConfig, rng: np.random.Generator
) -> Adversaries:
    module = generator_module(old, config)
    inputs = np.zeros((1, config.noise_size), np.float32), np.zeros(1, np.int32)
    generator = random_variables(shapes_of(lambda key: module.init(key, *inputs, INFERENCE)), rng)
    backbone = old.network.backbone.random_variables(old.network.preprocessing.size, rng)
    params = {
        "backbone": backbone["params"],
        "rows": random_rows(len(old.head.rows), old.network.width // old.network.rotations, rng),
        "scale": np.float32(old.head.scale),
    }
    moments = optimisers.start(optimisers.ADAM, generator["params"])
    momentum = optimisers.start(optimisers.sgd(), params)
    return Adversaries(
        Trainee(generator["params"], generator["batch_stats"], moments),
        Trainee(params, backbone.get("batch_stats", {}), momentum),
        np.int32(0),
    )


def sampled(
    generator: Trainee,
    old: Classifier,
    config: GeneratorConfig,
    kept: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """At least `kept` of a pool of generated images, and the old model's embeddings of all."""
    step, (trained, old) = (
        pmapped(sample_step, config=without_budgets(config)),
        replicate((generator, old)),
    )
    images, embeddings = [], []
    for made in range(0, config.pool_size, config.batch_size):
        batch = step(trained, (old, replicate(new_key(rng))), no_batch())
        embeddings.append(batch[1])
        if made < kept:
            images.append(batch[0])
    return np.concatenate(images)[: config.pool_size], np.concatenate(embeddings)[
        : config.pool_size
    ]
