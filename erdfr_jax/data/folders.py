"""Finds photos in folders, and reads a folder of class folders as a dataset."""

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from erdfr_jax.config.preprocessing import Preprocessing
from erdfr_jax.data.decoded import decoded, photo_split
from erdfr_jax.data.images import Dataset, LabelledImages, Split, is_test
from erdfr_jax.errors import UserError, first_few

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"}
    | {".heic", ".heif", ".hif", ".avif"}
)
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def natural_order(name: str) -> list[str | int]:
    """A sort key under which 2 comes before 10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def entries(folder: Path) -> list[os.DirEntry]:
    with os.scandir(folder) as found:
        shown = [e for e in found if not e.name.startswith(".") and e.name not in SYSTEM_FOLDERS]
    return sorted(shown, key=lambda entry: (natural_order(entry.name), entry.name))


def is_photo(entry: os.DirEntry) -> bool:
    return not entry.is_dir() and Path(entry.name).suffix.lower() in SUFFIXES


def photos_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every photo at any depth, in order of name. Links are followed, but not in circles."""
    real = folder.resolve()
    for entry in [] if real in above else entries(folder):
        if entry.is_dir():
            yield from photos_in(folder / entry.name, (*above, real))
        elif is_photo(entry):
            yield folder / entry.name


def class_name(text: str) -> str:
    """macOS spells accents apart from their letters, and other systems together."""
    return unicodedata.normalize("NFC", os.fsencode(text).decode(errors="backslashreplace"))


def class_folders(root: Path) -> dict[str, list[Path]]:
    """Each class's name and photos."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. Give one that holds a folder for each class.")
    found = entries(root)
    if loose := [entry.name for entry in found if is_photo(entry)]:
        raise UserError(
            f"{root} holds photos outside any class folder ({first_few(loose, 3)}). "
            "Put each photo in a folder named for its class."
        )
    classes: dict[str, list[Path]] = {}
    for entry in filter(os.DirEntry.is_dir, found):
        photos = photos_in(root / entry.name, (root.resolve(),))
        classes.setdefault(class_name(entry.name), []).extend(photos)
    if not classes:
        raise UserError(f"{root} holds no class folders. Make one for each class, with its photos.")
    if empty := [root / name for name, photos in classes.items() if not photos]:
        raise UserError(f"No photos in {first_few(empty)}. Add some, or remove the folder.")
    return classes


def labelled_paths(
    classes: Mapping[str, Sequence[Path]], class_names: Sequence[str]
) -> tuple[list[Path], list[int]]:
    label_of = {name: label for label, name in enumerate(class_names)}
    paths = [path for photos in classes.values() for path in photos]
    return paths, [label_of[name] for name, photos in classes.items() for _ in photos]


def decoded_classes(
    classes: Mapping[str, Sequence[Path]], class_names: Sequence[str], preprocessing: Preprocessing
) -> LabelledImages:
    paths, labels = labelled_paths(classes, class_names)
    return LabelledImages(decoded(paths, preprocessing), np.array(labels, np.int32))


def read_folder(root: Path, preprocessing: Preprocessing) -> Dataset:
    """`train/` and `test/` folders of class folders, or class folders alone, split 70/30."""
    if not (root / "train").is_dir() or not (root / "test").is_dir():
        classes = class_folders(root)
        if "train" in classes and {"val", "valid", "validation"} & set(classes):
            raise UserError(f"{root} has train/ but no test/. Name the folder to score on test/.")
        whole = photo_split(*labelled_paths(classes, list(classes)), preprocessing, public=False)
        testing = is_test(whole.labels)
        return Dataset(list(classes), whole.part(~testing), whole.part(testing))
    train, test = class_folders(root / "train"), class_folders(root / "test")
    if unmatched := sorted(set(train) ^ set(test)):
        raise UserError(f"Only one of {root}/train and {root}/test has {first_few(unmatched)}.")

    def split(classes: Mapping[str, Sequence[Path]]) -> Split:
        return photo_split(*labelled_paths(classes, list(train)), preprocessing, public=False)

    return Dataset(list(train), split(train), split(test))
