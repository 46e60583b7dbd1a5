import nbformat
from helpers import ROOT, write_classes
from nbclient import NotebookClient

import erdfr_jax


def test_the_notebook_runs(tmp_path):
    write_classes("photos", {"red": 3, "blue": 3})
    notebook = nbformat.read(ROOT / "experiments/colab.ipynb", 4)
    NotebookClient(notebook, timeout=400, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = str([cell.get("outputs") for cell in notebook.cells])
    assert "CpuDevice" in outputs
    assert "data:image/png" in outputs
    assert erdfr_jax.load("my-model").class_names[-2:] == ("blue", "red")
