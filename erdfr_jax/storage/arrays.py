"""Pytrees as flat dictionaries of named arrays: the form in which everything is stored."""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from erdfr_jax.models.classifier import Classifier, Network
from erdfr_jax.models.head import Head
from erdfr_jax.training.state import SessionState
from erdfr_jax.training.statistics import Statistics

Arrays = dict[str, np.ndarray]


def name_of(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def to_arrays(tree: Any) -> Arrays:
    leaves = jax.tree.leaves_with_path(jax.device_get(tree))
    return {name_of(path): np.asarray(leaf, order="C") for path, leaf in leaves}


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    start = f"{prefix}/"
    return {name.removeprefix(start): x for name, x in arrays.items() if name.startswith(start)}


def restored(template: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    return jax.tree.map_with_path(lambda path, _: arrays[name_of(path)], template)


def restored_state(
    arrays: Mapping[str, np.ndarray], network: Network, cosine: bool
) -> SessionState:
    """The classifier and statistics in `to_arrays(state)`."""
    variables = unflatten_dict(under("classifier/variables", arrays), sep="/")
    head = Head(**under("classifier/head", arrays), cosine=cosine)
    statistics = under("statistics", arrays)
    return SessionState(
        Classifier(variables, head, network), Statistics(**statistics) if statistics else None
    )


def checksum(arrays: Mapping[str, np.ndarray]) -> int:
    total = 0
    for name in sorted(arrays):
        total = zlib.crc32(f"{name}{arrays[name].shape}".encode(), total)
        total = zlib.crc32(
            np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data, total
        )
    return total


def all_finite(arrays: Mapping[str, np.ndarray]) -> bool:
    return all(np.isfinite(array).all() for array in arrays.values())
