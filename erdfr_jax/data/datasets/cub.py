"""CUB-200-2011, as its archive unpacks."""

from pathlib import Path

from erdfr_jax.config.preprocessing import Preprocessing
from erdfr_jax.data.datasets.download import Store, ensure_folder, required
from erdfr_jax.data.decoded import photo_split
from erdfr_jax.data.images import Dataset, Split
from erdfr_jax.errors import UserError
from erdfr_jax.system.text import line_error, numbered_rows


def table(path: Path, values: set[str] | None = None) -> dict[str, str]:
    """Lines of an id and a value."""
    found: dict[str, str] = {}
    for number, (key, value) in numbered_rows(required(path), 2, " "):
        if not key.isdecimal() or key in found or (values is not None and value not in values):
            raise line_error(
                path, number, f"'{key} {value}' repeats an id or is not a known value."
            )
        found[key] = value
    return dict(sorted(found.items(), key=lambda item: int(item[0])))


def read_cub200(store: Store, preprocessing: Preprocessing) -> Dataset:
    root = ensure_folder("CUB_200_2011", "CUB_200_2011.tgz", store)
    names, paths = table(root / "classes.txt"), table(root / "images.txt")
    classes = table(root / "image_class_labels.txt", set(names))
    is_training = table(root / "train_test_split.txt", {"0", "1"})
    if not paths.keys() == classes.keys() == is_training.keys():
        raise UserError(f"The tables in {root} list different images. Unpack the dataset again.")
    label_of = {key: label for label, key in enumerate(names)}

    def split(mark: str) -> Split:
        ids = [key for key in paths if is_training[key] == mark]
        files, labels = (
            [root / "images" / paths[i] for i in ids],
            [label_of[classes[i]] for i in ids],
        )
        return photo_split(files, labels, preprocessing)

    return Dataset(list(names.values()), split("1"), split("0"))
