"""Process-wide set-up: the cache folder, and JAX's compiler options."""

import os
from importlib import metadata
from pathlib import Path

from erdfr_jax.system.paths import local_path

# XLA's Eigen convolutions are up to 1.8 times as fast as its newer default on narrow layers.
# An XLA that lacks a flag aborts, so this one goes only to the releases it was tried on.
CPU_FLAG = "--xla_cpu_experimental_ynn_fusion_type"
TRIED_ON = ("0.10.",)


def cache_folder() -> Path:
    """Holds compiled programs and decoded benchmarks. All of it can be deleted."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "erdfr-jax"
    return local_path(os.environ.get("ERDFR_CACHE") or usual)


def set_up_jax() -> None:
    """Turns on the persistent compilation cache. Whatever the user has set stays as it is."""
    import jax

    flags = os.environ.get("XLA_FLAGS", "")
    if CPU_FLAG not in flags and metadata.version("jaxlib").startswith(TRIED_ON):
        os.environ["XLA_FLAGS"] = f"{flags} {CPU_FLAG}=individual_dot".strip()
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
