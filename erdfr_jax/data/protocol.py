"""Cuts a dataset into a base session, few-shot sessions and the images that score them."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from erdfr_jax.config.schema import Config, ProtocolConfig
from erdfr_jax.data.datasets.download import ensure_files, store_of
from erdfr_jax.data.images import Dataset, place_in_class, rows_by_class
from erdfr_jax.errors import UserError, first_few
from erdfr_jax.system.text import line_error, numbered_rows
from erdfr_jax.system.user_code import digest

log = logging.getLogger(__name__)

# Classes in all, base classes, ways and shots of the protocols of Tao et al. (CVPR 2020).
STANDARD = {
    "cifar100": (100, 60, 5, 5),
    "mini_imagenet": (100, 60, 5, 5),
    "cub200": (200, 100, 10, 5),
}

# Of the standard test images' names and labels. CIFAR-100's come in one file, with no list.
TEST_DIGESTS = {"mini_imagenet": "fbaacbdb162aed1688a5f1ec", "cub200": "7beb99af5cbcf01da3986c4e"}


@dataclass(frozen=True)
class Protocol:
    dataset: Dataset  # Under validation, its `test` is made of training images.
    settings: ProtocolConfig  # With every `auto` resolved.
    classes: list[range]  # Those that each session brings.
    rows: list[np.ndarray]  # Each session's rows of `dataset.train`.
    test_rows: np.ndarray
    standard: bool  # Whether the shots are those of the standard lists.
    comparable: bool  # And the test images the standard ones too.


def session_classes(protocol: ProtocolConfig, total: int) -> list[range]:
    base = protocol.base_classes
    base = max(2, round(0.6 * total)) if base is None else base or protocol.ways
    sessions = (
        max(1, (total - base) // protocol.ways) if protocol.sessions is None else protocol.sessions
    )
    needed = base + protocol.ways * sessions
    if needed > total:
        raise UserError(
            f"{base} base classes and {sessions} sessions of {protocol.ways} need {needed} "
            f"classes, and the data has {total}. Lower --protocol.base_classes, .ways or "
            ".sessions."
        )
    return [range(base)] + [range(i, i + protocol.ways) for i in range(base, needed, protocol.ways)]


def for_validation(dataset: Dataset) -> Dataset:
    """Drops the test images, and scores on the last fifth of each class's training images."""
    labels = dataset.train.labels
    counts = np.bincount(labels)[labels]
    held_out = place_in_class(labels) >= counts - np.maximum(counts // 5, 1)
    return Dataset(dataset.class_names, dataset.train.part(~held_out), dataset.train.part(held_out))


def shuffled(dataset: Dataset, seed: int) -> Dataset:
    order = np.random.default_rng(seed).permutation(len(dataset.class_names))
    splits = (
        dataclasses.replace(s, labels=np.argsort(order)[s.labels])
        for s in (dataset.train, dataset.test)
    )
    return Dataset([dataset.class_names[i] for i in order], *splits)


def listed_rows(path: Path, dataset: Dataset, classes: range, shots: int | None) -> np.ndarray:
    """The rows that a standard list names: `shots` of each class, or without it all there are."""
    row_of = {name: row for row, name in enumerate(dataset.train.names)}
    cure = "Restore the dataset, or delete the list to download it again."
    rows: set[int] = set()
    for number, (entry,) in numbered_rows(path, 1):
        row = row_of.get(PurePosixPath(entry).name)
        if row is None:
            raise line_error(path, number, f"{entry} is not among the training images. {cure}")
        if row in rows:
            raise line_error(path, number, f"{entry} is listed twice. {cure}")
        if (label := int(dataset.train.labels[row])) not in classes:
            problem = f"{entry} is of class {label}, not of {classes[0]} to {classes[-1]}"
            raise line_error(path, number, f"{problem}. {cure}")
        rows.add(row)
    ordered = np.array(sorted(rows), int)
    counts = np.bincount(dataset.train.labels[ordered], minlength=classes.stop)
    available = np.bincount(dataset.train.labels, minlength=classes.stop)
    for label in classes:
        if counts[label] != (wanted := shots or available[label]):
            name = dataset.class_names[label]
            raise UserError(f"{path} lists {counts[label]} images of {name}, not {wanted}. {cure}")
    return ordered


def standard_rows(dataset: Dataset, classes: list[range], config: Config) -> list[np.ndarray]:
    names = [f"index_list/{config.dataset}/session_{i + 1}.txt" for i in range(len(classes))]
    return [
        listed_rows(path, dataset, classes[i], config.protocol.shots if i else None)
        for i, path in enumerate(ensure_files(names, store_of(config)))
    ]


def drawn_rows(dataset: Dataset, classes: list[range], shots: int, seed: int) -> list[np.ndarray]:
    """Each class has its own stream, so its shots do not depend on the rest of the protocol."""
    by_class = rows_by_class(dataset.train.labels, classes[-1].stop)
    return [
        np.concatenate(
            [np.random.default_rng([seed, c]).permutation(by_class[c])[:shots] for c in new]
        )
        for new in classes
    ]


def check_counts(dataset: Dataset, classes: list[range], shots: int) -> None:
    train, test = (
        np.bincount(s.labels, minlength=classes[-1].stop) for s in (dataset.train, dataset.test)
    )
    short = [
        f"{dataset.class_names[c]} has {train[c]} to train on and {test[c]} to score on"
        for c in range(classes[-1].stop)
        if train[c] < (1 if c in classes[0] else shots) or not test[c]
    ]
    if short:
        raise UserError(
            f"Too few images: {first_few(short, 3)}. A new class needs {shots} and 1. "
            "Add images, or lower --protocol.shots."
        )


def has_standard_test(dataset: Dataset, name: str) -> bool:
    listed = sorted(zip(dataset.test.names, dataset.test.labels.tolist(), strict=True))
    return digest(listed) == TEST_DIGESTS[name] if name in TEST_DIGESTS else len(listed) == 10_000


def protocol_of(dataset: Dataset, config: Config) -> Protocol:
    protocol, total = config.protocol, len(dataset.class_names)
    classes = session_classes(protocol, total)
    if protocol.validation:
        dataset = for_validation(dataset)
    if protocol.order_seed is not None:
        dataset = shuffled(dataset, protocol.order_seed)
    check_counts(dataset, classes, protocol.shots)
    standard = (
        STANDARD.get(config.dataset) == (total, len(classes[0]), protocol.ways, protocol.shots)
        and (protocol.draw_seed, protocol.order_seed) == (None, None)
        and not protocol.validation
    )
    seed = protocol.draw_seed or 0
    if standard:
        rows = standard_rows(dataset, classes, config)
    else:
        rows = drawn_rows(dataset, classes, protocol.shots, seed)
        if protocol.base_classes != 0:
            rows[0] = np.flatnonzero(dataset.train.labels < classes[0].stop)
    if protocol.base_images:
        rows[0] = rows[0][place_in_class(dataset.train.labels[rows[0]]) < protocol.base_images]
    resolved = dataclasses.replace(
        protocol,
        base_classes=protocol.base_classes if protocol.base_classes == 0 else len(classes[0]),
        sessions=len(classes) - 1,
        draw_seed=None if standard else seed,
    )
    # In order of class, so that each session's test images are a prefix of the next one's.
    by_class = rows_by_class(dataset.test.labels, classes[-1].stop)
    test_rows = np.concatenate([own[: protocol.test_images] for own in by_class])
    comparable = (
        standard and not protocol.test_images and has_standard_test(dataset, config.dataset)
    )
    if standard and not comparable:
        log.warning(
            "warning: the test images are not the standard ones, so no published figure is shown."
        )
    return Protocol(dataset, resolved, classes, rows, test_rows, standard, comparable)
