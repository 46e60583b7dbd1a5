"""Compiles every preset's steps for a T4 and an H100, with no GPU, and records their memory.

    pip install jax-cuda12-plugin==VERSION jax-cuda12-pjrt==VERSION nvidia-cuda-nvcc-cu12
    python experiments/accelerators.py --output=experiments/results/accelerators.json

VERSION is that of jax. The exit status is 1 if a preset leaves less than a third of a device free.
"""

import argparse
import contextlib
import functools
import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

MIB = 2**20
SHARE_THAT_JAX_TAKES = 0.75
SHARE_TO_SPARE = 1 / 3
COMPILER_OPTIONS = {
    # Tuning needs the device. Untuned, Triton finds no tiles for some products, so cuBLAS has all.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    # The machine code is never run, and buffers are assigned before it is made.
    "xla_gpu_disable_gpuasm_optimizations": True,
    "xla_backend_optimization_level": 0,
}
# Classes, base classes and base images. A folder has no size of its own, so it gets CUB's.
DATASETS = {
    "digits": (10, 6, 900),
    "cifar100": (100, 60, 30_000),
    "mini_imagenet": (100, 60, 30_000),
    "cub200": (200, 100, 3_000),
    "folder": (200, 100, 3_000),
}


@dataclass(frozen=True)
class Gpu:
    """A card's description, which also answers what the package asks of a `jax.Device`."""

    name: str
    compute_capability: str
    cores: int
    memory: int
    details: str
    platform: str = "gpu"

    def memory_stats(self) -> dict[str, int]:
        return {"bytes_limit": int(SHARE_THAT_JAX_TAKES * self.memory)}

    @functools.cached_property
    def devices(self) -> list[Any]:
        major, minor = self.compute_capability.split(".")
        target = f"""
            platform_name: "CUDA" device_description_str: "{self.name}"
            dnn_version_info {{ major: 9 minor: 10 }} runtime_version {{ major: 12 minor: 9 }}
            gpu_device_info {{
                cuda_compute_capability {{ major: {major} minor: {minor} }}
                core_count: {self.cores} device_memory_size: {self.memory} {self.details}
                threads_per_warp: 32 threads_per_block_limit: 1024 shared_memory_per_block: 49152
                registers_per_block_limit: 65536 registers_per_core_limit: 65536
                block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            }}"""
        return topologies.get_topology_desc(
            self.name, "cuda", target_config=target, topology="1x1x1"
        ).devices

    @contextlib.contextmanager
    def pretended(self) -> Iterator[None]:
        """The package chooses its precision, batches and streaming as it would on this card."""
        with mock.patch.multiple(jax, default_backend=lambda: "gpu", local_devices=lambda: [self]):
            yield


GPUS = {
    "T4": Gpu(
        "Tesla T4",
        "7.5",
        40,
        15_828_320_256,
        "fpus_per_core: 64 threads_per_core_limit: 1024 clock_rate_ghz: 1.59 "
        "shared_memory_per_core: 65536 shared_memory_per_block_optin: 65536 "
        "l2_cache_size: 4194304 memory_bandwidth: 320064000000",
    ),
    "H100": Gpu(
        "NVIDIA H100 80GB HBM3",
        "9.0",
        132,
        84_978_434_048,
        "fpus_per_core: 128 threads_per_core_limit: 2048 clock_rate_ghz: 1.98 "
        "shared_memory_per_core: 233472 shared_memory_per_block_optin: 232448 "
        "l2_cache_size: 52428800 memory_bandwidth: 3352320000000",
    ),
}


class Call(NamedTuple):
    name: str
    step: Any  # Pmapped.
    inputs: tuple[Any, Any, Any]
    beside: Any  # The arrays that are on the device meanwhile, other than the step's own.


