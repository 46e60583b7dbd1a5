"""Rewrites the docs' tables from experiments/results/ and the flags: python experiments/tables.py

A table stands between `<!-- table NAME -->` and `<!-- end -->`.
"""

import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from erdfr_jax import settings
from erdfr_jax.config import Config
from erdfr_jax.reporting import summary
from erdfr_jax.reporting.tables import as_markdown

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "experiments/results"
Table = tuple[list[str], list[list[Any]]]

ABLATION = {
    "The published method": "1-*",
    "No entropy term": "2-*",
    "Distillation in place of relabelling": "3-*",
    "No replay": "4-*",
    "Real old images replayed": "5-*",
    "Prototypes": "6-*",
}
# For each folder of results: its rows' titles, and the runs behind each.
RUNS = {
    "authors": {
        "erdfr, feature replay": "1-*",
        "erdfr, pixel replay (small budget)": "6-*",
        "erdfr, feature replay, favour=balance": "3-*",
        "real_replay": "5-*",
        "prototypes": "2-*",
        "Other draws: erdfr, feature replay": "4-*/erdfr*",
        "Other draws: prototypes": "4-*/prototypes*",
    },
    "validation": {
        "erdfr, feature replay": "1-*/erdfr*",
        "No mirrored shots": "2-*",
        "No calibration": "3-*",
        "Calibration alone, no training on replay": "4-*",
        "prototypes": "1-*/prototypes*",
    },
    "validation_digits": {
        "erdfr, pixel replay": "*/1-*/erdfr*",
        "No anchoring": "*/2-*",
        "No calibration": "*/3-*",
        "Calibration alone, no training on replay": "*/4-*",
        "prototypes": "*/1-*/prototypes*",
    },
    "digits": {name: f"*/{name}*" for name in ("erdfr", "prototypes", "real_replay", "finetune")},
    "ablation_cifar": ABLATION,
    "ablation_digits": ABLATION
    | {"2 replayed images a step, not 10": "7-replay2", "50 replayed images a step": "7-replay50"},
    "base_recipe": {
        "Plain cross-entropy": "plain",
        "Spread loss, two views": "spread",
        "Spread, three views": "views3",
        "Spread, AutoAugment-like policy": "policy",
        "Spread, weight averaging": "ema",
        "Spread, half-turn classes": "rot_noavg",
        "Spread, half-turn classes, averaged over turns": "rot",
        "The same without whitening": "rot_nowhite",
    },
    "averaging": {
        f"Seed {seed}, {title}": f"{folder}/seed{seed}"
        for seed in range(3)
        for title, folder in (("last weights", "off"), ("averaged weights", "on"))
    },
    "cub50": {
        "erdfr, pixel replay": "1-*/erdfr*",
        "erdfr, feature replay": "2-*",
        "prototypes": "1-*/prototypes*",
        "prototypes without whitening": "3-*",
    },
}
# The folders in which erdfr and prototypes ran on the same base models and shots.
PAIRED = {
    "cifar100_authors, other draws": "authors/4-draws",
    "digits": "digits",
    "cub200, classes 1 to 50": "cub50/1-cub200",
    "cifar100": "small_budgets/cifar100",
    "cifar100_resnet12, 20 classes": "small_budgets/cifar100_resnet12",
    "mini_imagenet, 20 classes": "small_budgets/mini_imagenet",
    "mini_imagenet, 60 steps": "small_budgets/mini_imagenet_all",
    "mini_imagenet_resnet12, 10 classes": "small_budgets/mini_imagenet_resnet12",
}


def read(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / name).read_text())


def coverage_text(runs: list[summary.Run]) -> str | None:
    lasts = [run.results["sessions"][-1] for run in runs]
    if lasts[0]["coverage"] is None:
        return None
    return f"{statistics.fmean(x['coverage'] for x in lasts):.0f} of {lasts[0]['old_classes']}"


def run_table(name: str) -> Table:
    rows = []
    for title, pattern in RUNS[name].items():
        runs = summary.read_runs(sorted((RESULTS / name).glob(pattern)))
        (row,) = summary.readable_table([summary.Group(title, runs)], published=False)[1]
        rows.append([*row, coverage_text(runs)])
    return ["", "runs", *summary.MEASURES, "coverage"], rows


