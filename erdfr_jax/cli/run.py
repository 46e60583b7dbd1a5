"""`erdfr run`: one benchmark, or one for each seed, draw and method on a shared base model."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from erdfr_jax import settings
from erdfr_jax.config import Config, check_combination
from erdfr_jax.flagfiles import FIELDS, config_from, read_flags

SWEPT = {"methods": "method", "draws": "protocol.draw_seed", "seeds": "seed"}


def run_name(config: Config) -> str:
    draw = config.protocol.draw_seed
    return f"{config.method}-seed{config.seed}" + ("" if draw is None else f"-draw{draw}")


def planned_runs(config: Config, preset: str) -> list[tuple[Config, Path]]:
    """Each run's settings and workdir. In a sweep, the first run's base model serves the rest."""
    values = settings.flatten(config)
    stem = f"runs/{preset}" + ("-validation" if config.protocol.validation else "")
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
        member = settings.updated(config, changes)
        check_combination(member)
        runs.append((member, Path(config.workdir or stem) / run_name(member)))
    return runs


def run(words: Sequence[str]) -> None:
    config, preset = config_from(read_flags(words))
    runs = planned_runs(config, preset)

    from erdfr_jax.reporting import session_table, summary, tables
    from erdfr_jax.running import benchmark, cluster
    from erdfr_jax.runtime import set_up_jax

    set_up_jax()
    cluster.join(config.cluster)
    if not cluster.is_writer():
        logging.getLogger("erdfr_jax").setLevel(logging.WARNING)
    for member, root in runs:
        results = benchmark.run_benchmark(member, preset, root)
        if cluster.is_writer():
            print(f"{session_table.session_table(results)}\nResults: {root / 'results.json'}")
    if len(runs) > 1 and cluster.is_writer():
        groups = summary.grouped(summary.read_runs([root for _, root in runs]))
        print(f"\n{tables.as_text(*summary.readable_table(groups))}")
