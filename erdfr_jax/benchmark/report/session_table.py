"""One run's sessions, for the terminal."""

from typing import Any

from tabulate import tabulate

from erdfr_jax.benchmark.report.published import PAPER_BY_SESSION, benchmark_of

QUICK_NOTE = "\n--quick cut the budgets: this is a first look, not a benchmark result."
COLUMNS = {
    "session": "session",
    "classes": "classes",
    "accuracy": "accuracy",
    "base": "base_accuracy",
    "novel": "novel_accuracy",
    "harmonic": "harmonic_mean",
}


def session_line(session: dict[str, Any]) -> str:
    line = (
        f"Session {session['session']}: {session['accuracy']:.2f}% on {session['classes']} classes"
    )
    if session["coverage"] is not None:
        line += f"; replay covers {session['coverage']} of {session['old_classes']} old classes"
    return f"{line} ({session['seconds']:.1f} s)"


def session_table(results: dict[str, Any]) -> str:
    sessions = results["sessions"]
    columns = {title: [session[key] for session in sessions] for title, key in COLUMNS.items()}
    if paper := PAPER_BY_SESSION.get(benchmark_of(results) or ""):
        columns["paper (published)"] = list(paper)
    table = tabulate(columns, "keys", floatfmt=".2f", missingval="-")
    return (
        f"{table}\naverage {results['average_accuracy']:.2f}, "
        f"drop {results['performance_drop']:.2f}, on {results['scored_on']} images"
        + (QUICK_NOTE if results["quick"] else "")
    )
