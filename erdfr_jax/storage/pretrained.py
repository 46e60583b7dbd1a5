"""The backbone that a name stands for: one of ours, a hub repository's, or the user's own."""

import dataclasses
import functools
import json
from collections.abc import Mapping

from erdfr_jax.config.preprocessing import Preprocessing
from erdfr_jax.errors import UserError
from erdfr_jax.models import resnet, vit
from erdfr_jax.models.backbone import Backbone
from erdfr_jax.models.catalogue import BACKBONES, as_backbone
from erdfr_jax.models.torch_names import in_our_names
from erdfr_jax.shapes import Arrays, Tree
from erdfr_jax.storage.weights import hub_file, read_weights
from erdfr_jax.system.user_code import load_named

Json = Mapping[str, Tree]


def hub_json(repository: str, name: str = "config.json") -> Json:
    return json.loads(hub_file(repository, name).read_bytes())


def timm_preprocessing(stated: Json) -> Preprocessing:
    size, colours = stated["input_size"][-1], (tuple(stated["mean"]), tuple(stated["std"]))
    squash = stated.get("crop_mode") == "squash"
    return Preprocessing(
        size, int(size / stated["crop_pct"]), squash, stated["interpolation"], *colours
    )


def transformers_preprocessing(stated: Json) -> Preprocessing:
    def side(size: int | Json) -> int:
        return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]

    size = stored_size = side(stated["size"])
    crops = stated.get("do_center_crop") and "crop_size" in stated
    if crops:
        size = side(stated["crop_size"])
    elif "crop_pct" in stated and size < 384:  # As ConvNeXt's processor does, which ResNets use.
        crops, stored_size = True, int(size / stated["crop_pct"])
    mean, std = (tuple(stated.get(name, [0.5] * 3)) for name in ("image_mean", "image_std"))
    interpolation: Tree = "bicubic" if stated.get("resample") == 3 else "bilinear"
    return Preprocessing(size, stored_size, not crops, interpolation, mean, std)


def backbone_for(weights: Arrays, config: Json, source: str) -> Backbone:
    """The network of a state dict, with the preprocessing that its repository's `config` states."""
    if "embeddings.cls_token" in weights and config.get("hidden_act", "gelu") == "gelu":
        found = vit.as_backbone(vit.module_for(weights, config), Preprocessing(224, 256))
        found = dataclasses.replace(found, name="vit")
    elif (name := resnet.name_for(weights)) and config.get("architecture", name) == name:
        found = dataclasses.replace(BACKBONES[name], preprocessing=Preprocessing(224, 256))
    else:
        raise UserError(f"{source} is neither a plain ResNet nor a plain ViT.")
    if "pretrained_cfg" in config:
        return dataclasses.replace(
            found, preprocessing=timm_preprocessing(config["pretrained_cfg"])
        )
    if "model_type" in config:
        stated = transformers_preprocessing(hub_json(source, "preprocessor_config.json"))
        return dataclasses.replace(found, preprocessing=stated)
    return found


@functools.cache
def hub_backbone(repository: str) -> Backbone:
    found = backbone_for(in_our_names(read_weights(repository)), hub_json(repository), repository)
    return dataclasses.replace(found, hub_weights=repository)


def backbone_named(given: object) -> Backbone:
    if not isinstance(given, str):
        return as_backbone(given)
    if ":" in given:
        return as_backbone(load_named(given))
    return BACKBONES.get(given) or hub_backbone(given)
