"""Decodes photos, as cameras, phones, scanners and editors save them, into squares of RGB bytes."""

import contextlib
import functools
import io
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from erdfr_jax.config.preprocessing import Preprocessing
from erdfr_jax.errors import UserError, first_few, one_line
from erdfr_jax.system.threads import read_ahead

# The largest phone sensors have 200 megapixels, which is past Pillow's own limit.
MAX_PIXELS = 210_000_000
# Larger images are decoded one at a time, and converted in strips.
LARGE_PIXELS = 16_000_000
ONE_LARGE_IMAGE = threading.Lock()
# EPS would start Ghostscript, and Pillow can only name the others.
UNREAD_FORMATS = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}
# Many of these pass for TIFF, and would give their thumbnail or their mosaic.
CAMERA_RAW = {
    ".arw",
    ".cr2",
    ".cr3",
    ".dng",
    ".nef",
    ".nrw",
    ".orf",
    ".pef",
    ".raf",
    ".rw2",
    ".srw",
}
# EXIF's orientations from 2 to 8, as Pillow's transposes.
UPRIGHT = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))
READ_AHEAD = 64

Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns at this and refuses at twice this.
PngImagePlugin.MAX_TEXT_CHUNK = 2**25  # Colour profiles count as text.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module="PIL")


class Photo(NamedTuple):
    name: str
    source: Path | bytes | Image.Image


@functools.cache
def formats() -> list[str]:
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return [name for name in Image.ID if name not in UNREAD_FORMATS]


def opened(source: Path | bytes) -> ImageFile.ImageFile:
    def attempt(among: Sequence[str]) -> ImageFile.ImageFile:
        return Image.open(
            io.BytesIO(source) if isinstance(source, bytes) else source, formats=list(among)
        )

    try:
        return attempt(["JPEG", "PNG"])  # Loading every other reader takes a while.
    except UnidentifiedImageError:
        return attempt(formats())


def is_photo(path: Path) -> bool:
    """By a usual ending, so that a damaged photo is an error. Otherwise by its contents."""
    ending = path.suffix.lower()
    if ending[1:] in [
        "jpg",
        "jpeg",
        "jpe",
        "jfif",
        "png",
        "webp",
        "bmp",
        "tif",
        "tiff",
        "gif",
        "heic",
        "heif",
        "hif",
        "avif",
        "jp2",
    ]:
        return True
    try:
        with opened(path):
            return ending not in CAMERA_RAW
    except Image.DecompressionBombError:
        return True
    except Exception:  # Each of Pillow's readers fails in its own way.
        return False


def from_array(pixels: np.ndarray) -> Image.Image:
    pixels = pixels[..., 0] if pixels.ndim == 3 and pixels.shape[2] == 1 else pixels
    if not pixels.size or (pixels.ndim != 2 and pixels.shape[2:] not in ((3,), (4,))):
        raise UserError(
            f"An array must be [height, width, 3] RGB, or grey, not {list(pixels.shape)}"
        )
    low, high = float(pixels.min()), float(pixels.max())
    if not 0 <= low <= high < 2**16:
        raise UserError(
            "An array must hold plain pixels, from 0 to 255 or from 0 to 1, not normalised ones"
        )
    if pixels.dtype != np.uint8:
        pixels = to_bytes(pixels, white_of(pixels, high))
    return Image.fromarray(pixels)


def white_of(sample: np.ndarray, high: float) -> float:
    """Sensors of 10 to 14 bits are saved in 16 or 32, so the range goes by the largest value."""
    if sample.dtype.kind in "fb" and high <= 1:
        return 1
    if high > 256 and not (sample % 257).any():  # 8 bits, spread over 16.
        return 2**16
    return next((2**bits for bits in (8, 10, 12, 14, 16, 24) if high < 2**bits), high)


def to_bytes(values: np.ndarray, white: float) -> np.ndarray:
    scaled = values * np.float32(255) + 0.5 if white == 1 else values * np.float32(256 / white)
    return np.nan_to_num(scaled).clip(0, 255).astype(np.uint8)


def strips(image: Image.Image, height: int) -> Iterator[Image.Image]:
    for top in range(0, image.height, height):
        yield image.crop((0, top, image.width, min(top + height, image.height)))


