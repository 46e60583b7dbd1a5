"""The datasets, by the names that `--dataset` takes, and the standard benchmarks' constants."""

import dataclasses
from pathlib import Path

from erdfr_jax.config import Config
from erdfr_jax.data.cifar import read_cifar100
from erdfr_jax.data.cub import read_cub200
from erdfr_jax.data.digits import read_digits
from erdfr_jax.data.download import store_of
from erdfr_jax.data.folders import read_folder
from erdfr_jax.data.images import Dataset
from erdfr_jax.data.mini_imagenet import read_mini_imagenet
from erdfr_jax.data.tfds import read_tfds
from erdfr_jax.errors import UserError
from erdfr_jax.preprocessing import Preprocessing

PREPROCESSING = {
    "digits": Preprocessing(8, 8, mean=(0.3, 0.3, 0.3), std=(0.38, 0.38, 0.38)),
    "cifar100": Preprocessing(32, 32, mean=(0.507, 0.487, 0.441), std=(0.267, 0.256, 0.276)),
    "mini_imagenet": Preprocessing(84, 92, squash=True),
    "cub200": Preprocessing(224, 256),
}


def preprocessing_for(config: Config, usual: Preprocessing) -> Preprocessing:
    """The dataset's standard one, or else the backbone's `usual` one at the size asked for."""
    size = config.image_size or usual.size
    stored_size = round(size * usual.stored_size / usual.size)
    own = dataclasses.replace(usual, size=size, stored_size=stored_size)
    chosen = PREPROCESSING.get(config.dataset, own)
    if chosen.size < 16 and config.backbone.startswith(("resnet12", "dinov2")):
        raise UserError(f"--backbone={config.backbone} needs images of 16 pixels or more.")
    return chosen


def read_dataset(config: Config, preprocessing: Preprocessing) -> Dataset:
    data_dir = Path(config.data_dir)
    match config.dataset:
        case "digits":
            return read_digits()
        case "cifar100":
            return read_cifar100(store_of(config))
        case "cub200":
            return read_cub200(store_of(config), preprocessing)
        case "mini_imagenet":
            return read_mini_imagenet(data_dir, preprocessing)
        case "folder":
            return read_folder(data_dir, preprocessing)
    return read_tfds(config.dataset.removeprefix("tfds:"), data_dir, preprocessing)
