"""The report's figures."""

import textwrap
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from erdfr_jax.benchmark.report.published import PAPER_BY_SESSION, SUMMARIES
from erdfr_jax.benchmark.report.summary import Group

TITLES = {
    "base_accuracy": "Base classes",
    "novel_accuracy": "Novel classes",
    "harmonic_mean": "Harmonic mean",
}


def draw_curves(axes: Axes, groups: Sequence[Group], key: str) -> None:
    """Each group's mean by session, in a band of one deviation."""
    for index, group in enumerate(groups):
        values = np.array([[s[key] for s in run.results["sessions"]] for run in group.runs], float)
        sessions, mean = np.arange(values.shape[1]), values.mean(0)
        colour = matplotlib.colormaps["tab10"](index % 10)
        # Matplotlib hides a label that starts with _, and reads $ as mathematics.
        label = " " + textwrap.fill(group.label, 90).replace("$", r"\$")
        axes.plot(sessions, mean, marker="os^"[index // 10 % 3], ms=4, color=colour, label=label)
        if len(values) > 1:
            deviation = values.std(0, ddof=1)
            axes.fill_between(
                sessions, mean - deviation, mean + deviation, color=colour, alpha=0.15
            )
    axes.set_xlabel("Session")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def accuracy_figure(groups: Sequence[Group]) -> Figure:
    figure = Figure((8, 4.2 + 0.2 * len(groups)), layout="constrained")
    axes = figure.subplots()
    draw_curves(axes, groups, "accuracy")
    for dataset in dict.fromkeys(group.benchmark for group in groups if group.benchmark):
        paper = PAPER_BY_SESSION[dataset]
        axes.plot(paper, "k--", linewidth=1, label=f" {dataset} ERDFR (published)")
        others = [values[1] for name, values in SUMMARIES[dataset].items() if name != "ERDFR"]
        label = f" {dataset} other methods (published; see the table)"
        axes.plot([len(paper) - 1] * len(others), others, "x", color="grey", label=label)
    axes.set_ylabel("Accuracy on all classes seen (%)")
    figure.legend(loc="outside lower center", frameon=False, fontsize=9)
    return figure


def balance_figure(groups: Sequence[Group]) -> Figure:
    figure = Figure((11, 3.4), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, 3), TITLES.items(), strict=True):
        draw_curves(axes, groups, key)
        axes.set_title(f"{title} (%)")
    return figure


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
