"""Decodes photos, as cameras, phones and editors save them, into squares of RGB bytes."""

import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from erdfr_jax.config.preprocessing import Preprocessing
from erdfr_jax.errors import UserError, first_few, one_line
from erdfr_jax.system.threads import read_ahead

# The largest phone sensors have 200 megapixels, which is past Pillow's own limit.
MAX_PIXELS = 210_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "HEIF", "AVIF")
CHUNK = 256

Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns at this and refuses at twice this.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255, not scale it.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def to_square(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """torchvision's resize and centre crop, without computing the part that is cropped away."""
    side = preprocessing.stored_size
    box = None
    if not preprocessing.squash:
        resized = [side * length // min(image.size) for length in image.size]
        left, top = (round((length - side) / 2) for length in resized)
        x, y = (length / new for length, new in zip(image.size, resized, strict=True))
        right, bottom = min((left + side) * x, image.width), min((top + side) * y, image.height)
        box = (left * x, top * y, right, bottom)
    method = Image.Resampling[preprocessing.interpolation.upper()]
    return np.asarray(to_rgb(image).resize((side, side), method, box))


def decode(path: Path, preprocessing: Preprocessing) -> np.ndarray | UserError:
    """The photo's pixels, or what is wrong with the file."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            # A large JPEG decodes several times faster at a fraction of its size.
            least = max(2 * preprocessing.stored_size, 448)
            image.draft(None, (least, least))
            return to_square(ImageOps.exif_transpose(image), preprocessing)
    except Image.DecompressionBombError:
        return UserError(f"{path} has more than {MAX_PIXELS // 10**6} megapixels")
    except UnidentifiedImageError:
        return UserError(f"{path} is damaged or not a photo")
    except FileNotFoundError:
        return UserError(f"{path} does not exist")
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        return UserError(f"{path} cannot be read ({one_line(error)})")


def decode_each(
    paths: Sequence[Path], preprocessing: Preprocessing
) -> Iterator[np.ndarray | UserError]:
    """Decodes in order on several cores, holding no more than a chunk at a time."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    decode_one = functools.partial(decode, preprocessing=preprocessing)
    return read_ahead(decode_one, paths, min(os.cpu_count() or 1, 16), CHUNK)


def decode_all(paths: Sequence[Path], preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    """The good photos, and then one error that names the bad ones, if there are any."""
    problems = []
    for result in decode_each(paths, preprocessing):
        if isinstance(result, UserError):
            problems.append(result)
        elif not problems:
            yield result
    if problems:
        raise UserError(f"{first_few(problems)}. Remove or replace what is named here.")
