"""Converts between Flax variables and a PyTorch state dict."""

from collections.abc import Mapping

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from erdfr_jax.errors import UserError, first_few
from erdfr_jax.models.layers import Variables

LEAF_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
# By a kernel's rank: the axes of Flax's layout, in PyTorch's order.
KERNEL_AXES = {2: (1, 0), 4: (3, 2, 0, 1)}
NOT_BACKBONE = ("fc.", "num_batches_tracked", "mask_token")


def torch_name(path: tuple[str, ...]) -> str:
    _, *modules, leaf = path
    return ".".join([*modules, LEAF_NAMES.get(leaf, leaf)])


def torch_axes(path: tuple[str, ...], rank: int) -> tuple[int, ...]:
    return KERNEL_AXES[rank] if path[-1] == "kernel" else tuple(range(rank))


def to_torch(variables: Variables) -> dict[str, np.ndarray]:
    return {
        torch_name(path): np.ascontiguousarray(np.transpose(array, torch_axes(path, array.ndim)))
        for path, array in flatten_dict(variables).items()
    }


def misfits(weights: Mapping[str, np.ndarray], shapes: Variables) -> list[str]:
    """Every way in which `weights` is not a state dict of the network with these shapes."""
    wanted = {
        torch_name(path): tuple(leaf.shape[axis] for axis in torch_axes(path, leaf.ndim))
        for path, leaf in flatten_dict(shapes).items()
    }
    problems = []
    for name, shape in wanted.items():
        if name not in weights:
            problems.append(f"{name} is missing")
        elif weights[name].shape != shape:
            problems.append(f"{name} has shape {weights[name].shape}, not {shape}")
    # A deeper network has every tensor of a shallower one, and must not pass for it.
    extra = [n for n in weights if n not in wanted and not any(p in n for p in NOT_BACKBONE)]
    return problems + [f"{name} is unexpected" for name in extra]


def from_torch(weights: Mapping[str, np.ndarray], shapes: Variables, source: str) -> Variables:
    if problems := misfits(weights, shapes):
        raise UserError(f"{source} does not fit the backbone: {first_few(problems, 2)}.")
    arrays = {
        path: np.transpose(weights[torch_name(path)], np.argsort(torch_axes(path, leaf.ndim)))
        for path, leaf in flatten_dict(shapes).items()
    }
    return unflatten_dict({path: np.asarray(x, np.float32) for path, x in arrays.items()})
