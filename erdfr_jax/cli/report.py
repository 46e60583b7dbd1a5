"""`erdfr report`: compares runs."""

from argparse import Namespace

from erdfr_jax.benchmark.report import summary
from erdfr_jax.benchmark.report.tables import numeric_table, paper_table, readable_table
from erdfr_jax.errors import UserError
from erdfr_jax.system import tables
from erdfr_jax.system.atomic import atomically


def report(arguments: Namespace) -> None:
    groups = summary.grouped(summary.read_runs(arguments.runs))

    from erdfr_jax.benchmark.report import page, plots

    table, paper = readable_table(groups), paper_table(groups)
    accuracy, balance = plots.accuracy_figure(groups), plots.balance_figure(groups)
    texts = {
        "report.html": page.report_page(groups, table, paper, accuracy, balance),
        "table.md": tables.as_markdown(*table),
        "table.csv": tables.as_csv(*numeric_table(groups)),
        "table.tex": tables.as_latex(*table),
        "sessions.md": tables.as_markdown(*paper),
        "sessions.csv": tables.as_csv(*paper_table(groups, deviations=False)),
        "sessions.tex": tables.as_latex(*paper),
    }
    files = {name: f"{text}\n".encode() for name, text in texts.items()}
    files |= {f"accuracy.{kind}": plots.as_file(accuracy, kind) for kind in ("png", "pdf", "svg")}
    files |= {f"balance.{kind}": plots.as_file(balance, kind) for kind in ("pdf", "svg")}
    folder = arguments.output
    earlier = folder / "report.html"
    is_ours = earlier.is_file() and page.GENERATOR_TAG.encode() in earlier.read_bytes()
    if not is_ours and (taken := [name for name in files if (folder / name).exists()]):
        raise UserError(f"{folder / taken[0]} is not from a report. Choose another --output.")
    for name, data in files.items():
        with atomically(folder / name) as draft:
            draft.write_bytes(data)
    print(f"{tables.as_markdown(*table)}\n\nWrote {', '.join(files)} in {folder}.")
