"""The report's tables: a summary, and the field's usual one with a column for each session."""

import statistics
from collections.abc import Iterator, Sequence

from erdfr_jax.benchmark.report.published import PAPER_BY_SESSION, SUMMARIES
from erdfr_jax.benchmark.report.summary import MEASURES, Group

Table = tuple[list[str], list[list[object]]]


def mean_and_deviation(found: Sequence[float | None]) -> tuple[float | None, float | None]:
    """The deviation is the sample's, and so undefined for one run."""
    values = [value for value in found if value is not None]
    mean = statistics.fmean(values) if values else None
    return mean, statistics.stdev(values) if len(values) > 1 else None


def spread_text(values: Sequence[float | None]) -> str | None:
    mean, deviation = mean_and_deviation(values)
    if mean is None:
        return None
    return f"{mean:.2f} ± {deviation:.2f}" if round(deviation or 0, 2) else f"{mean:.2f}"


def benchmarks_of(groups: Sequence[Group]) -> list[str]:
    return list(dict.fromkeys(group.benchmark for group in groups if group.benchmark))


def readable_table(groups: Sequence[Group]) -> Table:
    rows: list[list[object]] = [
        [g.label, len(g.runs), *(spread_text(g.values(m)) for m in MEASURES)] for g in groups
    ]
    for benchmark in benchmarks_of(groups):
        for name, values in SUMMARIES[benchmark].items():
            rows.append([f"{benchmark} {name} (published)", None, *values, None, None, None])
    return ["run", "runs", *MEASURES], rows


def numeric_table(groups: Sequence[Group]) -> Table:
    header = ["run", "runs", *(f"{m}_{part}" for m in MEASURES for part in ("mean", "deviation"))]
    return header, [
        [g.label, len(g.runs), *(x for m in MEASURES for x in mean_and_deviation(g.values(m)))]
        for g in groups
    ]


def published_rows(groups: Sequence[Group], sessions: int) -> Iterator[list[object]]:
    """Most papers are known only by their first, last and average accuracy."""
    lengths = {group.benchmark: len(group.curves("accuracy")[0]) for group in groups}
    for benchmark in benchmarks_of(groups):
        prefix, length = f"{benchmark}: " * (len(lengths) > 1), lengths[benchmark]
        for name, (first, last, average) in SUMMARIES[benchmark].items():
            ends = [first, *[None] * (length - 2), last]
            curve = PAPER_BY_SESSION[benchmark] if name == "ERDFR" else ends
            drop, padding = first and round(first - last, 2), [None] * (sessions - length)
            yield [f"{prefix}{name} (published)", None, *curve, *padding, average, drop, None]


def paper_table(groups: Sequence[Group], deviations: bool = True) -> Table:
    """Means over runs. Only the summary columns show deviations, so that it fits a page."""

    def summed_up(values: Sequence[float | None]) -> object:
        return spread_text(values) if deviations else mean_and_deviation(values)[0]

    sessions = max(len(group.curves("accuracy")[0]) for group in groups)
    rows: list[list[object]] = []
    for group in groups:
        curves = group.curves("accuracy")
        means = [statistics.fmean(session) for session in zip(*curves, strict=True)]
        drops = [curve[0] - curve[-1] for curve in curves]
        ends = (
            summed_up(group.values("average")),
            summed_up(drops),
            summed_up(group.values("harmonic")),
        )
        padding = [None] * (sessions - len(means))
        rows.append([group.title, len(curves), *means, *padding, *ends])
    header = ["Method", "Runs", *map(str, range(sessions)), "Average", "Drop", "Harmonic mean"]
    return header, rows + list(published_rows(groups, sessions))
