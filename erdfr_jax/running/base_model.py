"""Where a benchmark's base model comes from, and whether an earlier run's may be reused."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from erdfr_jax.config import Config
from erdfr_jax.errors import UserError
from erdfr_jax.sessions import Start
from erdfr_jax.settings import flatten
from erdfr_jax.starting import network_for, pretrained_source, start_from_file, untrained_start
from erdfr_jax.storage.model_folder import load
from erdfr_jax.training.state import SessionState

# These shape the head, which can be fitted anew to an earlier run's backbone.
HEAD_SETTINGS = ("base.rows", "base.whiten", "base.average_rotations")


@dataclass(frozen=True)
class BaseSource:
    start: Start
    settings: dict[str, Any]  # Those under which the base model was, or will be, trained.
    finished: SessionState | None = None  # An earlier run's, where it serves as it is.
    trained_on: int | None = None  # The checksum of that run's base images.

    def check_images(self, checksum: int, config: Config) -> None:
        """A model that has seen the new classes or the validation images would flatter the run."""
        if self.trained_on not in (None, checksum):
            raise UserError(
                f"The base model in {config.base_weights} was trained on other images. Use the "
                "same --dataset, --protocol.base_classes and --protocol.validation as that run."
            )


def base_settings(config: Config) -> dict[str, Any]:
    return {k: v for k, v in flatten(config).items() if k.startswith("base.")} | {
        "quick": config.quick,
        "base_weights": config.base_weights and Path(config.base_weights).name,
        "pretrained": None if config.base_weights else pretrained_source(config),
    }


def from_workdir(root: Path, config: Config) -> BaseSource:
    if not (root / "base").is_dir():
        raise UserError(f"{root} has no base/. Give the workdir of a run that finished session 0.")
    model, network = load(root / "base"), network_for(config)
    earlier, classifier = model.history[0], model.state.classifier
    if "settings" not in earlier:
        raise UserError(f"{root} is not a benchmark run's workdir.")
    theirs, ours = earlier["settings"], base_settings(config)
    if classifier.network.backbone != config.backbone:
        raise UserError(f"{root} holds a base model for --backbone={classifier.network.backbone}.")
    for name, needed in (
        ("base.rows", ours["base.rows"] == "trained"),
        ("base.rotations", ours["base.average_rotations"]),
    ):
        if needed and theirs[name] != ours[name]:
            raise UserError(f"{root} holds a base model with --{name}={theirs[name]}.")
    trained = theirs["base.steps"] and not theirs["base_weights"]
    rows = np.asarray(classifier.head.rows)[: len(model.class_names)]
    start = Start(
        network, classifier.variables, "trained", rows, theirs["base.held_out"] if trained else 0
    )
    settings = theirs | {name: ours[name] for name in HEAD_SETTINGS}
    state = model.state.replace(classifier=dataclasses.replace(classifier, network=network))
    return BaseSource(start, settings, state if settings == theirs else None, earlier["images"])


def check_base_weights(config: Config) -> None:
    """A wrong path should not have to wait for a dataset's download."""
    if config.base_weights and not Path(config.base_weights).exists():
        raise UserError(
            f"There is no {config.base_weights}. Set --base_weights to a .safetensors or .pth "
            "file, or to an earlier run's workdir."
        )


def find_base(config: Config, base_classes: int) -> BaseSource:
    source = config.base_weights
    if source and Path(source).is_dir():
        return from_workdir(Path(source), config)
    start = start_from_file(source, config, base_classes) if source else untrained_start(config)
    return BaseSource(start, base_settings(config))
