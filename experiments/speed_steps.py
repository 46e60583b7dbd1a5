"""Times each compiled step beside its floor, and prints JSON. `speed.py` runs this."""

import json
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from erdfr_jax import replay, sessions
from erdfr_jax.data.images import LabelledImages
from erdfr_jax.flagfiles import config_from
from erdfr_jax.models.classifier import Classifier
from erdfr_jax.models.head import head_of, random_rows
from erdfr_jax.running.devices import device_summary
from erdfr_jax.runtime import set_up_jax
from erdfr_jax.starting import untrained_start
from erdfr_jax.training import inference, teaching
from erdfr_jax.training.parallel import pmapped, split
from erdfr_jax.training.stage import Stage
from erdfr_jax.training.state import Pool, SessionState

# The authors' steps at each size, and the batch that they get on a CPU.
PRESETS = {"cifar100_paper": 64, "mini_imagenet_paper": 16, "cub200_paper": 4}


def median_seconds(work: Callable[[], Any], repeats: int = 5) -> float:
    jax.block_until_ready(work())
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def machine_limits() -> tuple[float, float]:
    """Operations and bytes a second, from a large matrix product and a large in-place update."""
    on_cpu = jax.default_backend() == "cpu"
    side, dtype = (2048, jnp.float32) if on_cpu else (8192, jnp.bfloat16)
    matrix, product = jnp.ones((side, side), dtype), jax.jit(jnp.matmul)
    held, double = [jnp.ones(2**27, jnp.float32)], jax.jit(jnp.negative, donate_argnums=0)

    def update() -> jax.Array:
        held[0] = double(held[0])
        return held[0]

    operations = 2 * side**3 / median_seconds(lambda: product(matrix, matrix))
    return operations, 2 * held[0].nbytes / median_seconds(update)


def stages(preset: str) -> Iterator[tuple[Stage, int, int]]:
    """Each stage on random data, with its image size and batch size."""
    changes: dict[str, Any] = {"pretrained": "none"}
    if jax.default_backend() == "cpu":
        batch = PRESETS[preset]
        changes |= {"base.batch_size": batch, "generator.batch_size": batch}
        changes |= {"incremental.replay_size": min(batch, 25)}
    config, rng = config_from(changes, preset)[0], np.random.default_rng(0)
    start = untrained_start(config)
    network, count = start.network, config.incremental.replay_size
    size, side = network.preprocessing.size, network.preprocessing.stored_size
    images = rng.integers(0, 256, (120, side, side, 3), np.uint8)
    base = sessions.plan_base(start, LabelledImages(images, np.arange(120) % 60), config, rng)
    assert base is not None
    yield base, size, config.base.batch_size
    head = head_of(random_rows(60, network.width, rng), 16).with_room_for(100)
    state = SessionState(Classifier(start.variables, head, network), None)
    yield replay.plan_generator(state, config, True, rng), size, config.generator.batch_size
    shots = LabelledImages(images[:count], 60 + np.arange(count) % 4)
    embeddings = random_rows(count, network.width, rng)
    pool = Pool(embeddings, np.arange(count), np.zeros((count, size, size, 3), network.dtype))
    lesson = teaching.plan_lesson(state, shots, embeddings, pool, config.incremental, "none", rng)
    yield teaching.moving_stage(state, lesson, config, rng), size, 2 * count
    batch = inference.batch_size_for(network, 2)
    step = pmapped(inference.features_step, network=network, size=batch)
    inputs = [jnp.array(split(np.resize(images, (batch, side, side, 3))))]
    yield Stage("evaluation", [step], start.variables, None, 1, lambda _: inputs), size, batch


def measure(stage: Stage, limits: tuple[float, float]) -> dict[str, float]:
    """The floor is the longer of the arithmetic and of moving each buffer in and out once."""
    stage = stage.placed()
    inputs = stage.state, stage.constants, next(iter(stage.batches(0)))
    compile_seconds = operations = moved = peak = 0.0
    for step in dict.fromkeys(stage.program):
        began = time.perf_counter()
        lowered = step.lower(*inputs)
        compiled = lowered.compile()
        compile_seconds += time.perf_counter() - began
        memory, uses = compiled.memory_analysis(), stage.program.count(step)
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        operations += uses * compiled.cost_analysis()["flops"]
        moved += uses * (held + 2 * memory.temp_size_in_bytes)
        peak = max(peak, held + memory.temp_size_in_bytes)
    seconds = median_seconds(lambda: [step(*inputs) for step in stage.program])
    return {
        "compile_seconds": round(compile_seconds, 1),
        "run_ms": round(1e3 * seconds, 1),
        "floor_ms": round(1e3 * max(operations / limits[0], moved / limits[1]), 1),
        "gflop": round(operations / 1e9, 1),
        "peak_mb": round(peak / 1e6),
    }


if __name__ == "__main__":
    set_up_jax()
    jax.config.update("jax_enable_compilation_cache", False)
    limits = machine_limits()
    steps = [
        {"step": stage.name, "pixels": size, "batch": batch, **measure(stage, limits)}
        for preset in PRESETS
        for stage, size, batch in stages(preset)
    ]
    machine = {"gflops": round(limits[0] / 1e9), "gb_per_second": round(limits[1] / 1e9)}
    print(json.dumps({"device": device_summary() | machine, "steps": steps}))
