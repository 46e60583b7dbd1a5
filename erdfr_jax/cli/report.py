"""`erdfr report`: compares runs."""

from argparse import Namespace

from erdfr_jax.benchmark.report import summary
from erdfr_jax.errors import UserError
from erdfr_jax.system import tables
from erdfr_jax.system.atomic import atomically


def report(arguments: Namespace) -> None:
    groups = summary.grouped(summary.read_runs(arguments.runs))

    from erdfr_jax.benchmark.report import page, plots

    table = summary.readable_table(groups)
    files = {
        "report.html": page.report_page(groups).encode(),
        "table.md": f"{tables.as_markdown(*table)}\n".encode(),
        "table.csv": f"{tables.as_csv(*summary.numeric_table(groups))}\n".encode(),
        "table.tex": f"{tables.as_latex(*table)}\n".encode(),
        "accuracy.png": page.as_png(plots.accuracy_figure(groups)),
    }
    folder = arguments.output
    earlier = folder / "report.html"
    is_ours = earlier.is_file() and page.GENERATOR_TAG.encode() in earlier.read_bytes()
    if not is_ours and (taken := [name for name in files if (folder / name).exists()]):
        raise UserError(f"{folder / taken[0]} is not from a report. Choose another --output.")
    for name, data in files.items():
        with atomically(folder / name) as draft:
            draft.write_bytes(data)
    print(f"{tables.as_markdown(*table)}\n\nWrote {', '.join(files)} in {folder}.")
