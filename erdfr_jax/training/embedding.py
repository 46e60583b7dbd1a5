"""Runs a frozen model over any number of images, in batches of few distinct shapes."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jax import Array

from erdfr_jax.models.classifier import Network
from erdfr_jax.models.device import device_memory
from erdfr_jax.models.shard import Shard
from erdfr_jax.shapes import Features, Images, Variables
from erdfr_jax.training.parallel import pmapped, replicate, split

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


def stream_features(
    network: Network, variables: Variables, images: Iterable[np.ndarray], count: int
) -> Iterator[Features]:
    """The backbone's features of about `count` stored images, batch by batch."""
    size, images = batch_size_for(network, count), iter(images)
    batches = iter(lambda: list(itertools.islice(images, size)), [])
    if on_host := network.backbone.on_host:
        run, exact = on_host(variables), dataclasses.replace(network, precision="float32")
        yield from (run(exact.prepare(np.stack(batch))) for batch in batches)
        return
    step, variables = pmapped(features_step, network=network, size=size), replicate(variables)
    running: deque[tuple[int, Array]] = deque()
    for batch in itertools.chain(batches, [[]]):
        if batch:
            whole = np.stack(batch + batch[-1:] * (size - len(batch)))
            running.append((len(batch), step(variables, None, split(whole))))
        # Results are fetched a few batches late, so the device never waits for the host.
        while len(running) > (2 if batch else 0):
            used, features = running.popleft()
            yield np.asarray(features)[:used]


def features_of(network: Network, variables: Variables, images: Images) -> Features:
    return np.concatenate(list(stream_features(network, variables, images, len(images))))
