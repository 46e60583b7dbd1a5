"""Photos as people have them."""

import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from helpers import COLOURS, write_classes, write_photo
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from erdfr_jax.config.preprocessing import Preprocessing
from erdfr_jax.data.folders import class_folders
from erdfr_jax.data.photos import decode_all, to_square
from erdfr_jax.errors import UserError

pillow_heif.register_heif_opener()
SIZE = Preprocessing(16, 16)
RAMP = np.add.outer(np.arange(48) * 3, np.arange(64)).astype(np.uint8)
COLOUR = Image.fromarray(np.dstack([RAMP, RAMP[::-1], RAMP[:, ::-1]]))


def assert_reads_as(image, name, expected, tolerance=4, **options):
    image.save(name, **options)
    (found,) = decode_all([Path(name)], SIZE)
    assert np.abs(found.astype(int) - to_square(expected, SIZE)).mean() < tolerance


@pytest.mark.parametrize("suffix", ["JPG", "png", "webp", "bmp", "TIFF", "gif", "HEIC"])
def test_formats(suffix):
    assert_reads_as(COLOUR, f"a.{suffix}", COLOUR)


@pytest.mark.parametrize(
    ("mode", "suffix"), [("CMYK", "jpg"), ("CMYK", "tif"), ("P", "png"), ("RGBA", "png")]
)
def test_colour_modes(mode, suffix):
    assert_reads_as(COLOUR.convert(mode), f"a.{suffix}", COLOUR)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_sixteen_bit_grey_is_scaled_not_clipped(suffix):
    deep = Image.fromarray(RAMP.astype(np.uint16) * 257)
    assert_reads_as(deep, f"a.{suffix}", Image.fromarray(RAMP), tolerance=0.01)


def test_transparent_pixels_are_white():
    assert_reads_as(Image.new("RGBA", (9, 9), (9, 0, 0, 0)), "a.png", Image.new("L", (9, 9), 255))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "heic"])
def test_exif_rotation(suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert_reads_as(COLOUR.rotate(90, expand=True), f"a.{suffix}", COLOUR, exif=exif.tobytes())


def test_a_large_jpeg_decoded_at_reduced_size_looks_the_same():
    large = COLOUR.resize((4000, 3000))
    assert_reads_as(large, "a.jpg", large, tolerance=1.5, quality=95)


@given(st.integers(1, 300), st.integers(1, 300))
def test_cropping_first_equals_resizing_first(width, height):
    image = COLOUR.resize((width, height))
    size = [16 * side // min(width, height) for side in (width, height)]
    left, top = (round((side - 16) / 2) for side in size)
    plain = image.resize(size, Image.Resampling.BILINEAR).crop((left, top, left + 16, top + 16))
    np.testing.assert_allclose(to_square(image, SIZE).astype(int), plain, atol=1)


def test_bad_files_are_all_named():
    COLOUR.save("whole.jpg")
    COLOUR.save("huge.png")
    Path("cut.jpg").write_bytes(Path("whole.jpg").read_bytes()[:-200])
    Path("empty.png").touch()
    data = Path("huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + data[24:29]
    Path("huge.png").write_bytes(
        data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    )
    with pytest.raises(UserError, match=r"cut.jpg .*empty.png .*huge.png has more than 210 mega"):
        list(decode_all([Path(n) for n in ("whole.jpg", "cut.jpg", "empty.png", "huge.png")], SIZE))


def test_clutter_is_ignored_and_names_are_kept():
    name = "crème brûlée 2"
    folder = Path("photos") / unicodedata.normalize("NFD", name)
    for path in ("a b.PNG", "trip/day 1/c.png", ".hidden/d.png"):
        write_photo(folder / path, COLOURS["red"])
    write_photo("photos/crème brûlée 10/a.png", COLOURS["red"])
    write_photo("photos/__MACOSX/x/a.png", COLOURS["red"])
    for junk in (".DS_Store", "._a b.PNG", "Thumbs.db", "notes.txt", "../README.txt"):
        (folder / junk).write_text("junk")
    (folder / "trip/loop").symlink_to(folder.absolute())
    classes = class_folders(Path("photos"))
    assert list(classes) == [name, "crème brûlée 10"]
    assert [path.name for path in classes[name]] == ["a b.PNG", "c.png"]


def test_empty_classes_and_loose_photos_are_named():
    root = write_classes("photos", {"red": 1})
    (root / "blue").mkdir()
    with pytest.raises(UserError, match="No photos in photos/blue"):
        class_folders(root)
    with pytest.raises(UserError, match=r"outside any class folder \(0.png\)"):
        class_folders(root / "red")
