import csv
import json
import shutil
from pathlib import Path

import pytest
from helpers import erdfr, results


def variant(source, name, accuracy, preset="digits", **settings):
    shutil.copytree(source, f"runs/{name}")
    found = results(source)
    found["sessions"][-1]["accuracy"], found["preset"] = accuracy, preset
    found["settings"] |= settings
    Path(f"runs/{name}/results.json").write_text(json.dumps(found))


def test_seeds_are_averaged_and_other_settings_are_not(finished):
    variant(finished, "a", 70.0, seed=0)
    variant(finished, "b", 74.0, seed=1)
    variant(finished, "c", 10.0, favour="none")
    erdfr("report", "runs", "runs/a")
    both, alone = csv.DictReader(Path("report/table.csv").read_text().splitlines())
    assert (both["runs"], float(both["last_mean"])) == ("2", 72)
    assert float(both["last_deviation"]) == pytest.approx(8**0.5)
    assert (alone["run"], alone["last_deviation"]) == ("digits erdfr (pixels) favour=none", "")
    assert "72.00 ± 2.83" in Path("report/table.md").read_text()
    assert r"72.00 $\pm$ 2.83" in Path("report/table.tex").read_text()
    page = Path("report/report.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") == 2 + 2 * 3
    assert "published)" not in page


def test_users_text_stays_text(finished):
    variant(finished, "a", 70.0, preset=r"=<script>$\x_&|$")
    erdfr("report", "runs")
    assert "<script>" not in Path("report/report.html").read_text()
    assert "\n'=<script>" in Path("report/table.csv").read_text()
    assert r"x\_\&" in Path("report/table.tex").read_text()
    assert r"&\|" in Path("report/table.md").read_text()


def test_bad_input_is_refused(finished, refused):
    assert "no results.json" in refused("report", "absent")
    Path("results.json").write_text(json.dumps(results(finished) | {"complete": False}))
    assert "unfinished" in refused("report", ".")
    Path("table.csv").write_text("mine")
    assert "not from a report" in refused("report", finished, "--output=.")
    assert Path("table.csv").read_text() == "mine"