def to_rgb(image: Image.Image, least: int = 2**16) -> Image.Image:
    """A large image is reduced on the way, to no less than `least` pixels a side."""
    is_large = image.width * image.height > LARGE_PIXELS
    factor = max(min(image.size) // least, 1) if is_large else 1
    height, is_deep = factor * max(2**21 // image.width // factor, 1), image.mode[0] in "IF"
    if is_deep:
        ends = np.array(
            [(np.nanmin(x), np.nanmax(x)) for x in map(np.asarray, strips(image, height))]
        )
        low = min(float(ends.min()), 0.0)
        white = white_of(
            np.asarray(image.resize((64, 64), Image.Resampling.NEAREST)), ends.max() - low
        )

    def converted(part: Image.Image) -> Image.Image:
        if is_deep:
            grey = to_bytes(np.asarray(part) - low, white)
            # Pillow inverts 8-bit TIFFs in which zero is white, and not deeper ones.
            part = Image.fromarray(~grey if getattr(image, "tag_v2", {}).get(262) == 0 else grey)
        if part.has_transparency_data:
            part = Image.alpha_composite(
                Image.new("RGBA", part.size, "white"), part.convert("RGBA")
            )
        return part if part.mode == "RGB" else part.convert("RGB")

    if factor == 1:
        return converted(image)
    return Image.fromarray(
        np.concatenate([converted(x).reduce(factor) for x in strips(image, height)])
    )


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


@functools.lru_cache(maxsize=8)
def to_srgb(profile: bytes) -> Image.ImagePointHandler | None:
    """None for sRGB itself, and for a profile that is not of RGB or cannot be read."""
    from PIL import ImageCms

    with contextlib.suppress(OSError, ImageCms.PyCMSError):
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" not in (own.profile.profile_description or "").lower():
            return ImageCms.buildTransform(
                own, ImageCms.createProfile("sRGB"), "RGB", "RGB", flags=ImageCms.Flags.NOCACHE
            )
    return None


def loaded(source: Path | bytes, least: int, low_bytes: bool = False) -> Image.Image:
    with opened(source) as image:
        # A large JPEG decodes several times faster at a fraction of its size.
        image.draft(None, (least, least))
        layouts = [
            tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in image.tile
        ]
        is_deep = image.mode == "RGB" and any(str(x[0]).startswith("RGB;16") for x in layouts if x)
        if low_bytes:
            other = "RGB;16L" if layouts[0][0] == "RGB;16B" else "RGB;16B"
            image.tile = [
                t._replace(args=other if len(x) == 1 else (other, *x[1:]))
                for t, x in zip(image.tile, layouts, strict=True)
            ]
        image.load()
    # Of 16-bit colour Pillow keeps the high bytes, which leaves a 10-bit sensor's picture black.
    if is_deep and not low_bytes and np.max(image.getextrema()) < 64:
        whole = np.asarray(image).astype(np.uint16) << 8 | np.asarray(loaded(source, least, True))
        image.paste(from_array(whole))
    return image


def read_image(source: Path | bytes, least: int) -> Image.Image:
    try:
        return loaded(source, least)
    except OSError as error:
        if "truncated" not in str(error):
            raise
        # A JPEG that lacks only its end marker gives the same picture whatever follows it.
        data = source if isinstance(source, bytes) else source.read_bytes()
        ends = (filler * 64 + b"\xff\xd9" for filler in (b"\0", b"\xa5"))
        first, second = (loaded(data + end, least) for end in ends)
        if first.format not in ("JPEG", "MPO") or first.tobytes() != second.tobytes():
            raise
        return first


def pixels_of(
    source: Path | bytes | Image.Image, preprocessing: Preprocessing, profiles: bool
) -> np.ndarray:
    side = preprocessing.stored_size
    # A whole frame has no crop to keep sharp.
    least = (
        max(3 * side // 2, 336)
        if preprocessing.squash and side == preprocessing.size
        else max(2 * side, 448)
    )
    with contextlib.ExitStack() as stack:
        if isinstance(source, Image.Image):
            with ONE_LARGE_IMAGE:  # Two threads may have been given the same image.
                source.load()
        else:
            with opened(source) as header:
                header.draft(None, (least, least))
                if header.width * header.height > LARGE_PIXELS:
                    stack.enter_context(ONE_LARGE_IMAGE)
        image = source if isinstance(source, Image.Image) else read_image(source, least)
        turn, profile = None, image.info.get("icc_profile")
        with contextlib.suppress(Exception):  # A picture is still of use without its EXIF.
            turn = UPRIGHT.get(int(image.getexif().get(0x0112, 1)))
        image = to_rgb(image, 2 * least)
    square = to_square(image if turn is None else image.transpose(turn), preprocessing)
    transform = to_srgb(profile) if profile and profiles else None
    return np.asarray(transform.point(Image.fromarray(square))) if transform else square


def decode(
    photo: Photo, preprocessing: Preprocessing, profiles: bool = True
) -> np.ndarray | UserError:
    """The photo's pixels, or what is wrong with it."""
    try:
        if Path(photo.name).suffix.lower() in CAMERA_RAW:
            return UserError(f"{photo.name} is camera raw; export it as JPEG")
        return pixels_of(photo.source, preprocessing, profiles)
    except Image.DecompressionBombError:
        return UserError(f"{photo.name} has more than {MAX_PIXELS // 10**6} megapixels")
    except UnidentifiedImageError:
        return UserError(f"{photo.name} is damaged or not a photo")
    except FileNotFoundError:
        return UserError(f"{photo.name} does not exist")
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        return UserError(f"{photo.name} cannot be read ({one_line(error)})")


def decode_each(
    photos: Sequence[Photo], preprocessing: Preprocessing, profiles: bool = True
) -> Iterator[np.ndarray | UserError]:
    """Decodes in order on several cores, a little ahead of the caller."""
    decode_one = functools.partial(decode, preprocessing=preprocessing, profiles=profiles)
    if len(photos) == 1:
        return map(decode_one, photos)
    return read_ahead(decode_one, photos, min(os.cpu_count() or 1, 16), READ_AHEAD)


def decode_all(
    photos: Sequence[Photo], preprocessing: Preprocessing, profiles: bool = True
) -> Iterator[np.ndarray]:
    """The good photos, and then one error that names the bad ones, if there are any."""
    problems = []
    for result in decode_each(photos, preprocessing, profiles):
        if isinstance(result, UserError):
            problems.append(result)
        elif not problems:
            yield result
    if problems:
        raise UserError(f"{first_few(problems)}. Remove or replace what is named here.")