def paired_table() -> Table:
    rows = []
    for title, folder in PAIRED.items():
        ours, theirs = (
            summary.read_runs(sorted((RESULTS / folder).rglob(f"{method}-*")))
            for method in ("erdfr", "prototypes")
        )
        gains = [
            a.results["sessions"][-1]["accuracy"] - b.results["sessions"][-1]["accuracy"]
            for a, b in zip(ours, theirs, strict=True)
        ]
        means = [
            summary.mean_and_deviation(runs, measure)[0]
            for runs, measure in ((ours, "first"), (ours, "last"), (theirs, "last"))
        ]
        spread = [f"{gain:+.2f}" for gain in (statistics.fmean(gains), min(gains))]
        rows.append([title, len(gains), *means, *spread, coverage_text(ours)])
    return [
        "preset",
        "runs",
        "first",
        "erdfr",
        "prototypes",
        "gain",
        "least gain",
        "coverage",
    ], rows


def photo_table() -> Table:
    rows = []
    for path in sorted((RESULTS / "photos").glob("*.json")):
        found = json.loads(path.read_text())
        for method in ("erdfr", "prototypes"):
            scores = [found[method][key] for key in ("accuracy", "base_accuracy", "novel_accuracy")]
            rows.append([path.stem.split("-")[0], found["backbone"], method, *scores])
    return ["data", "backbone", "method", "all", "old", "new"], rows


def photo_time_table() -> Table:
    rows = []
    for path in sorted((RESULTS / "photos").glob("flowers-*.json")):
        found = json.loads(path.read_text())
        learn = max(found["erdfr"]["learn"], key=lambda step: step["seconds"])
        steps = found["train"], learn, found["predict"]
        peak = max(step["peak_mb"] for step in steps)
        rows.append([found["backbone"], *(f"{step['seconds']:.1f}" for step in steps), peak])
    return ["backbone", "train (s)", "slowest learn (s)", "predict (s)", "peak MB"], rows


def import_table() -> Table:
    rows = []
    for path in sorted((RESULTS / "imported").glob("*.json")):
        found = json.loads(path.read_text())
        for method in ("erdfr", "prototypes"):
            new, old, estimate = (found[method][key] for key in ("new", "old", "estimated_loss"))
            rows.append([path.stem, method, new, found["old_before"], old, estimate])
    return [
        "classifier",
        "method",
        "new",
        "old before",
        "old after",
        "estimated loss",
    ], rows


def speed_table(part: str) -> Table:
    def cell(value: Any) -> str:
        return f"{value['seconds']} s, {value['peak_mb']} MB" if type(value) is dict else str(value)

    entries = read("speed/cpu.json")[part]
    header = [key.replace("_", " ") for key in entries[0]]
    return header, [list(map(cell, entry.values())) for entry in entries]


def accelerator_table() -> Table:
    """Each step's GiB on a T4, and the largest of them on each card."""
    t4, h100 = (read("accelerators.json")["gpus"][name] for name in ("T4", "H100"))
    steps = ["base", "auxiliary", "generator", "sample", "session", "features"]

    def gibibytes(mebibytes: int | None) -> str | None:
        return None if mebibytes is None else f"{mebibytes / 1024:.2f}"

    rows = []
    for preset, found in t4["presets"].items():
        memory = found["memory_mib"]
        spare = 1 - max(memory.values()) / t4["usable_mib"]
        on_h100 = max(h100["presets"][preset]["memory_mib"].values())
        each = [gibibytes(memory.get(step)) for step in steps]
        rows.append([preset, *each, f"{spare:.0%}", gibibytes(on_h100)])
    return ["preset", *steps, "T4 to spare", "H100, largest step"], rows


def flag_table() -> str:
    lines = ["| Flag | Default | Meaning | Takes |", "| --- | --- | --- | --- |"]
    for name, field, value in settings.walk(Config()):
        cells = (
            f"`--{name}`",
            settings.as_text(value),
            field.metadata["help"],
            settings.allowed(field),
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def table(name: str) -> str:
    others: dict[str, Callable[[], Table]] = {
        "paired": paired_table,
        "photos": photo_table,
        "photo_times": photo_time_table,
        "imported": import_table,
        "accelerators": accelerator_table,
    }
    if name == "flags":
        return flag_table()
    if name.startswith("speed_"):
        return as_markdown(*speed_table(name.removeprefix("speed_")))
    return as_markdown(*(others[name]() if name in others else run_table(name)))


def refreshed(page: Path) -> str:
    return re.sub(
        r"<!-- table (\w+) -->\n.*?<!-- end -->",
        lambda match: f"<!-- table {match[1]} -->\n{table(match[1])}\n<!-- end -->",
        page.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    for page in (ROOT / "docs").glob("*.md"):
        page.write_text(refreshed(page), encoding="utf-8")
