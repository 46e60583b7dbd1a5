"""Reads runs' results, groups those that differ only in seed and draw, and tabulates them."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from erdfr_jax.benchmark.report.published import SUMMARIES
from erdfr_jax.config.fields import as_text, flatten, is_among
from erdfr_jax.config.schema import OPERATIONAL, Config
from erdfr_jax.errors import UserError, one_line
from erdfr_jax.system.user_code import has_changed

MEASURES = ("first", "last", "average", "base", "novel", "harmonic")
REPEATS = ("seed", "protocol.draw_seed", "protocol.order_seed")
ALWAYS_NAMED = ("method", "generator.space", "protocol.validation", "quick")


@dataclass(frozen=True)
class Run:
    path: Path
    results: dict[str, Any]
    measures: dict[str, float | None]

    @property
    def recipe(self) -> dict[str, Any]:
        """What must be the same for two runs to be averaged."""
        shots = "standard" if self.results["standard_protocol"] else "drawn"
        settings = flatten(Config()) | self.results["settings"]
        kept = {k: v for k, v in settings.items() if not is_among(k, REPEATS + OPERATIONAL)}
        return {"preset": self.results["preset"], **kept, "shots": shots}


@dataclass(frozen=True)
class Group:
    label: str
    runs: list[Run]

    @property
    def benchmark(self) -> str | None:
        """The dataset whose published results these runs may stand beside."""
        results = self.runs[0].results
        settings = results["settings"]
        whole = settings["protocol.sessions"] == (10 if settings["dataset"] == "cub200" else 8)
        comparable = results["standard_protocol"] and whole and not settings.get("quick")
        return settings["dataset"] if comparable else None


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
    firsts: dict[str, dict[str, Any]] = {}
    groups = []
    for members in by_recipe.values():
        recipe = members[0].recipe
        first = firsts.setdefault(recipe["preset"], recipe)
        of_method = firsts.setdefault(f"--method={recipe['method']}", recipe)
        words = [recipe["preset"], recipe["method"]]
        if recipe["method"] == "erdfr":
            words.append(f"({recipe['generator.space']})")
        for name, value in recipe.items():
            # A method's own settings are compared with those of its first group.
            usual = (of_method if name.startswith("method") else first).get(name, value)
            if name not in ALWAYS_NAMED and value != usual:
                words.append(f"{name}={as_text(value)}")
        if any(has_changed(run.results.get("source_files", {})) for run in members):
            words.append("(its code has changed since)")
        if recipe["protocol.validation"]:
            words.append("on validation")
        if recipe.get("quick"):
            words.append("(quick)")
        groups.append(Group(" ".join(words), members))
    return groups


def mean_and_deviation(runs: Sequence[Run], measure: str) -> tuple[float | None, float | None]:
    """The deviation is the sample's, and so undefined for one run."""
    values = [value for run in runs if (value := run.measures[measure]) is not None]
    mean = statistics.fmean(values) if values else None
    return mean, statistics.stdev(values) if len(values) > 1 else None


def spread_text(mean: float | None, deviation: float | None) -> str | None:
    if mean is None:
        return None
    return f"{mean:.2f}" if deviation is None else f"{mean:.2f} ± {deviation:.2f}"


def readable_table(
    groups: Sequence[Group], published: bool = True
) -> tuple[list[str], list[list[Any]]]:
    rows: list[list[Any]] = [
        [g.label, len(g.runs), *(spread_text(*mean_and_deviation(g.runs, m)) for m in MEASURES)]
        for g in groups
    ]
    for dataset in dict.fromkeys(g.benchmark for g in groups if g.benchmark and published):
        for name, values in SUMMARIES[dataset].items():
            rows.append([f"{dataset} {name} (published)", None, *values, None, None, None])
    return ["run", "runs", *MEASURES], rows


def numeric_table(groups: Sequence[Group]) -> tuple[list[str], list[list[Any]]]:
    header = ["run", "runs", *(f"{m}_{part}" for m in MEASURES for part in ("mean", "deviation"))]
    return header, [
        [g.label, len(g.runs), *(x for m in MEASURES for x in mean_and_deviation(g.runs, m))]
        for g in groups
    ]
