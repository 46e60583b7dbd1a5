"""Few-shot class-incremental learning by entropy-regularized data-free replay.

import erdfr_jax as erdfr

model = erdfr.train("photos/first")
model, effect = erdfr.learn(model, "photos/new")
model.save("flowers")
erdfr.predict(erdfr.load("flowers"), "photo.jpg")[0].label
"""

import importlib
from typing import TYPE_CHECKING, Any

from erdfr_jax.errors import UserError as UserError

if TYPE_CHECKING:
    from erdfr_jax.api.classifying import Evaluation as Evaluation
    from erdfr_jax.api.classifying import Prediction as Prediction
    from erdfr_jax.api.classifying import evaluate as evaluate
    from erdfr_jax.api.classifying import predict as predict
    from erdfr_jax.api.exporting import export as export
    from erdfr_jax.api.importing import import_classifier as import_classifier
    from erdfr_jax.api.learning import Effect as Effect
    from erdfr_jax.api.learning import learn as learn
    from erdfr_jax.api.learning import train as train
    from erdfr_jax.storage.model_folder import Model as Model
    from erdfr_jax.storage.model_folder import load as load

__version__ = "0.3.0"
MODULES = {
    **dict.fromkeys(("Evaluation", "Prediction", "evaluate", "predict"), "api.classifying"),
    "export": "api.exporting",
    "import_classifier": "api.importing",
    **dict.fromkeys(("Effect", "learn", "train"), "api.learning"),
    **dict.fromkeys(("Model", "load"), "storage.model_folder"),
}
__all__ = ["UserError", *MODULES]


def __getattr__(name: str) -> Any:
    # Imports are slow: `erdfr --help` does without JAX, and `predict` without the training code.
    if name not in MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module("erdfr_jax.runtime").set_up_jax()
    # Once it is a global, later uses do not come through here.
    globals()[name] = getattr(importlib.import_module(f"erdfr_jax.{MODULES[name]}"), name)
    return globals()[name]
