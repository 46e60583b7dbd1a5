"""Decoded photos as an array on disk, so that no dataset has to fit in memory."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from tqdm import tqdm

from erdfr_jax.config.preprocessing import Preprocessing
from erdfr_jax.data.images import Split
from erdfr_jax.data.photos import Photo, decode_all
from erdfr_jax.errors import UserError, first_few
from erdfr_jax.system.atomic import atomically
from erdfr_jax.system.runtime import cache_folder
from erdfr_jax.system.user_code import digest

# Raise it whenever `photos.decode` changes what it gives.
DECODER_VERSION = 1


def write_pixels(photos: Iterable[np.ndarray], count: int, file: IO[bytes]) -> None:
    for pixels in tqdm(photos, "decoding", count, leave=False, delay=1, disable=None):
        file.write(pixels.tobytes())
    file.flush()


def shape_of(count: int, preprocessing: Preprocessing) -> tuple[int, ...]:
    return count, preprocessing.stored_size, preprocessing.stored_size, 3


def spooled(photos: Iterable[np.ndarray], count: int, preprocessing: Preprocessing) -> np.ndarray:
    """For users' own photos: the file has no name, so no copy outlives the process."""
    try:
        with tempfile.TemporaryFile() as file:
            write_pixels(photos, count, file)
            return np.memmap(file, np.uint8, "r", shape=shape_of(count, preprocessing))
    except OSError as error:
        raise UserError(
            f"Cannot hold the decoded photos in {tempfile.gettempdir()} ({error.strerror}). Free "
            f"some space there, or set TMPDIR."
        ) from error


def decoded(photos: Sequence[Photo], preprocessing: Preprocessing) -> np.ndarray:
    return spooled(decode_all(photos, preprocessing), len(photos), preprocessing)


def decoded_once(paths: Sequence[Path], preprocessing: Preprocessing) -> np.ndarray:
    """For public benchmarks: kept in the cache until one of the files changes."""
    name = digest(([str(path.absolute()) for path in paths], preprocessing))
    # Unlike the modification time, the change time cannot be set back by a copying tool.
    stamps = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, paths)]
    entry = cache_folder() / "decoded" / f"{name}-{digest((DECODER_VERSION, stamps))}"
    shape = shape_of(len(paths), preprocessing)
    if not entry.is_file() or entry.stat().st_size != np.prod(shape):
        for stale in entry.parent.glob(f"{name}-*"):
            if stale != entry:
                stale.unlink(missing_ok=True)
        with atomically(entry) as draft, draft.open("wb") as file:
            # The field reads its benchmarks without their colour profiles.
            photos = [Photo(str(path), path) for path in paths]
            write_pixels(decode_all(photos, preprocessing, profiles=False), len(paths), file)
    return np.memmap(entry, np.uint8, "r", shape=shape)


def photo_split(
    paths: Sequence[Path], labels: Sequence[int], preprocessing: Preprocessing
) -> Split:
    def load(rows: np.ndarray) -> np.ndarray:
        chosen = [paths[row] for row in rows]
        if missing := [path for path in chosen if not path.is_file()]:
            raise UserError(f"Missing images: {first_few(missing, 3)}. Unpack the dataset again.")
        return decoded_once(chosen, preprocessing)

    return Split(np.array(labels, int), load, [path.name for path in paths])
