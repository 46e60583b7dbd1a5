"""What the device at hand can do. Programs are traced to suit it."""

import functools
import os
from pathlib import Path

import jax


def has_bfloat16() -> bool:
    """Whether bfloat16 is faster here. Before Ampere, a GPU converts it to float32 and back."""
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return device.platform == "tpu"
    # NVIDIA's read like "7.5". Other makers' have other forms, and stay with float32.
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return major.isdigit() and int(major) >= 8


def device_memory() -> int | None:
    """The bytes that JAX may use on one device, if the device says. The CPU does not."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Whether this is a CPU with bfloat16 products. Only Linux on x86 says so plainly."""
    facts = Path("/proc/cpuinfo")
    return jax.default_backend() == "cpu" and facts.exists() and "avx512_bf16" in facts.read_text()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
