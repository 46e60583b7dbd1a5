"""Where compiled programs and decoded benchmarks are kept. All of it can be deleted."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("ERDFR_CACHE") or platformdirs.user_cache_dir("erdfr-jax"))


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has set one up."""
    import jax

    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