def blank(*shape: int, dtype: Any = np.uint8) -> np.ndarray:
    """An array of any size that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def calls_of(preset: str) -> tuple[str, str, list[Call]]:
    """The mapped axis, the precision and the steps of a run. All use of the package is here."""
    from erdfr_jax import replay, sessions
    from erdfr_jax.data.images import LabelledImages
    from erdfr_jax.flagfiles import config_from
    from erdfr_jax.models.backbones import variable_shapes
    from erdfr_jax.models.classifier import Classifier
    from erdfr_jax.models.head import head_of, random_rows
    from erdfr_jax.models.layers import random_variables
    from erdfr_jax.starting import network_for
    from erdfr_jax.training import generator, incremental, inference, parallel, teaching
    from erdfr_jax.training.state import Pool, SessionState
    from erdfr_jax.training.statistics import statistics_from_rows

    parallel.pmapped.cache_clear()  # A step that was traced for one card must not serve another.
    config, rng = config_from({}, preset)[0], np.random.default_rng(0)
    classes, base_classes, base_images = DATASETS[config.dataset]
    network, none = network_for(config), parallel.no_batch()
    variables = random_variables(variable_shapes(config.backbone), rng)
    size, side = network.preprocessing.size, network.preprocessing.stored_size
    calls: list[Call] = []

    # The base stage, with its images, stays on the device until the run ends.
    held: list[Any] = []
    data = LabelledImages(blank(base_images, side, side, 3), np.arange(base_images) % base_classes)
    start = sessions.Start(network, variables, "trained" if config.base_weights else "random")
    if base := sessions.plan_base(start, data, config, rng):
        inputs = base.state, base.constants, next(iter(base.batches(0)))
        calls.append(Call("base", base.program[0], inputs, base.state))
        held += [base.state, base.constants]

    head = head_of(random_rows(base_classes, network.width, rng), 16)
    statistics = statistics_from_rows(head)
    if config.base.whiten and config.base.rows == "prototypes":
        head = head.replace(centre=head.rows[0], whitening=np.eye(network.width, dtype=np.float32))
    old = Classifier(variables, head.with_room_for(classes), network)
    state, settings = SessionState(old, statistics), config.generator
    if replay.trains_generator(config):
        stage = replay.plan_generator(state, config, True, rng)
        held.append(stage.state)
        for step in dict.fromkeys(stage.program):
            name = step.__name__.removesuffix("_step")
            calls.append(Call(name, step, (stage.state, stage.constants, none), held))
        step = parallel.pmapped(generator.sample_step, config=generator.without_budgets(settings))
        inputs = stage.state.generator, (old, parallel.new_key(rng)), none
        # Counted whole, which is more than the batches that wait to be fetched.
        images = blank(settings.pool_size, size, size, 3, dtype=network.dtype)
        calls.append(
            Call(
                "sample",
                step,
                inputs,
                [held, images[: 1024 if config.incremental.frozen else None]],
            )
        )
    else:
        images = None

    count = config.protocol.ways * config.protocol.shots
    labels = base_classes + np.arange(count) % config.protocol.ways
    shots = LabelledImages(blank(count, side, side, 3), labels)
    replayed = random_rows(settings.pool_size, network.width, rng)
    pool = Pool(replayed, np.arange(settings.pool_size) % base_classes, images)
    embeddings = random_rows(count, network.width, rng)
    lesson = teaching.plan_lesson(
        state, shots, embeddings, pool, config.incremental, config.favour, rng
    )
    if config.incremental.frozen:
        fits = 1 if config.favour == "none" else 1 + teaching.FOLDS
        first = teaching.first_params(state, lesson, np.ones(count, bool), config.incremental, rng)
        starts = teaching.first_state(jax.tree.map(lambda x: np.stack([x] * fits), first))
        constants = lesson.replace(old=old.replace(variables={})), np.ones((fits, count), "f")
        step = parallel.pmapped(incremental.frozen_session, config=config.incremental)
        calls.append(Call("session", step, (starts, constants, none), held))
    else:
        stage = teaching.moving_stage(state, lesson, config, rng)
        calls.append(Call("session", stage.program[0], (stage.state, stage.constants, none), held))

    batch = inference.batch_size_for(network, base_images)
    step = parallel.pmapped(inference.features_step, network=network, size=batch)
    stored = blank(1, batch, side, side, 3)
    calls.append(Call("features", step, (variables, None, stored), [held, stored, stored]))
    return parallel.AXIS, network.dtype.name, calls


def lowered_for(gpu: Gpu, axis: str, call: Call) -> Any:
    """pmap runs only on devices that exist, so this is the `shard_map` that it stands for."""
    mesh, step = Mesh(gpu.devices, (axis,)), call.step.__wrapped__
    specs = PartitionSpec(), PartitionSpec(), PartitionSpec(axis)

    def on_one_device(state: Any, constants: Any, batch: Any) -> Any:
        return step(state, constants, jax.tree.map(lambda x: x[0], batch))

    def abstract(spec: PartitionSpec) -> Callable[[Any], jax.ShapeDtypeStruct]:
        sharding = NamedSharding(mesh, spec)
        return lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype, sharding=sharding)

    mapped = jax.shard_map(
        on_one_device, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False
    )
    inputs = (jax.tree.map(abstract(s), x) for s, x in zip(specs, call.inputs, strict=True))
    return jax.jit(mapped, keep_unused=True).lower(*inputs)


def bytes_of(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def measure(gpu: Gpu, preset: str, known: dict[str, Any], programs: Path | None) -> dict[str, Any]:
    """Each step's MiB. `known` holds the programs compiled so far, which presets often share."""
    with gpu.pretended():
        axis, precision, calls = calls_of(preset)
        lowerings = [lowered_for(gpu, axis, call) for call in calls]
    memory = {}
    for call, lowered in zip(calls, lowerings, strict=True):
        key = hashlib.sha256((gpu.name + lowered.as_text()).encode()).hexdigest()
        if key not in known:
            compiled = lowered.compile(COMPILER_OPTIONS)
            known[key] = compiled.memory_analysis()
            if programs:
                name = f"{preset}-{call.name}-sm{gpu.compute_capability}.hlo"
                (programs / name).write_text(compiled.as_text())
        used = known[key]
        own = used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes
        memory[call.name] = round((own + bytes_of(call.beside)) / MIB)
    return {"precision": precision, "memory_mib": memory}


