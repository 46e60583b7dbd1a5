"""The three replay sources. Each takes the state before a session and gives a pool."""

from collections.abc import Callable

import jax
import numpy as np

from erdfr_jax.config import Config
from erdfr_jax.data.images import LabelledImages
from erdfr_jax.training import generator
from erdfr_jax.training.inference import embeddings_of, labels_of
from erdfr_jax.training.parallel import new_key, no_batch, pmapped, replicate
from erdfr_jax.training.stage import Loop, Stage
from erdfr_jax.training.state import Pool, SessionState
from erdfr_jax.training.statistics import anchored, sample

Replay = Callable[[SessionState, np.random.Generator, Loop], tuple[SessionState, Pool]]

# Enough images for the report to show most classes, where the backbone needs none.
IMAGES_TO_SHOW = 1024


def plan_generator(
    state: SessionState, config: Config, first: bool, rng: np.random.Generator
) -> Stage:
    old, settings = state.classifier, config.generator
    # In the authors' code, the scale of the incremental step stays on the head afterwards.
    inherited = None if first else config.incremental.scale
    if old.head.cosine:
        old = old.replace(head=old.head.replace(scale=np.float32(inherited or settings.scale)))
    if state.adversaries is None:
        adversaries, rounds = generator.new_adversaries(old, settings, rng), settings.rounds
    else:
        adversaries, rounds = state.adversaries, settings.warm_rounds
    return generator.generator_stage(adversaries, old, settings, rounds, bool(inherited), rng)


def generated_images(config: Config, first: bool) -> Replay:
    """The paper's source: trains a generator against the old model, which labels its images."""
    settings, frozen = config.generator, config.incremental.frozen
    wanted = IMAGES_TO_SHOW if frozen else settings.pool_size

    def replay(
        state: SessionState, rng: np.random.Generator, loop: Loop
    ) -> tuple[SessionState, Pool]:
        adversaries = loop(plan_generator(state, config, first, rng))
        step = pmapped(generator.sample_step, config=generator.without_budgets(settings))
        trained, old = replicate((adversaries.generator, state.classifier))
        images, embeddings = [], []
        for made in range(0, settings.pool_size, settings.batch_size):
            batch = step(trained, (old, replicate(new_key(rng))), no_batch())
            embeddings.append(batch[1])
            if made < wanted:
                images.append(batch[0])
        pooled, shown = (np.concatenate(x)[: settings.pool_size] for x in (embeddings, images))
        state = state.replace(adversaries=adversaries if settings.carry_over else None)
        labels, moved = labels_of(state.classifier.head, pooled), None
        if frozen and settings.anchor and state.statistics:
            moved = anchored(state.statistics, pooled, labels, rng)
        return state, Pool(pooled, labels, shown, moved)

    return replay


def sampled_features(config: Config) -> Replay:
    """For a frozen backbone: embeddings drawn from the class statistics, labelled likewise."""

    def replay(state: SessionState, rng: np.random.Generator, _: Loop) -> tuple[SessionState, Pool]:
        assert state.statistics is not None
        head = state.classifier.head
        count = max(config.generator.pool_size, 4 * len(head.rows))
        embeddings = sample(state.statistics, int(head.classes), count, rng)[0]
        return state, Pool(embeddings, labels_of(head, embeddings))

    return replay


def stored_images(config: Config, earlier: list[LabelledImages]) -> Replay:
    """The `real_replay` baseline: the one way by which old images reach a session."""

    def replay(state: SessionState, rng: np.random.Generator, _: Loop) -> tuple[SessionState, Pool]:
        labels = np.concatenate([part.labels for part in earlier])
        chances = 1 / np.bincount(labels)[labels]
        rows = rng.choice(len(labels), config.generator.pool_size, p=chances / chances.sum())
        distinct, repeats = np.unique(rows, return_inverse=True)
        starts = np.cumsum([0] + [len(part.labels) for part in earlier])
        chosen = np.split(distinct, np.searchsorted(distinct, starts[1:-1]))
        images = np.concatenate(
            [part.images[chosen[i] - starts[i]] for i, part in enumerate(earlier)]
        )
        embeddings, inputs = embeddings_of(state.classifier, images)[repeats], None
        if not config.incremental.frozen:
            inputs = jax.device_get(state.classifier.network.prepare(jax.numpy.array(images)))
            inputs = inputs[repeats]
        return state, Pool(embeddings, labels[rows], inputs)

    return replay


def trains_generator(config: Config) -> bool:
    replays = config.method == "erdfr" and config.incremental.replay_size > 0
    return replays and config.generator.space == "pixels"


def data_free(config: Config, first: bool = True) -> Replay | None:
    """The source that the settings ask for, of the two that need no old image."""
    if trains_generator(config):
        return generated_images(config, first)
    if config.method == "erdfr" and config.incremental.replay_size:
        return sampled_features(config)
    return None
