"""`erdfr run`: one benchmark, or one for each seed, draw and method on a shared base model."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from erdfr_jax import settings
from erdfr_jax.config import Config
from erdfr_jax.flagfiles import FIELDS, config_from, read_flags

SWEPT = {"methods": "method", "draws": "protocol.draw_seed", "seeds": "seed"}


def run_name(config: Config) -> str:
    draw = config.protocol.draw_seed
    return f"{config.method}-seed{config.seed}" + ("" if draw is None else f"-draw{draw}")


def planned_runs(flags: dict[str, Any]) -> list[tuple[Config, Path]]:
    """Each run's settings and workdir. In a sweep, the first run's base model serves the rest."""
    config, preset = config_from(flags)
    values = settings.flatten(config)
    stem = f"runs/{preset}" + "-validation" * config.protocol.validation + "-quick" * config.quick
    choices = {
        name: dict.fromkeys(
            settings.parse(name, FIELDS[name], text.strip()) for text in values[flag].split(",")
        )
        for flag, name in SWEPT.items()
        if values[flag]
    }
    if not choices:
        return [(config, Path(config.workdir or f"{stem}-{run_name(config)}"))]
    runs: list[tuple[Config, Path]] = []
    for chosen in itertools.product(*choices.values()):
        changes: dict[str, Any] = dict(zip(choices, chosen, strict=True))
        if runs:
            changes["base_weights"] = str(runs[0][1])
        member = config_from(flags | changes)[0]
        runs.append((member, Path(config.workdir or stem) / run_name(member)))
    return runs


def run(words: Sequence[str]) -> None:
    flags = read_flags(words)
    config, preset = config_from(flags)
    runs = planned_runs(flags)

    from erdfr_jax.reporting import session_table, summary, tables
    from erdfr_jax.running import benchmark, cluster, devices
    from erdfr_jax.runtime import set_up_jax

    set_up_jax()
    cluster.join(config.cluster)
    devices.check_accelerator()
    if not cluster.is_writer():
        logging.getLogger("erdfr_jax").setLevel(logging.WARNING)
    for member, root in runs:
        results = benchmark.run_benchmark(member, preset, root)
        if cluster.is_writer():
            print(f"{session_table.session_table(results)}\nResults: {root / 'results.json'}")
    if len(runs) > 1 and cluster.is_writer():
        groups = summary.grouped(summary.read_runs([root for _, root in runs]))
        print(f"\n{tables.as_text(*summary.readable_table(groups))}")
