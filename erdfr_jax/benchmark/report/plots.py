"""The report's figures."""

import io
import textwrap
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from erdfr_jax.benchmark.report.published import PAPER_BY_SESSION, SUMMARIES
from erdfr_jax.benchmark.report.summary import Group
from erdfr_jax.shapes import Tree

TITLES = {
    "base_accuracy": "Base classes",
    "novel_accuracy": "Novel classes",
    "harmonic_mean": "Harmonic mean",
}


def style_of(index: int) -> dict[str, Tree]:
    """Markers differ too, for a page printed in grey."""
    colour = matplotlib.colormaps["tab10"](index % 10)
    return {"color": colour, "marker": "os^Dv<>"[index % 7], "ms": 3.5, "linewidth": 1.2}


def as_label(text: str) -> str:
    """Matplotlib hides a label that starts with _, and reads $ as mathematics."""
    return " " + textwrap.fill(text, 50).replace("$", r"\$")


def draw_curves(axes: Axes, groups: Sequence[Group], curves: Sequence[np.ndarray]) -> None:
    """The mean of each [runs, sessions] array, in a band of one deviation."""
    for index, (group, values) in enumerate(zip(groups, curves, strict=True)):
        sessions, mean, style = np.arange(values.shape[1]), values.mean(0), style_of(index)
        axes.plot(sessions, mean, label=as_label(group.title), **style)
        if len(values) > 1:
            low, high = (mean + sign * values.std(0, ddof=1) for sign in (-1, 1))
            axes.fill_between(sessions, low, high, color=style["color"], alpha=0.15, linewidth=0)
    axes.set_xlabel("Session")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def curves_of(groups: Sequence[Group], key: str) -> list[np.ndarray]:
    return [np.array(group.curves(key), float) for group in groups]


def draw_published(axes: Axes, groups: Sequence[Group]) -> None:
    """Each rival's last accuracy, with its name beside it and clear of the others'."""
    rivals = []
    for benchmark, group in {g.benchmark: g for g in groups if g.benchmark}.items():
        if paper := PAPER_BY_SESSION.get(benchmark):
            axes.plot(paper, "k--", linewidth=1)
        session = len(group.curves("accuracy")[0]) - 1
        rivals += [(x[1], session, name) for name, x in SUMMARIES[benchmark].items()]
    if not rivals:
        return
    rivals.sort()
    lasts, sessions, _ = zip(*rivals, strict=True)
    axes.plot(sessions, lasts, "kx", ms=4, label=" Published")
    gap, height = 0.05 * np.ptp(axes.get_ylim()), -np.inf
    line = {"arrowstyle": "-", "color": "grey", "linewidth": 0.5, "relpos": (0, 0.5)}
    for last, session, name in rivals:
        height = max(last, height + gap)
        place = 1.1 * max(sessions), height
        axes.annotate(name, (session, last), place, fontsize=8, va="center", arrowprops=line)


def reference_for(group: Group, groups: Sequence[Group]) -> Group:
    """Prototypes on the same protocol if they were run, or else the first method on it."""

    def protocol(other: Group) -> object:
        return other.runs[0].recipe["preset"], other.curves("classes")[0]

    alike = [other for other in groups if protocol(other) == protocol(group)]
    return min(alike, key=lambda other: other.runs[0].recipe["method"] != "prototypes")


def differences(group: Group, reference: Group) -> np.ndarray:
    """Run by run where both have the same seeds and draws, which takes out what those share."""
    ours, theirs = curves_of([group, reference], "accuracy")
    own, other = ([run.repeat for run in each.runs] for each in (group, reference))
    paired = set(own) <= set(other)
    return ours - (theirs[[other.index(key) for key in own]] if paired else theirs.mean(0))


def with_legend(figure: Figure) -> Figure:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure


def accuracy_figure(groups: Sequence[Group]) -> Figure:
    """A second panel shows differences too small to see on the curves."""
    references = [reference_for(group, groups) for group in groups]
    compares = any(group is not other for group, other in zip(groups, references, strict=True))
    figure = Figure((11 if compares else 7, 4.2 + 0.08 * len(groups)), layout="constrained")
    axes = figure.subplots(1, 1 + compares, squeeze=False)[0]
    draw_curves(axes[0], groups, curves_of(groups, "accuracy"))
    draw_published(axes[0], groups)
    axes[0].set_ylabel("Accuracy on all classes seen (%)")
    if compares:
        draw_curves(axes[1], groups, list(map(differences, groups, references)))
        names = dict.fromkeys(reference.title for reference in references)
        axes[1].set_ylabel(as_label(f"Points above {' or '.join(names)}"))
    return with_legend(figure)


def balance_figure(groups: Sequence[Group]) -> Figure:
    figure = Figure((11, 3.6 + 0.08 * len(groups)), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, 3), TITLES.items(), strict=True):
        draw_curves(axes, groups, curves_of(groups, key))
        axes.set_title(f"{title} (%)")
    return with_legend(figure)


def as_file(figure: Figure, kind: str) -> bytes:
    """Journals refuse the Type 3 fonts that Matplotlib would embed in a PDF."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(buffer, format=kind, dpi=100)
    return buffer.getvalue()


def confusion_figure(cells: np.ndarray, base_classes: int) -> Figure:
    """From rows of (label, prediction, count). Past 500 classes, neighbours share a cell."""
    classes = cells[:, :2].max() + 1
    edges = np.linspace(-0.5, classes - 0.5, min(classes, 500) + 1)
    matrix = np.histogram2d(cells[:, 0], cells[:, 1], (edges, edges), weights=cells[:, 2])[0]
    figure = Figure((5.4, 4.4), layout="constrained")
    axes = figure.subplots()
    shares = 100 * matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    extent = (edges[0], edges[-1], edges[-1], edges[0])
    figure.colorbar(axes.imshow(shares, "Blues", extent=extent), label="% of the true class")
    for line in (axes.axhline, axes.axvline):
        line(base_classes - 0.5, color="tab:red", linewidth=0.8)
    axes.set(xlabel="Predicted class", ylabel="True class", title="Confusion (red: base | novel)")
    return figure


def entropy_figure(counts: Sequence[int], classes: int) -> Figure:
    figure = Figure((5.4, 4.4), layout="constrained")
    axes = figure.subplots()
    axes.stairs(counts, np.linspace(0, np.log(classes), len(counts) + 1), fill=True)
    axes.set(xlabel="Entropy of the old model's prediction (nats)", ylabel="Replayed samples")
    axes.set_title("Replay in the last session")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def generated_figure(images: np.ndarray, labels: np.ndarray) -> Figure:
    """A column for each class that the old model gave to some image, up to 200 classes."""
    classes, side = np.unique(labels)[:200], images.shape[1]
    bands = np.array_split(classes, range(20, len(classes), 20))
    depth = np.bincount(labels).max()
    figure = Figure((11, len(bands) * (0.55 * depth + 0.3) + 0.4), layout="constrained")
    figure.suptitle("Generated images, by the class that the old model gives them")
    for axes, band in zip(figure.subplots(len(bands), squeeze=False)[:, 0], bands, strict=True):
        sheet = np.full((depth, side + 1, len(bands[0]), side + 1, 3), 255, np.uint8)
        for column, label in enumerate(band):
            own = images[labels == label]
            sheet[: len(own), :side, column, :side] = own
        axes.imshow(sheet.reshape(depth * (side + 1), -1, 3), interpolation="nearest")
        axes.set_xticks((np.arange(len(band)) + 0.5) * (side + 1) - 1, map(str, band))
        axes.set_yticks([])
        axes.tick_params(length=0, labelsize=8)
        axes.spines[:].set_visible(False)
    return figure
