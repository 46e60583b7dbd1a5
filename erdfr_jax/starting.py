"""Finds the weights that session 0 starts from: random, pretrained, or a trained base model."""

import numpy as np

from erdfr_jax.config import Config
from erdfr_jax.data.catalogue import preprocessing_for
from erdfr_jax.errors import UserError
from erdfr_jax.models.backbones import BACKBONES, variable_shapes
from erdfr_jax.models.classifier import Network
from erdfr_jax.models.layers import random_variables
from erdfr_jax.models.torch_names import from_torch
from erdfr_jax.sessions import Start
from erdfr_jax.storage.weights import read_weights


def network_for(config: Config) -> Network:
    preprocessing = preprocessing_for(config, BACKBONES[config.backbone].preprocessing)
    turns = config.base.rotations if config.base.average_rotations else 1
    return Network(config.backbone, preprocessing, turns, config.precision)


def pretrained_source(config: Config) -> str | None:
    source = config.pretrained or BACKBONES[config.backbone].hub_weights
    return None if source == "none" else source


def untrained_start(config: Config) -> Start:
    network, shapes = network_for(config), variable_shapes(config.backbone)
    if source := pretrained_source(config):
        return Start(network, from_torch(read_weights(source), shapes, source), "pretrained")
    if not config.base.steps:
        raise UserError(
            f"{config.backbone} would keep its random weights. Set --base.steps or --pretrained."
        )
    return Start(network, random_variables(shapes, np.random.default_rng(config.seed)), "random")


def start_from_file(source: str, config: Config, base_classes: int) -> Start:
    weights = read_weights(source)
    variables = from_torch(weights, variable_shapes(config.backbone), source)
    rows = weights.get("fc.weight")
    if rows is not None and len(rows) != base_classes:
        raise UserError(
            f"{source} was trained on {len(rows)} classes, and the protocol has {base_classes} "
            "base classes. Set --protocol.base_classes to match, or pass it as --pretrained."
        )
    if config.base.rows == "trained" and (rows is None or "fc.bias" in weights):
        raise UserError(f"{source} lacks a cosine head: add --base.rows=prototypes.")
    return Start(network_for(config), variables, "trained", rows)
