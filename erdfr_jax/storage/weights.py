"""Finds and reads weights in PyTorch naming, from a file or from the Hugging Face hub."""

import re
from pathlib import Path
from typing import Any

import jax.numpy  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from erdfr_jax.errors import UserError, one_line
from erdfr_jax.system.pickles import load_torch

TORCH_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".tar")
WRAPPERS = ("state_dict", "model_state_dict", "model", "params")


def is_hub_name(source: str) -> bool:
    return (
        re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) is not None
        and not Path(source).exists()
        and not source.lower().endswith((".safetensors", *TORCH_SUFFIXES))
    )


def hub_file(repository: str, name: str) -> Path:
    """A file from the hub. Once it is in the local cache, the network is not asked again."""
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(repository, name)
    try:
        return Path(
            cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(repository, name)
        )
    except Exception as error:  # The hub's errors share no base class across its releases.
        raise UserError(
            f"Cannot get {name} of {repository} from the Hugging Face hub ({one_line(error)}). "
            "Check the name and the network, or give a weights file."
        ) from error


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged or not safetensors: {one_line(error)}.") from error


def read_weights(source: str) -> dict[str, np.ndarray]:
    """The state dict in a safetensors or PyTorch file, or in a hub repository."""
    path = hub_file(source, "model.safetensors") if is_hub_name(source) else Path(source)
    if not path.is_file():
        raise UserError(f"There is no weights file {source}. Give a .safetensors or .pth file.")
    found: Any = (
        load_torch(path) if path.suffix.lower() in TORCH_SUFFIXES else read_safetensors(path)
    )
    if not isinstance(found, dict):
        raise UserError(f"{source} holds no state dict. Save `model.state_dict()` instead.")
    inner: Any = next((found[k] for k in WRAPPERS if isinstance(found.get(k), dict)), found)
    # DataParallel and torch.compile each put a prefix on every name.
    weights = {
        re.sub(r"^(module\.|_orig_mod\.)+", "", str(name)): np.asarray(array, np.float32)
        for name, array in inner.items()
        if isinstance(array, np.ndarray)
    }
    for name, array in weights.items():
        if not np.isfinite(array).all():
            raise UserError(f"{source} is damaged: {name} has values that are not finite.")
    return weights
