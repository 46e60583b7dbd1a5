"""Reads runs' results, and groups those that differ only in seed and draw."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from erdfr_jax.benchmark.report.published import benchmark_of
from erdfr_jax.config.fields import as_text, flatten, is_among
from erdfr_jax.config.schema import METHODS_OWN, OPERATIONAL, Config
from erdfr_jax.errors import UserError, one_line
from erdfr_jax.system.user_code import has_changed

MEASURES = ("first", "last", "average", "base", "novel", "harmonic")
REPEATS = ("seed", "protocol.draw_seed", "protocol.order_seed")
ALWAYS_NAMED = ("method", "generator.space", "protocol.validation", "quick")
TITLES = {
    "erdfr (pixels)": "ERDFR, generated images",
    "erdfr (features)": "Feature replay",
    "prototypes": "Prototypes",
    "calibrated": "Calibrated prototypes",
    "whitened": "Whitened prototypes",
    "finetune": "Fine-tuning",
    "real_replay": "Real images replayed",
    "teen": "TEEN",
    "fecam": "FeCAM",
    "ranpac": "RanPAC",
    "base.steps=0": "frozen backbone",
}


@dataclass(frozen=True)
class Run:
    path: Path
    results: dict[str, Any]
    measures: dict[str, float | None]

    @property
    def repeat(self) -> tuple[object, ...]:
        return tuple(self.results["settings"].get(name) for name in REPEATS)

    @property
    def recipe(self) -> dict[str, Any]:
        """What must be the same for two runs to be averaged."""
        shots = "standard" if self.results["standard_protocol"] else "drawn"
        settings = flatten(Config()) | self.results["settings"]
        kept = {k: v for k, v in settings.items() if not is_among(k, REPEATS + OPERATIONAL)}
        return {"preset": self.results["preset"], **kept, "shots": shots}


@dataclass(frozen=True)
class Group:
    label: str  # In the words of the flags.
    title: str  # In those of a paper.
    runs: list[Run]

    @property
    def benchmark(self) -> str | None:
        return benchmark_of(self.runs[0].results)

    def values(self, measure: str) -> list[float | None]:
        return [run.measures[measure] for run in self.runs]

    def curves(self, key: str) -> list[list[float]]:
        return [[session[key] for session in run.results["sessions"]] for run in self.runs]


def read_run(path: Path) -> Run:
    try:
        results = json.loads(path.read_bytes())
        first, last = results["sessions"][0], results["sessions"][-1]
        values = [first["accuracy"], last["accuracy"], results["average_accuracy"]]
        values += [last["base_accuracy"], last["novel_accuracy"], last["harmonic_mean"]]
        complete = results["complete"] and results["settings"]
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise UserError(f"{path} is not a run's results ({one_line(error)}).") from error
    if not complete:
        raise UserError(f"{path} is of an unfinished run. Run its command again to finish it.")
    return Run(path, results, dict(zip(MEASURES, values, strict=True)))


def read_runs(places: Sequence[Path]) -> list[Run]:
    paths: dict[Path, Path] = {}
    for place in places:
        found = [place] if place.is_file() else sorted(place.rglob("results.json"))
        if not found:
            raise UserError(f"There is no results.json in {place}. Give a run's workdir.")
        paths |= {path.resolve(): path for path in found}
    return [read_run(path) for path in paths.values()]


def grouped(runs: Sequence[Run]) -> list[Group]:
    """Each group is labelled with the settings that set it apart from the first of its preset."""
    by_recipe: dict[str, list[Run]] = {}
    for run in runs:
        by_recipe.setdefault(json.dumps(run.recipe, sort_keys=True), []).append(run)
    # A preset's trained backbones come before its frozen one, which is then named as such.
    ordered = sorted(by_recipe.values(), key=lambda members: not members[0].recipe["base.steps"])
    firsts: dict[str, dict[str, Any]] = {}
    groups, presets = [], {run.results["preset"] for run in runs}
    for members in ordered:
        recipe = members[0].recipe
        first = firsts.setdefault(recipe["preset"], recipe)
        of_method = firsts.setdefault(f"--method={recipe['method']}", recipe)
        space = f" ({recipe['generator.space']})" * (recipe["method"] == "erdfr")
        words = [recipe["method"] + space]
        for name, value in recipe.items():
            # A method's own settings are compared with those of its first group.
            is_own = name.startswith(("method", *METHODS_OWN))
            usual = (of_method if is_own else first).get(name, value)
            if name not in ALWAYS_NAMED and value != usual:
                words.append(f"{name}={as_text(value)}")
        if any(has_changed(run.results.get("source_files", {})) for run in members):
            words.append("(its code has changed since)")
        if recipe["protocol.validation"]:
            words.append("on validation")
        if recipe.get("quick"):
            words.append("(quick)")
        title = ", ".join(TITLES.get(word, word.rpartition(":")[2]) for word in words)
        title = f"{recipe['preset']}: " * (len(presets) > 1) + title.replace(", (", " (")
        groups.append(Group(" ".join([recipe["preset"], *words]), title, members))
    return groups
