"""Reads pickled arrays (`.pth`, `cifar-100-python`) without PyTorch and without running code."""

import codecs
import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from erdfr_jax.errors import UserError, one_line

STORAGE_DTYPES = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}


@dataclass(frozen=True)
class Tensor:
    """A view into a storage, whose bytes come later in the file."""

    storage: tuple[str, np.dtype]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def resolve(self, read: Callable[[str], bytes]) -> np.ndarray:
        key, dtype = self.storage
        strides = [stride * dtype.itemsize for stride in self.strides]
        # NumPy refuses a view that reaches outside its buffer.
        return np.ndarray(self.shape, dtype, read(key), self.offset * dtype.itemsize, strides)


def plain_dtype(*arguments: Any) -> np.dtype:
    dtype = np.dtype(*arguments)
    if dtype.kind not in "biuf":
        raise pickle.UnpicklingError(f"it holds an array of {dtype}")
    return dtype


ALLOWED: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): lambda text, _: codecs.latin_1_encode(text)[0],
    # Never called: a pickle names the type only to hand it to `_reconstruct`.
    ("numpy", "ndarray"): None,
    ("numpy", "dtype"): plain_dtype,
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: np.empty(0),
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: np.frombuffer(data, dtype)[0],
    ("torch._utils", "_rebuild_tensor_v2"): lambda *fields: Tensor(*fields[:4]),
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    **{("torch", name): np.dtype(dtype) for name, dtype in STORAGE_DTYPES.items()},
}


class ArraysOnly(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in ALLOWED:
            raise pickle.UnpicklingError(
                f"it holds a {module}.{name}, and only arrays and plain containers are read"
            )
        return ALLOWED[key]

    def persistent_load(self, saved: Any) -> tuple[str, np.dtype]:
        _, dtype, key, *_ = saved
        self.storages[key] = dtype
        return key, dtype


def resolve(value: Any, read: Callable[[str], bytes]) -> Any:
    if isinstance(value, dict):
        return {key: resolve(item, read) for key, item in value.items()}
    return value.resolve(read) if isinstance(value, Tensor) else value


def read_torch_zip(file: IO[bytes]) -> Any:
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].split("/")[0]
        tree = ArraysOnly(io.BytesIO(archive.read(f"{root}/data.pkl"))).load()
        return resolve(tree, lambda key: archive.read(f"{root}/data/{key}"))


def read_torch_stream(file: IO[bytes]) -> Any:
    """The format before PyTorch 1.6: five pickles, then each storage after its length."""
    for _ in ("magic number", "version", "platform"):
        ArraysOnly(file).load()
    unpickler = ArraysOnly(file)
    tree = unpickler.load()
    data = {}
    for key in ArraysOnly(file).load():
        length = int.from_bytes(file.read(8), "little")
        data[key] = file.read(length * unpickler.storages[key].itemsize)
    return resolve(tree, data.__getitem__)


def guarded(path: Path, read: Callable[[IO[bytes]], Any]) -> Any:
    with path.open("rb") as file:
        try:
            return read(file)
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise UserError(f"Cannot read {path}: {one_line(error)}.") from error


def load_pickle(path: Path) -> Any:
    return guarded(path, lambda file: ArraysOnly(file).load())


def load_torch(path: Path) -> Any:
    return guarded(path, read_torch_zip if zipfile.is_zipfile(path) else read_torch_stream)
