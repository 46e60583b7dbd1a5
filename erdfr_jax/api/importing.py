"""Makes a model from a timm or torchvision ResNet whose training images are gone."""

import os
from collections.abc import Sequence
from pathlib import Path

from erdfr_jax.config.schema import Config
from erdfr_jax.data.folders import class_name
from erdfr_jax.errors import UserError
from erdfr_jax.methods.frozen_replay import FrozenReplay
from erdfr_jax.methods.head_method import HeadState
from erdfr_jax.methods.statistics import statistics_from_rows
from erdfr_jax.models.classifier import Network
from erdfr_jax.models.head import head_of
from erdfr_jax.models.moments import feature_moments
from erdfr_jax.models.resnet import ResNet
from erdfr_jax.models.torch_names import from_torch, in_our_names
from erdfr_jax.sessions import Learner
from erdfr_jax.storage.model_folder import Model, event
from erdfr_jax.storage.pretrained import Json, backbone_for, hub_json
from erdfr_jax.storage.weights import is_hub_name, read_weights
from erdfr_jax.system.paths import PathLike, local_path
from erdfr_jax.system.text import numbered_lines

# timm's repositories do not list ImageNet's class names, and this one does.
IMAGENET_NAMES = "microsoft/resnet-50"


def names_of(classes: PathLike | Sequence[str] | None, config: Json) -> list[str]:
    if classes is None and "label_names" in config:
        return list(config["label_names"])
    is_imagenet = config.get("pretrained_cfg", {}).get("tag", "").endswith("in1k")
    if classes == "imagenet" or (classes is None and is_imagenet):
        labels = hub_json(IMAGENET_NAMES)["id2label"]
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
    weights = in_our_names(read_weights(name))
    config = hub_json(name) if is_hub_name(name) else {}
    backbone = backbone_for(weights, config, name)
    if not isinstance(backbone.module, ResNet) or not backbone.preprocessing:
        raise UserError(f"{name} is not a ResNet.")
    network = Network(backbone, backbone.preprocessing)
    variables = from_torch(weights, network.shapes, name)
    rows = weights.get("fc.weight")
    if rows is None or rows.shape[1:] != (network.width,) or len(rows) < 2:
        raise UserError(f"{name} has no linear head of two or more classes under fc.weight.")
    names = distinct(names_of(classes, config))
    if len(names) != len(rows):
        raise UserError(f"{name} has {len(rows)} classes, and {len(names)} names were given.")
    centre, radius = feature_moments(backbone.module, variables)
    # The bias makes up for the centring, so the logits stay as they were.
    bias = weights.get("fc.bias", 0) + rows @ centre
    head = head_of(rows).replace(bias=bias, centre=centre, cosine=False)
    state = HeadState(head, statistics_from_rows(head, radius))
    return Model(
        Learner(network, variables, FrozenReplay(Config()), state),
        names,
        (event("import", len(names), source=Path(name).name),),
    )
