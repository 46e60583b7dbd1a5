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
