import re
import runpy

import pytest
from helpers import ROOT

from erdfr_jax.config.flags import FIELDS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
refreshed = runpy.run_path(str(ROOT / "experiments/tables.py"))["refreshed"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_links_and_flags_are_current(page):
    text = page.read_text(encoding="utf-8")
    assert refreshed(page) == text, "run python experiments/tables.py"
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for flag in re.findall(r"--(?:no)?([a-z]+\.[a-z_]+)", text):
        assert flag in FIELDS or flag.startswith(("method.", "sweep."))
