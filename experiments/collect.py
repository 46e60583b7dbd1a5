"""Sums up a study's runs in one small file: python experiments/collect.py RUNS/STUDY OUTPUT.csv"""

import sys
from pathlib import Path

from erdfr_jax.benchmark.report import summary
from erdfr_jax.system.tables import as_csv

if __name__ == "__main__":
    folder, output = map(Path, sys.argv[1:])
    rows = []
    for run in summary.read_runs([folder]):
        last, versions = run.results["sessions"][-1], run.results["versions"]
        measures = [value and round(value, 4) for value in run.measures.values()]
        replay = last["coverage"], last.get("old_classes")
        made_with = versions["erdfr-jax"], versions["jax"], run.results["device"]["kind"]
        name, seconds = run.path.parent.relative_to(folder), run.results["seconds"]
        rows.append([name, *measures, *replay, seconds, *made_with])
    header = (
        "run",
        *summary.MEASURES,
        "coverage",
        "old_classes",
        "seconds",
        "erdfr",
        "jax",
        "device",
    )
    output.write_text(as_csv(header, rows) + "\n")
