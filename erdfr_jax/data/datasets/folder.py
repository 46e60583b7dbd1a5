"""A folder of class folders as a benchmark."""

from pathlib import Path

from erdfr_jax.config.preprocessing import Preprocessing
from erdfr_jax.data.decoded import decoded
from erdfr_jax.data.images import Dataset, Split, is_test
from erdfr_jax.data.inputs import Classes, find_classes, flattened, split_folders
from erdfr_jax.errors import UserError, first_few


def read_folder(root: Path, preprocessing: Preprocessing) -> Dataset:
    """`train/` and `test/` folders of class folders, or class folders alone, split 70/30."""
    splits = split_folders(root)
    if splits and not {"train", "test"} <= splits.keys():
        raise UserError(
            f"{root} is split, and needs train/ and test/. Name the folder to score on test/."
        )
    train = find_classes(splits.get("train", root))

    def split(classes: Classes) -> Split:
        photos, labels = flattened(classes, list(train))
        return Split(labels, lambda rows: decoded([photos[row] for row in rows], preprocessing))

    if not splits:
        whole = split(train)
        return Dataset(
            list(train), whole.part(~is_test(whole.labels)), whole.part(is_test(whole.labels))
        )
    test = find_classes(splits["test"])
    if unmatched := sorted(set(train) ^ set(test)):
        raise UserError(f"Only one of {root}/train and {root}/test has {first_few(unmatched)}.")
    return Dataset(list(train), split(train), split(test))
