"""How a photo becomes a network's input."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Preprocessing:
    """Photos are kept as `stored_size` squares, and tested on the central `size` pixels.

    The square is the middle of the photo, or with `squash` all of it.
    """

    size: int
    stored_size: int
    squash: bool = False
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


# The public benchmarks, and what a network that trains on one from scratch takes.
BY_DATASET = {
    "digits": Preprocessing(8, 8, mean=(0.3, 0.3, 0.3), std=(0.38, 0.38, 0.38)),
    "cifar100": Preprocessing(32, 32, mean=(0.507, 0.487, 0.441), std=(0.267, 0.256, 0.276)),
    "mini_imagenet": Preprocessing(84, 92, squash=True),
    "cub200": Preprocessing(224, 256),
}
