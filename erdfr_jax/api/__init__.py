"""The practitioner's functions. The photo commands are thin wrappers around them."""

from erdfr_jax.api.classifying import Evaluation, Prediction, evaluate, predict
from erdfr_jax.api.exporting import export
from erdfr_jax.api.importing import import_classifier
from erdfr_jax.api.learning import Effect, learn, train
from erdfr_jax.runtime import set_up_jax
from erdfr_jax.storage.model_folder import Model, load

__all__ = [
    "Effect",
    "Evaluation",
    "Model",
    "Prediction",
    "evaluate",
    "export",
    "import_classifier",
    "learn",
    "load",
    "predict",
    "train",
]

set_up_jax()
