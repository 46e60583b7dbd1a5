"""Decides what is a photo and what is a class, for every command and for the Python functions."""

import csv
import io
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from PIL import Image

from erdfr_jax.data.photos import Photo, from_array, is_photo
from erdfr_jax.errors import UserError, first_few, printable
from erdfr_jax.system.paths import PathLike, local_path
from erdfr_jax.system.text import line_error, read_text

log = logging.getLogger(__name__)

OnePhoto: TypeAlias = PathLike | Image.Image | np.ndarray | bytes | IO[bytes]
Photos: TypeAlias = OnePhoto | Iterable[OnePhoto]
Labelled: TypeAlias = PathLike | Mapping[str, Photos] | Mapping[PathLike, str]
Classes = dict[str, list[Photo]]
OnError = Callable[[UserError], None]

# What systems and tools leave in folders. Anything else that is passed over is named.
CLUTTER = re.compile(
    r"\._.*|\.(ds_store|git.*|ipynb_checkpoints|trash.*|thumbnails|localized|directory)"
    r"|[#@](recycle|snapshot|eadir|recently-snapshot)|\.@__thumb|__macosx|\$recycle\.bin|lost\+found"
    r"|system volume information|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
SPLITS = {
    "train": "train|training|train_?set",
    "test": "test|testing|test_?set",
    "val": "val|valid|validation",
}
COLUMNS = ("path", "filepath", "file", "filename", "image"), ("label", "class")


def fail(error: UserError) -> None:
    raise error


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key under which 2 comes before 10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def class_name(text: str) -> str:
    """macOS spells accents apart from their letters, and other systems together."""
    spelled = text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", spelled)


def check_twins(names: Iterable[str], known: Iterable[str] = ()) -> None:
    """Refuses names that differ from another only in capitals or spaces."""
    seen = {" ".join(name.casefold().split()): name for name in known}
    for name in names:
        if not name.strip():
            raise UserError("A class needs a name that is not blank.")
        if (twin := seen.setdefault(" ".join(name.casefold().split()), name)) != name:
            raise UserError(
                f"There is a class {twin!r} and a class {name!r}. Spell them the same if they are "
                "one class, or name them apart."
            )


class Finder:
    """Walks folders, and remembers what it passed over."""

    def __init__(self, on_error: OnError = fail) -> None:
        self.on_error, self.skipped, self.count = on_error, list[Path](), 0

    def entries(self, folder: Path) -> tuple[list[Path], list[Path]]:
        """A folder's folders and photos, in order of name."""
        folders, photos = list[Path](), list[Path]()
        try:
            found = sorted(os.scandir(folder), key=lambda entry: natural_order(entry.name))
        except OSError as error:
            self.on_error(UserError(f"{folder} cannot be read ({error.strerror})"))
            return [], []
        for entry in found:
            path, shown = folder / entry.name, not entry.name.startswith(".")
            if CLUTTER.fullmatch(entry.name):
                continue
            if shown and entry.is_symlink() and not os.path.exists(path):  # noqa: PTH110 (it never raises)
                self.on_error(
                    UserError(f"{path} is a link to {path.readlink()}, which is not there")
                )
            elif shown and entry.is_dir():
                folders.append(path)
            else:
                (photos if shown and entry.is_file() and is_photo(path) else self.skipped).append(
                    path
                )
        return folders, photos

    def below(self, folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
        """Every photo at any depth. Links are followed, but not in circles."""
        if (real := folder.resolve()) in above:
            return []
        folders, photos = self.entries(folder)
        parts = {path: [path] for path in photos} | {
            x: self.below(x, (*above, real)) for x in folders
        }
        return [
            path
            for part in sorted(parts, key=lambda x: natural_order(x.name))
            for path in parts[part]
        ]

    def photos(self, given: object) -> Iterator[Photo]:
        if isinstance(given, str | os.PathLike):
            path = local_path(given)
            found = self.below(path) if path.is_dir() else [path]
            if not found:
                self.on_error(UserError(f"{path} holds no photos"))
            yield from (Photo(str(path), path) for path in found)
        elif isinstance(given, io.TextIOBase):
            self.on_error(UserError("Open the photo in binary mode, with 'rb'"))
        elif isinstance(given, Image.Image | bytes | bytearray | memoryview) or hasattr(
            given, "read"
        ):
            name = getattr(given, "filename", None) or getattr(given, "name", None)
            yield self.in_memory(given.read() if hasattr(given, "read") else given, name)
        elif hasattr(given, "__array__") and np.asarray(given).dtype.kind in "biuf":
            array = np.asarray(given)
            is_batch = array.ndim == 4 or (
                array.ndim == 3 and min(array.shape[::2]) > 4 and array.shape[1] == array.shape[2]
            )
            for pixels in array if is_batch else [array]:
                try:
                    yield self.in_memory(from_array(pixels), None)
                except UserError as error:
                    self.on_error(error)
        elif isinstance(given, Iterable) and not isinstance(given, Mapping):
            for item in given:
                yield from self.photos(item)
        else:
            self.on_error(
                UserError(
                    f"A photo is a path, an image, an array, bytes or a file, not a "
                    f"{type(given).__name__}"
                )
            )

    def in_memory(self, source: object, name: object) -> Photo:
        self.count += 1
        shown = name if isinstance(name, str) else f"<photo {self.count - 1}>"
        return Photo(shown, source if isinstance(source, Image.Image) else bytes(source))  # type: ignore[call-overload]

    def report(self) -> None:
        if self.skipped:
            log.warning(
                "Skipped %d, as hidden, camera raw or no photo: %s.",
                len(self.skipped),
                printable(first_few(self.skipped)),
            )


def find_photos(given: Photos, on_error: OnError = fail) -> list[Photo]:
    finder = Finder(on_error)
    photos = list(finder.photos(given))
    finder.report()
    return photos


def split_folders(root: Path) -> dict[str, Path]:
    """The train, test and val folders of a root that is split. A class may be called train, too."""
    folders = Finder().entries(root)[0] if root.is_dir() else []
    found = {
        k: x for k, names in SPLITS.items() for x in folders if re.fullmatch(names, x.name, re.I)
    }
    nested = "train" in found and not Finder().entries(found["train"])[1]
    only_splits = len(found) == len(folders)
    return found if (len(found) > 1 and (nested or only_splits)) or (nested and only_splits) else {}


def class_folders(root: Path, finder: Finder, split: str) -> Classes:
    if not root.is_dir():
        raise UserError(
            f"{root} is not a folder. Give one with a folder for each class, or a CSV file."
        )
    if splits := split_folders(root):
        chosen = splits.get(split) or (splits.get("val") if split == "test" else None)
        if not chosen or not Finder().entries(chosen)[0]:
            raise UserError(
                f"{root} is split, and has no {split} folder of class folders. Name the folder to "
                f"use."
            )
        log.warning("%s is split, so only %s is used.", root, chosen)
        root = chosen
    folders, loose = finder.entries(root)
    if loose and not folders:
        return {class_name(Path(os.path.abspath(root)).name): list(finder.photos(loose))}  # noqa: PTH100 (a link's own name counts)
    if loose:
        raise UserError(
            f"{root} holds photos outside any class folder "
            f"({first_few([x.name for x in loose], 3)}). "
            "Put each photo in a folder named for its class."
        )
    if not folders:
        raise UserError(f"{root} holds no class folders. Make one for each class, with its photos.")
    classes: Classes = {}
    for folder in folders:
        if not (paths := finder.below(folder, (root.resolve(),))):
            finder.report()
            raise UserError(f"No photos in {folder}. Add some, or remove the folder.")
        classes.setdefault(class_name(folder.name), []).extend(Photo(str(x), x) for x in paths)
    return classes


def table_rows(path: Path) -> Iterator[tuple[int, str, str]]:
    """Each row's line, path and label. The header is the first row that names both columns."""
    lines = io.StringIO(read_text(path)).readlines()
    for start, line in enumerate(lines[:100]):
        for separator in ",;\t|":
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            header = [re.sub(r"[\W_]", "", cell).lower() for cell in header]
            columns = [
                next((header.index(x) for x in names if x in header), -1) for names in COLUMNS
            ]
            if min(columns) < 0:
                continue
            reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
            for row in reader:
                number, cells = (
                    start + 1 + reader.line_num,
                    [x.replace("\xa0", " ").strip() for x in row] + [""] * len(header),
                )
                if any(cells[len(header) :]) and not cells[0].startswith("#"):
                    raise line_error(
                        path, number, f"it has more cells than the header. Quote any {separator!r}."
                    )
                if (
                    any(cells)
                    and [re.sub(r"[\W_]", "", x).lower() for x in cells[: len(header)]] != header
                ):
                    yield number, cells[columns[0]], cells[columns[1]]
            return
    raise UserError(f"{path} needs a header row with the columns path and label.")


def class_table(path: Path) -> Classes:
    labels: dict[Path, str] = {}
    try:
        rows = list(table_rows(path))
    except csv.Error as error:
        raise UserError(f"{path} is not a CSV file ({error}).") from error
    for number, entry, label in rows:
        forms = entry, *(unicodedata.normalize(x, entry.replace("\\", "/")) for x in ("NFC", "NFD"))
        files = [path.parent / local_path(os.fsdecode(form.encode())) for form in forms]
        file = next(filter(os.path.isfile, files), None)
        if not file and entry.startswith("#"):
            continue
        if not file or not label:
            problem = f"there is no photo {files[0]}" if entry and not file else "a cell is empty"
            raise line_error(path, number, f"{problem}. Paths are relative to this file.")
        if (first := labels.setdefault(file, class_name(label))) != class_name(label):
            raise line_error(path, number, f"{entry} is already labelled {first!r}.")
    if not labels:
        raise UserError(f"{path} lists no photos.")
    classes: Classes = {name: [] for name in sorted(set(labels.values()), key=natural_order)}
    for file, label in labels.items():
        classes[label].append(Photo(str(file), file))
    return classes


def find_classes(given: Labelled, split: str = "train") -> Classes:
    """From class folders, one plain folder, a CSV file, or a dict either way round."""
    finder, classes = Finder(), Classes()
    if isinstance(given, Mapping):
        for key, value in given.items():
            is_label = isinstance(value, int | np.integer) or (
                isinstance(value, str)
                and isinstance(key, str | os.PathLike)
                and local_path(key).is_file()
            )
            name, photos = (value, key) if is_label else (key, value)
            classes.setdefault(class_name(str(name)), []).extend(finder.photos(photos))
        if not classes or not all(classes.values()):
            raise UserError("Give one or more classes, each with one or more photos.")
    elif not isinstance(given, str | os.PathLike):
        raise UserError(
            "Give labelled photos as a folder, a CSV file or a dict of photos by class."
        )
    elif (path := local_path(given)).is_file() and not is_photo(path):
        classes = class_table(path)
    else:
        classes = class_folders(path, finder, split)
    finder.report()
    check_twins(classes)
    return classes


def flattened(classes: Classes, class_names: Sequence[str]) -> tuple[list[Photo], np.ndarray]:
    label_of = {name: label for label, name in enumerate(class_names)}
    labels = [label_of[name] for name, photos in classes.items() for _ in photos]
    return [photo for photos in classes.values() for photo in photos], np.array(labels, np.int32)
