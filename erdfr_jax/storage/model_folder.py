"""The model folder: `model.json` and `weights.safetensors`, with no image and no pickle."""

import dataclasses
import datetime
import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from flax.traverse_util import unflatten_dict
from safetensors.numpy import save

from erdfr_jax import __version__
from erdfr_jax.config.flags import config_from
from erdfr_jax.config.preprocessing import preprocessing_from
from erdfr_jax.errors import UserError, one_line
from erdfr_jax.methods.catalogue import METHODS, method_for
from erdfr_jax.methods.imported import Imported
from erdfr_jax.methods.interface import Method
from erdfr_jax.models import onnx_network, vit
from erdfr_jax.models.backbone import Backbone
from erdfr_jax.models.catalogue import BACKBONES
from erdfr_jax.models.classifier import Network
from erdfr_jax.sessions import Learner
from erdfr_jax.shapes import Tree
from erdfr_jax.storage.pretrained import backbone_named
from erdfr_jax.storage.states import from_format_1, rebuilt, stored
from erdfr_jax.storage.weights import read_safetensors
from erdfr_jax.system.atomic import atomically, write_json
from erdfr_jax.system.paths import PathLike, local_path
from erdfr_jax.training.arrays import checksum, has_diverged, to_arrays, under

FORMAT = 2
DESCRIPTION = "model.json"
WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class Model:
    """A classifier, the names of its classes, and the history of what it has learned."""

    learner: Learner = dataclasses.field(repr=False)
    class_names: tuple[str, ...]
    history: tuple[dict[str, Tree], ...] = dataclasses.field(repr=False)

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Writes the model folder atomically. `overwrite` replaces a model and nothing else."""
        target = local_path(folder).resolve()
        check_output(target, overwrite)
        learner, network = self.learner, self.learner.network
        outline, arrays = stored({"state": learner.state}, learner.method, for_model=True)
        arrays |= to_arrays({"variables": learner.variables})
        if has_diverged(arrays):
            raise UserError("Training diverged, so nothing was saved. Lower the rate that you set.")
        wanted = {"vit": vit.SIZES, "onnx": ["feature_width"]}.get(network.backbone.name, ())
        sizes = {name: getattr(network.backbone.module, name) for name in wanted}
        description = {
            "format": FORMAT,
            "backbone": network.backbone.name,
            "architecture": sizes,
            "preprocessing": dataclasses.asdict(network.preprocessing),
            "turns": network.rotations,
            "method": learner.method.flags(),
            "checksum": checksum(arrays),
            "class_names": self.class_names,
            "history": self.history,
            "state": outline,
        }
        with atomically(target) as draft:
            write_json(draft / DESCRIPTION, description)
            (draft / WEIGHTS).write_bytes(save(arrays))


def event(action: str, classes: int, **facts: object) -> dict[str, Tree]:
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


def named_by_user(flag: str, stored_name: str, given: object, root: Path) -> object:
    """A model folder may come from anyone, so the code that it names is never imported."""
    if given is None:
        raise UserError(f"{root} was made with a {flag} of its own. Add --{flag}={stored_name}.")
    return given


def backbone_of(saved: dict[str, Tree], given: object, root: Path) -> Backbone:
    if saved["backbone"] == "vit":
        module = vit.ViT(**{name: saved["architecture"][name] for name in vit.SIZES})
        return dataclasses.replace(vit.as_backbone(module), name="vit")
    if saved["backbone"] == "onnx":
        return onnx_network.as_backbone(saved["architecture"]["feature_width"])
    name = saved["backbone"]
    return BACKBONES.get(name) or backbone_named(named_by_user("backbone", name, given, root))


def method_of(flags: dict[str, Tree], given: object, root: Path) -> Method:
    if (name := flags["method"]) == "imported":
        return Imported()
    if name not in METHODS:
        flags = flags | {"method": named_by_user("method", name, given, root)}
    method = method_for(config_from(flags, "folder")[0], flags)
    if (found := str(method.flags()["method"])).rpartition(":")[2] != name.rpartition(":")[2]:
        raise UserError(f"{root} was made with the method {name}, not {found}.")
    return method


def load(folder: PathLike, *, method: object = None, backbone: object = None) -> Model:
    """Opens a model folder. It needs no network, and unpickles nothing.

    A model of your own method or backbone needs that again, as a value or as FILE.py:NAME.
    """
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
        network = Network(
            backbone_of(saved, backbone, root),
            preprocessing_from(saved["preprocessing"]),
            saved["turns"],
        )
        flags = (
            saved["method"]
            if saved["format"] > 1
            else {"method": "erdfr" if saved["cosine"] else "imported"}
        )
        own = method_of(flags, method, root)
        if saved["format"] == 1:
            parts = from_format_1(arrays, saved["cosine"])
        else:
            parts = rebuilt(saved["state"], arrays, own)
            parts["variables"] = {"params": {}} | unflatten_dict(
                under("variables", arrays), sep="/"
            )
        learner, names = (
            Learner(network, parts["variables"], own, parts["state"]),
            saved["class_names"],
        )
        scores = learner.score(np.ones((1, network.width), np.float32))
        if not len(names) == len(set(names)) == scores.shape[1]:
            raise ValueError("it needs one distinct name for each class")
        return Model(learner, tuple(names), tuple(saved["history"]))
    except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
        raise UserError(
            f"{root} is damaged ({one_line(error)}). Restore it from a copy."
        ) from error
