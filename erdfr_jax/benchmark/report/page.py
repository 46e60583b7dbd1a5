"""The report as one HTML page that needs no other file."""

import base64
from collections.abc import Iterator, Sequence
from html import escape

import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

from erdfr_jax.benchmark.report import plots
from erdfr_jax.benchmark.report.summary import Group
from erdfr_jax.benchmark.report.tables import Table
from erdfr_jax.system.tables import cells

GENERATOR_TAG = '<meta name="generator" content="erdfr report">'
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.25em 0.8em; border-bottom: 1px solid #ddd; text-align: left; }
td + td { white-space: nowrap; }
img { max-width: 100%; }
h2 { margin-top: 2em; font-size: 1.15em; }
"""


def as_html(table: Table) -> str:
    return tabulate(cells(table[1]), table[0], "html", disable_numparse=True)


def picture(figure: Figure, meaning: str) -> str:
    data = base64.b64encode(plots.as_file(figure, "png")).decode()
    return f'<img alt="{meaning}" src="data:image/png;base64,{data}">'


def group_section(group: Group) -> Iterator[str]:
    run = group.runs[0]
    results, last = run.results, run.results["sessions"][-1]
    device, settings = results["device"], results["settings"]
    facts = (
        f"Seed {settings['seed']}, scored on {results['scored_on']} images, "
        f"{results['seconds']:.0f} s on {device['count']} x {device['kind']}."
    )
    if last["coverage"] is not None:
        facts += f" The last replay covers {last['coverage']} of {last['old_classes']} classes."
    yield f"<h2>{escape(group.label)}</h2><p>{escape(facts)}</p>"
    file = run.path.with_name("details.npz")
    details = dict(np.load(file)) if file.is_file() else {}
    if "confusion" in details:
        figure = plots.confusion_figure(details["confusion"], results["sessions"][0]["classes"])
        yield picture(figure, "Confusion matrix")
    if last["coverage"] is not None:
        figure = plots.entropy_figure(last["entropy_histogram"], last["old_classes"])
        yield picture(figure, "Entropy histogram")
    if "images" in details:
        figure = plots.generated_figure(details["images"], details["image_labels"])
        yield picture(figure, "Generated images")


def report_page(
    groups: Sequence[Group], summary: Table, by_session: Table, accuracy: Figure, balance: Figure
) -> str:
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8">{GENERATOR_TAG}',
        f"<title>ERDFR report</title><style>{STYLE}</style><h1>ERDFR report</h1>",
        "<p>Percent, as mean ± sample deviation over runs. Base, novel and their harmonic mean "
        "are of the last session. Published rows were not measured here.</p>",
        as_html(summary),
        "<h2>By session</h2>",
        as_html(by_session),
        picture(accuracy, "Accuracy by session"),
        picture(balance, "Base and novel accuracy by session"),
        *(part for group in groups for part in group_section(group)),
    ]
    return "\n".join([*parts, "</html>"])
