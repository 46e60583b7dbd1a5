"""How a photo becomes a network's input."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from erdfr_jax.errors import UserError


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
    bgr: bool = False  # Whether the network takes blue first. `mean` and `std` stay in RGB order.

    def in_words(self) -> str:
        resized = "both sides" if self.squash else "short side"
        crop = f", central {self.size} px" * (self.size < self.stored_size or not self.squash)
        mean, std = (" ".join(f"{x:.4g}" for x in values) for values in (self.mean, self.std))
        order = ", as BGR" * self.bgr
        sizes = f"{resized} to {self.stored_size} px ({self.interpolation}){crop}"
        return f"{sizes}, mean {mean}, std {std}{order}"


def preprocessing_from(values: object, where: str = "") -> Preprocessing:
    """From values that somebody typed or edited, each checked."""
    import msgspec

    try:
        found = msgspec.convert(values, Preprocessing)
    except msgspec.ValidationError as error:
        raise UserError(f"The preprocessing{where} is wrong: {error}.") from error
    known = {field.name for field in dataclasses.fields(Preprocessing)}
    faults = {
        f"it has no field {' or '.join(set(values) - known)}": not set(values) <= known,  # type: ignore[call-overload]
        "size must be from 8 to 1,024": not 8 <= found.size <= 1024,
        "stored_size must be from size to 2,048": not found.size <= found.stored_size <= 2048,
        "mean must be three numbers from 0 to 1, not on a scale of 255": (
            len(found.mean) != 3 or not all(0 <= x <= 1 for x in found.mean)
        ),
        "std must be three numbers above 0 and up to 2, not on a scale of 255": (
            len(found.std) != 3 or not all(1e-4 <= x <= 2 for x in found.std)
        ),
    }
    if problems := [message for message, is_fault in faults.items() if is_fault]:
        raise UserError(f"The preprocessing{where} is wrong: {problems[0]}.")
    return found


# The public benchmarks, and what a network that trains on one from scratch takes.
BY_DATASET = {
    "digits": Preprocessing(8, 8, mean=(0.3, 0.3, 0.3), std=(0.38, 0.38, 0.38)),
    "cifar100": Preprocessing(32, 32, mean=(0.507, 0.487, 0.441), std=(0.267, 0.256, 0.276)),
    "mini_imagenet": Preprocessing(84, 92, squash=True),
    "cub200": Preprocessing(224, 256),
    "imagenet_r": Preprocessing(224, 256),
}
