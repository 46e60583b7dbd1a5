"""Few-shot class-incremental learning by entropy-regularized data-free replay.

import erdfr_jax as erdfr

model = erdfr.train("photos/first")
model, effect = erdfr.learn(model, "photos/new")
model.save("flowers")
erdfr.predict(erdfr.load("flowers"), "photo.jpg")[0].label
"""

import importlib
from typing import TYPE_CHECKING, Any

from erdfr_jax.errors import UserError

if TYPE_CHECKING:
    from erdfr_jax.api import (
        Effect,
        Evaluation,
        Model,
        Prediction,
        evaluate,
        export,
        import_classifier,
        learn,
        load,
        predict,
        train,
    )

__version__ = "0.1.0"
__all__ = [
    "Effect",
    "Evaluation",
    "Model",
    "Prediction",
    "UserError",
    "evaluate",
    "export",
    "import_classifier",
    "learn",
    "load",
    "predict",
    "train",
]


def __getattr__(name: str) -> Any:
    # JAX takes most of a second to import, and `erdfr --help` does not need it.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("erdfr_jax.api"), name)
