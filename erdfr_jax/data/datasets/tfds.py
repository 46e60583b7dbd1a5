"""Any image-classification dataset that TFDS has prepared as array_record."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from erdfr_jax.config.preprocessing import Preprocessing
from erdfr_jax.data.decoded import spooled
from erdfr_jax.data.images import Dataset, Split, is_test
from erdfr_jax.data.photos import to_square
from erdfr_jax.errors import UserError, one_line


def prepared(name: str, data_dir: Path) -> Any:
    """The builder of the files on disk. TFDS's registry, which asks the network, is left alone."""
    from tensorflow_datasets.core import read_only_builder

    usual = os.environ.get("TFDS_DATA_DIR") or Path.home() / "tensorflow_datasets"
    for folder in (data_dir, usual):
        try:
            return read_only_builder.builder_from_files(name, data_dir=folder)
        except (read_only_builder.registered.DatasetNotFoundError, FileNotFoundError):
            continue
    raise UserError(
        f"No prepared TFDS dataset {name} in {data_dir} or {usual}. Run `tfds build {name} "
        f"--file_format=array_record --data_dir={data_dir}`."
    )


def read_split(builder: Any, name: str, preprocessing: Preprocessing) -> Split:
    from tensorflow_datasets.core.decode import SkipDecoding

    undecoded = builder.as_data_source(name, decoders={"image": SkipDecoding()})
    source = builder.as_data_source(name)

    def squared(row: int) -> np.ndarray:
        pixels = source[row]["image"]
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        return to_square(image, preprocessing)

    def load(rows: np.ndarray) -> np.ndarray:
        return spooled(map(squared, rows.tolist()), len(rows), preprocessing)

    return Split(np.array([int(undecoded[row]["label"]) for row in range(len(source))]), load)


def read_tfds(name: str, data_dir: Path, preprocessing: Preprocessing) -> Dataset:
    try:
        builder = prepared(name, data_dir)
        features, splits = builder.info.features, builder.info.splits
        if not {"image", "label"} <= set(features.keys()) or "train" not in splits:
            raise UserError(f"tfds:{name} needs a train split with `image` and `label` features.")
        names, train = features["label"].names, read_split(builder, "train", preprocessing)
        for held_out in ("test", "validation"):
            # Some datasets withhold their test labels, and store -1.
            if held_out in splits:
                test = read_split(builder, held_out, preprocessing)
                if test.labels.min() >= 0:
                    return Dataset(names, train, test)
    except (ImportError, NotImplementedError, ValueError) as error:
        raise UserError(
            f"Cannot read tfds:{name} ({one_line(error)}). It needs tensorflow-datasets, and the "
            "dataset prepared with --file_format=array_record."
        ) from error
    testing = is_test(train.labels)
    return Dataset(names, train.part(~testing), train.part(testing))
