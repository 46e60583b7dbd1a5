"""The contents of results.json."""

import dataclasses
import platform
import statistics
from importlib import metadata
from typing import Any

import numpy as np

from erdfr_jax import __version__
from erdfr_jax.config import Config
from erdfr_jax.data.protocol import Cut
from erdfr_jax.running.base_model import BaseSource
from erdfr_jax.running.devices import device_summary
from erdfr_jax.storage.workdir import FORMAT, deciding_settings

LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def results_of(
    sessions: list[dict[str, Any]], cut: Cut, config: Config, preset: str, source: BaseSource
) -> dict[str, Any]:
    accuracies = [session["accuracy"] for session in sessions]
    settings = deciding_settings(dataclasses.replace(config, protocol=cut.protocol))
    settings |= source.settings | {"precision": np.dtype(source.start.network.dtype).name}
    settings["quick"] = config.quick or source.settings.get("quick", False)
    return {
        "format": FORMAT,
        "preset": preset,
        "complete": len(sessions) == len(cut.classes),
        "scored_on": "validation" if cut.protocol.validation else "test",
        "quick": settings["quick"],
        "standard_protocol": cut.standard,
        "average_accuracy": statistics.fmean(accuracies),
        "performance_drop": accuracies[0] - accuracies[-1],
        "seconds": round(sum(session["seconds"] for session in sessions), 2),
        "sessions": sessions,
        "settings": settings,
        "device": device_summary(),
        "versions": {"erdfr-jax": __version__, "python": platform.python_version()}
        | {name: metadata.version(name) for name in LIBRARIES},
    }
