import os
import tempfile

# Before JAX is imported. The tests' processes share one fresh cache, and leave the user's alone.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
# The tests' programs are small and run briefly, so LLVM's optimizer costs more than it saves.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
if "PYTEST_XDIST_WORKER" not in os.environ:
    CACHE = tempfile.TemporaryDirectory(prefix="erdfr-tests-")
    os.environ["ERDFR_CACHE"] = CACHE.name

import hypothesis
import pytest
from helpers import TINY, run

from erdfr_jax.cli.main import main
from erdfr_jax.system.runtime import set_up_jax

set_up_jax()
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """The workdir of an unbroken tiny digits run."""
    workdir = tmp_path_factory.mktemp("finished")
    run(workdir, *TINY)
    return workdir


@pytest.fixture
def refused(capsys):
    """Runs a command that must fail with one line, and returns the line."""

    def call(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 1
        *_, line = capsys.readouterr().err.strip().splitlines()
        assert line.startswith("error: ")
        return line

    return call
