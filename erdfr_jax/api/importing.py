"""Makes a model from a timm or torchvision ResNet whose training images are gone."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from erdfr_jax.data.folders import class_name
from erdfr_jax.errors import UserError
from erdfr_jax.models.backbones import BACKBONES, variable_shapes
from erdfr_jax.models.classifier import Classifier, Network
from erdfr_jax.models.head import head_of
from erdfr_jax.models.moments import feature_moments
from erdfr_jax.models.resnet import ResNet
from erdfr_jax.models.torch_names import from_torch
from erdfr_jax.paths import PathLike, local_path
from erdfr_jax.preprocessing import Preprocessing
from erdfr_jax.storage.model_folder import Model, event
from erdfr_jax.storage.weights import hub_file, is_hub_name, read_weights
from erdfr_jax.text import numbered_lines
from erdfr_jax.training.state import SessionState
from erdfr_jax.training.statistics import statistics_from_rows

# timm's repositories do not list ImageNet's class names, and this one does.
IMAGENET_NAMES = "microsoft/resnet-50"
RESNETS = {
    name: backbone.module
    for name, backbone in BACKBONES.items()
    if isinstance(backbone.module, ResNet) and not backbone.module.small_images
}


def hub_config(repository: str) -> dict[str, Any]:
    return json.loads(hub_file(repository, "config.json").read_bytes())


def backbone_of(weights: Mapping[str, np.ndarray], declared: str | None, source: str) -> str:
    blocks = {tuple(name.split(".")[:2]) for name in weights}
    depths = tuple(sum(layer == f"layer{i}" for layer, *_ in blocks) for i in (1, 2, 3, 4))
    shape = depths, "layer1.0.conv3.weight" in weights
    for name, module in RESNETS.items():
        if (module.depths, module.bottleneck) == shape and declared in (None, name):
            return name
    raise UserError(f"{source} is none of timm's or torchvision's {', '.join(RESNETS)}.")


def preprocessing_of(config: Mapping[str, Any]) -> Preprocessing:
    """As a timm repository states it, or else torchvision's usual one."""
    if not (stated := config.get("pretrained_cfg")):
        return Preprocessing(224, 256)
    size = stated["input_size"][-1]
    return Preprocessing(
        size,
        int(size / stated["crop_pct"]),
        stated.get("crop_mode") == "squash",
        stated["interpolation"],
        tuple(stated["mean"]),
        tuple(stated["std"]),
    )


def names_of(classes: PathLike | Sequence[str] | None, config: Mapping[str, Any]) -> list[str]:
    if classes is None and "label_names" in config:
        return list(config["label_names"])
    is_imagenet = config.get("pretrained_cfg", {}).get("tag", "").endswith("in1k")
    if classes == "imagenet" or (classes is None and is_imagenet):
        labels = hub_config(IMAGENET_NAMES)["id2label"]
        return [labels[str(i)].split(",")[0] for i in range(len(labels))]
    if classes is None:
        raise UserError("Name the classes: add --classes=FILE, one a line, or --classes=imagenet.")
    if isinstance(classes, str | os.PathLike):
        return [line for _, line in numbered_lines(local_path(classes))]
    return list(classes)


def distinct(names: Sequence[str]) -> tuple[str, ...]:
    """ImageNet has two classes called crane. A repeated name gets its row number."""
    seen: dict[str, None] = {}
    for row, name in enumerate(map(class_name, names)):
        seen[f"{name} ({row})" if name in seen else name] = None
    return tuple(seen)


def import_classifier(
    source: PathLike, *, classes: PathLike | Sequence[str] | None = None
) -> Model:
    """A model with the logits of `source`, a hub name or a weights file.

    `classes` is a list of names, a text file of them, or "imagenet".
    """
    local_path(source)
    name = os.path.expanduser(source)  # noqa: PTH111 (a hub name must stay text)
    weights = read_weights(name)
    config = hub_config(name) if is_hub_name(name) else {}
    backbone = backbone_of(weights, config.get("architecture"), name)
    variables = from_torch(weights, variable_shapes(backbone), name)
    rows = weights.get("fc.weight")
    if rows is None or rows.shape[1:] != (BACKBONES[backbone].width,) or len(rows) < 2:
        raise UserError(f"{name} has no linear head of two or more classes under fc.weight.")
    names = distinct(names_of(classes, config))
    if len(names) != len(rows):
        raise UserError(f"{name} has {len(rows)} classes, and {len(names)} names were given.")
    centre, radius = feature_moments(RESNETS[backbone], variables)
    # The bias makes up for the centring, so the logits stay as they were.
    bias = weights.get("fc.bias", 0) + rows @ centre
    head = head_of(rows).replace(bias=bias, centre=centre, cosine=False)
    classifier = Classifier(variables, head, Network(backbone, preprocessing_of(config)))
    state = SessionState(classifier, statistics_from_rows(head, radius))
    return Model(state, names, (event("import", len(names), source=Path(name).name),))
