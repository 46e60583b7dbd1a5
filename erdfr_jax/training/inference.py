"""Runs a frozen model over any number of images, in batches of few distinct shapes."""

from collections import deque
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from erdfr_jax.models.classifier import Classifier, Network
from erdfr_jax.models.device import device_memory
from erdfr_jax.models.head import Head
from erdfr_jax.models.layers import Variables
from erdfr_jax.shard import Shard
from erdfr_jax.training.parallel import pmapped, replicate, split

Progress = Callable[[int], Any]

# Device memory for each pixel of a batch. ResNet-12, the hungriest, uses a fifth of it in float32.
BYTES_A_PIXEL = 4096


def features_step(
    variables: Variables, _: None, images: Array, *, axis: str, network: Network, size: int
) -> Array:
    return Shard(size, axis).gather(network.apply(variables, network.prepare(images))[0])


def batch_size_for(network: Network, count: int) -> int:
    """A CPU is fastest on batches that fit its cache, and an accelerator on large ones."""
    on_cpu = jax.default_backend() == "cpu"
    pixels = network.preprocessing.size**2 * network.turns
    budget = 2**18 if on_cpu else 2**23
    if memory := device_memory():
        budget = min(budget, memory // BYTES_A_PIXEL)
    size = int(np.clip(budget // pixels, 4, 64 if on_cpu else 1024))
    return jax.device_count() * (1 if count == 1 else size)


def features_of(
    network: Network, variables: Variables, images: np.ndarray, progress: Progress | None = None
) -> np.ndarray:
    """The backbone's features of stored images, under the test transform."""
    size = batch_size_for(network, len(images))
    step, variables = pmapped(features_step, network=network, size=size), replicate(variables)
    features = np.empty((len(images), network.width), np.float32)
    starts = range(0, len(images), size)
    running: deque[tuple[int, Array]] = deque()
    for start in starts:
        rows = np.minimum(np.arange(start, start + size), len(images) - 1)
        running.append((start, step(variables, None, np.asarray(images[split(rows)]))))
        # Results are fetched a few batches late, so the device never waits for the host.
        while len(running) > (0 if start == starts[-1] else 2):
            done, result = running.popleft()
            part = features[done : done + size]
            part[:] = np.asarray(result)[: len(part)]
            if progress:
                progress(len(part))
    return features


def in_blocks(function: Callable[..., Array], head: Head, rows: np.ndarray) -> np.ndarray:
    """`function(head, rows)` on the host's own device, compiled for one shape of `rows`."""
    block = 512
    head = jax.device_put(jax.device_get(head))
    whole = np.pad(rows, [(0, -len(rows) % block), (0, 0)])
    parts = [function(head, whole[i : i + block]) for i in range(0, len(whole), block)]
    return np.concatenate(parts)[: len(rows)]


compiled_embed = jax.jit(Head.embed)
compiled_logits = jax.jit(Head.logits)
compiled_labels = jax.jit(lambda head, embeddings: head.logits(embeddings).argmax(1))


def embed_features(head: Head, features: np.ndarray) -> np.ndarray:
    # Without its rows, a head of any capacity runs the same program.
    return in_blocks(compiled_embed, head.replace(rows=None, bias=None), features)


def embeddings_of(
    classifier: Classifier, images: np.ndarray, progress: Progress | None = None
) -> np.ndarray:
    features = features_of(classifier.network, classifier.variables, images, progress)
    return embed_features(classifier.head, features)


def logits_of(head: Head, embeddings: np.ndarray) -> np.ndarray:
    """[count, live classes]."""
    return in_blocks(compiled_logits, head, embeddings)[:, : int(head.classes)]


def labels_of(head: Head, embeddings: np.ndarray) -> np.ndarray:
    return in_blocks(compiled_labels, head, embeddings)