def main() -> int:
    folder = resources.files("erdfr_jax") / "presets"
    presets = sorted(Path(x.name).stem for x in folder.iterdir() if x.name.endswith(".flags"))
    parser = argparse.ArgumentParser(description="Compiles the presets for GPUs, with no GPU.")
    parser.add_argument("--output", type=Path, help="A JSON file for the results.")
    parser.add_argument("--presets", nargs="+", choices=presets, default=presets)
    parser.add_argument("--gpus", nargs="+", choices=list(GPUS), default=list(GPUS))
    parser.add_argument("--programs", type=Path, help="A folder for the optimised programs.")
    arguments = parser.parse_args()
    if arguments.programs:
        arguments.programs.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"jax": jax.__version__, "gpus": {}}
    known: dict[str, Any] = {}
    crowded = []
    for name in arguments.gpus:
        usable, found = GPUS[name].memory_stats()["bytes_limit"] // MIB, {}
        for preset in arguments.presets:
            found[preset] = measure(GPUS[name], preset, known, arguments.programs)
            print(name, preset, json.dumps(found[preset]), flush=True)
            if max(found[preset]["memory_mib"].values()) > (1 - SHARE_TO_SPARE) * usable:
                crowded.append(f"{preset} on the {name}")
        results["gpus"][name] = {"usable_mib": usable, "presets": found}
    if arguments.output:
        arguments.output.write_text(json.dumps(results, indent=1) + "\n")
    if crowded:
        print(f"Less than a third of the memory is left by {', '.join(crowded)}.", file=sys.stderr)
    return 1 if crowded else 0


if __name__ == "__main__":
    sys.exit(main())
