import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURES

from erdfr_jax.errors import UserError
from erdfr_jax.storage.weights import read_weights
from erdfr_jax.system.pickles import load_pickle


@pytest.mark.parametrize("name", ["zip.pth", "stream.pth"])
def test_both_pytorch_formats(name):
    found = {key: array.tolist() for key, array in read_weights(str(FIXTURES / name)).items()}
    assert found == {
        "w": [[0, 1, 2], [3, 4, 5]],
        "transposed": [[0, 3], [1, 4], [2, 5]],
        "half": [3, 4, 5],
        "count": 3,
    }


@pytest.mark.parametrize("name", ["zip.pth", "stream.pth", "format1/model/weights.safetensors"])
def test_a_cut_file_is_named(name):
    path = Path(Path(name).name)
    path.write_bytes((FIXTURES / name).read_bytes()[:-20])
    with pytest.raises(UserError, match=path.name):
        read_weights(str(path))


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("value", [MakesFolder(), np.array([None])])
def test_only_arrays_and_containers_are_unpickled(value):
    Path("bad.pth").write_bytes(pickle.dumps({"x": value}, 2))
    for read in (load_pickle, lambda path: read_weights(str(path))):
        with pytest.raises(UserError, match="it holds a"):
            read(Path("bad.pth"))
    assert not Path("made").exists()
