"""The model folder: `model.json` and `weights.safetensors`, with no image and no pickle."""

import dataclasses
import datetime
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.numpy import save

from erdfr_jax import __version__
from erdfr_jax.atomic import atomically, write_json
from erdfr_jax.errors import UserError, one_line
from erdfr_jax.models.classifier import Network
from erdfr_jax.paths import PathLike, local_path
from erdfr_jax.preprocessing import Preprocessing
from erdfr_jax.storage.arrays import all_finite, checksum, restored_state, to_arrays
from erdfr_jax.storage.weights import read_safetensors
from erdfr_jax.training.state import SessionState

FORMAT = 1
DESCRIPTION = "model.json"
WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class Model:
    """A classifier, the names of its classes, and the history of what it has learned."""

    state: SessionState = dataclasses.field(repr=False)
    class_names: tuple[str, ...]
    history: tuple[dict[str, Any], ...] = dataclasses.field(repr=False)

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Writes the model folder atomically. `overwrite` replaces a model and nothing else."""
        target = local_path(folder).resolve()
        check_output(target, overwrite)
        classifier = self.state.classifier
        arrays = to_arrays(self.state.replace(adversaries=None))
        if not all_finite(arrays):
            raise UserError("Training diverged, so nothing was saved. Lower the rate that you set.")
        description = {
            "format": FORMAT,
            "backbone": classifier.network.backbone,
            "preprocessing": dataclasses.asdict(classifier.network.preprocessing),
            "turns": classifier.network.turns,
            "cosine": classifier.head.cosine,
            "checksum": checksum(arrays),
            "class_names": self.class_names,
            "history": self.history,
        }
        with atomically(target) as draft:
            write_json(draft / DESCRIPTION, description)
            (draft / WEIGHTS).write_bytes(save(arrays))


def event(action: str, classes: int, **facts: Any) -> dict[str, Any]:
    """An entry of a model's history. `classes` is how many the model had afterwards."""
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return {"action": action, "classes": classes, "time": now, "version": __version__, **facts}


def check_output(folder: Path, overwrite: bool) -> None:
    """Refuses to write a model where something would be lost, or where it cannot be written."""
    held = {path.name for path in folder.iterdir()} - {".DS_Store"} if folder.is_dir() else None
    if folder.exists() and (held is None or not held <= {DESCRIPTION, WEIGHTS}):
        raise UserError(f"{folder} exists and holds more than a model. Choose another output.")
    if held and not overwrite:
        raise UserError(f"{folder} exists. Choose another output, or add --overwrite.")
    parent = next(path for path in folder.absolute().parents if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UserError(f"Cannot write {folder}: {parent} is not a writable folder.")


def load(folder: PathLike) -> Model:
    """Opens a model folder. It needs no network, and unpickles nothing."""
    root = local_path(folder)
    if not (root / DESCRIPTION).is_file():
        hint = f" Did you mean {root / 'model'}?" if (root / "model").is_dir() else ""
        raise UserError(f"{root} is not a model folder: it has no {DESCRIPTION}.{hint}")
    try:
        saved = json.loads((root / DESCRIPTION).read_bytes())
        if saved["format"] > FORMAT:
            raise UserError(f"{root} has format {saved['format']}. Upgrade erdfr-jax to open it.")
        arrays = read_safetensors(root / WEIGHTS)
        if checksum(arrays) != saved["checksum"]:
            raise ValueError(f"{WEIGHTS} does not match its checksum")
        fields: Any = {
            k: tuple(v) if type(v) is list else v for k, v in saved["preprocessing"].items()
        }
        network = Network(saved["backbone"], Preprocessing(**fields), saved["turns"])
        state, names = restored_state(arrays, network, saved["cosine"]), saved["class_names"]
        if not len(names) == len(set(names)) == state.classifier.head.classes:
            raise ValueError("it needs one distinct name for each class")
        return Model(state, tuple(names), tuple(saved["history"]))
    except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
        raise UserError(
            f"{root} is damaged ({one_line(error)}). Restore it from a copy."
        ) from error
