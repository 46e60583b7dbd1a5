"""A folder of class folders as a benchmark."""

from pathlib import Path

from erdfr_jax.config.preprocessing import Preprocessing
from erdfr_jax.data.decoded import decoded
from erdfr_jax.data.images import Dataset, Split, is_test
from erdfr_jax.data.inputs import Classes, find_classes, flattened, split_folders
from erdfr_jax.errors import UserError, first_few


def matching_classes(train_folder: Path, test_folder: Path) -> tuple[Classes, Classes]:
    train, test = find_classes(train_folder), find_classes(test_folder)
    if unmatched := sorted(set(train) ^ set(test)):
        raise UserError(f"Only one of {train_folder} and {test_folder} has {first_few(unmatched)}.")
    return train, test


def read_folder(root: Path, preprocessing: Preprocessing) -> Dataset:
    """`train/` and `test/` folders of class folders, or class folders alone, split 70/30."""
    splits = split_folders(root)
    if splits and not {"train", "test"} <= splits.keys():
        raise UserError(
            f"{root} is split, and needs train/ and test/. Name the folder to score on test/."
        )
    train, test = (
        matching_classes(splits["train"], splits["test"]) if splits else (find_classes(root), {})
    )

    def split(classes: Classes) -> Split:
        photos, labels = flattened(classes, list(train))
        return Split(labels, lambda rows: decoded([photos[row] for row in rows], preprocessing))

    if splits:
        return Dataset(list(train), split(train), split(test))
    whole = split(train)
    scored = is_test(whole.labels)
    return Dataset(list(train), whole.part(~scored), whole.part(scored))
