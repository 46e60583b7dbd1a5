"""Runs a frozen model over any number of images, in batches of few distinct shapes."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax import Array

from erdfr_jax.models.classifier import Network
from erdfr_jax.models.device import device_memory
from erdfr_jax.models.shard import Shard
from erdfr_jax.shapes import Features, Images, Variables
from erdfr_jax.training.parallel import pmapped, replicate, split

Progress = Callable[[int], object]

# Device memory for each pixel of a batch. ResNet-12, the hungriest, uses a fifth of it in float32.
BYTES_A_PIXEL = 4096


def features_step(
    variables: Variables, _: None, images: Array, *, axis: str, network: Network, size: int
) -> Array:
    return Shard(size, axis).gather(network.apply(variables, network.prepare(images))[0])


def batch_size_for(network: Network, count: int) -> int:
    """A CPU is fastest on batches that fit its cache, and an accelerator on large ones."""
    on_cpu = jax.default_backend() == "cpu"
    pixels = network.preprocessing.size**2 * network.rotations
    budget = 2**18 if on_cpu else 2**23
    if memory := device_memory():
        budget = min(budget, memory // BYTES_A_PIXEL)
    size = int(np.clip(budget // pixels, 4, 64 if on_cpu else 1024))
    return jax.device_count() * (1 if count == 1 else size)


def batches_of_features(
    network: Network, variables: Variables, images: Images, rows: Sequence[int]
) -> Iterator[tuple[Sequence[int], Features]]:
    """The backbone's features of these rows of stored images, under the test transform."""
    size = batch_size_for(network, len(images))
    if on_host := network.backbone.on_host:
        run, exact = on_host(variables), dataclasses.replace(network, precision="float32")
        for some in (rows[start : start + size] for start in range(0, len(rows), size)):
            yield some, run(exact.prepare(images[np.asarray(some)]))
        return
    step = pmapped(features_step, network=network, size=size)
    variables = replicate(variables) if len(rows) else variables
    running: deque[tuple[Sequence[int], Array]] = deque()
    for start in range(0, len(rows), size):
        some = rows[start : start + size]
        running.append(
            (some, step(variables, None, np.asarray(images[split(np.resize(some, size))])))
        )
        # Results are fetched a few batches late, so the device never waits for the host.
        while len(running) > (2 if start + size < len(rows) else 0):
            done, features = running.popleft()
            yield done, np.asarray(features)[: len(done)]


def features_of(
    network: Network, variables: Variables, images: Images, progress: Progress = bool
) -> Features:
    parts = []
    for rows, features in batches_of_features(network, variables, images, range(len(images))):
        parts.append(features)
        progress(len(rows))
    return np.concatenate(parts)
