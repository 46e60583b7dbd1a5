"""Makes a model from folders of photos, and teaches it more, through the benchmarks' sessions."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from erdfr_jax import sessions
from erdfr_jax.api.classifying import embed
from erdfr_jax.config.fields import updated
from erdfr_jax.config.flags import given_flags, photo_config, unread_flags, warn_of_unread
from erdfr_jax.config.schema import LEARN_FLAGS, TRAIN_FLAGS, Config, Favour
from erdfr_jax.data.folders import class_folders, decoded_classes
from erdfr_jax.errors import UserError
from erdfr_jax.losses import unit
from erdfr_jax.methods.catalogue import method_for, successor
from erdfr_jax.models.classifier import Network
from erdfr_jax.sessions import Learner, Runner
from erdfr_jax.shapes import Features, Images, Variables
from erdfr_jax.storage.model_folder import Model, event
from erdfr_jax.storage.pretrained import backbone_named
from erdfr_jax.storage.starting import pretrained_source, untrained_start
from erdfr_jax.system.paths import PathLike, local_path
from erdfr_jax.system.progress import counting
from erdfr_jax.training.embedding import features_of
from erdfr_jax.training.stage import run_stage


@dataclass(frozen=True)
class Effect:
    """What `learn` did."""

    added: tuple[str, ...]
    improved: tuple[str, ...]
    old_accuracy_lost: float | None  # In points. None where there was nothing to measure it on.
    most_alike: dict[str, list[tuple[str, float]]]  # Old classes, and their rows' cosines.
    # Each photo that could be left out, its class, and the class that it is then taken for.
    left_out: list[tuple[str, str, str]]


def given(settings: Mapping[str, object] | None, **more: object) -> dict[str, object]:
    return {**(settings or {}), **{name: x for name, x in more.items() if x is not None}}


def photo_counts(classes: Mapping[str, Sequence[Path]]) -> dict[str, int]:
    return {name: len(photos) for name, photos in classes.items()}


def embed_photos(network: Network, variables: Variables, images: Images) -> Features:
    with counting("photos", len(images)) as progress:
        return features_of(network, variables, images, progress)


def runner_for(config: Config, step: int) -> Runner:
    return Runner(embed_photos, run_stage, lambda _: np.random.default_rng([config.seed, step]))


def train(
    photos: PathLike,
    *,
    backbone: object = None,
    method: object = None,
    settings: Mapping[str, object] | None = None,
) -> Model:
    """A model of the classes in `photos`, a folder with one folder for each class.

    `settings` holds flags of `erdfr train` by name, such as `{"base.steps": 300}`.
    """
    flags = given(settings, backbone=backbone, method=method)
    config, flags = photo_config(flags, TRAIN_FLAGS), given_flags(flags)
    chosen, classes = method_for(config, flags), class_folders(local_path(photos))
    if len(classes) < 2:
        raise UserError(f"{photos} holds one class folder, and a classifier needs two or more.")
    warn_of_unread(unread_flags(flags, config, chosen.reads))
    start = untrained_start(config, backbone_named(flags.get("backbone", config.backbone)))
    data = decoded_classes(classes, list(classes), start.network.preprocessing)
    base = sessions.base_session(start, data, config, runner_for(config, 0))
    base = dataclasses.replace(base, images=data.images if chosen.moves_backbone else None)
    source = pretrained_source(config, start.network.backbone)
    first = event(
        "train", len(classes), pretrained=source and Path(source).name, photos=photo_counts(classes)
    )
    return Model(sessions.started(chosen, base), tuple(classes), (first,))


def learn(
    model: Model,
    photos: PathLike,
    *,
    unlabelled: PathLike | Iterable[PathLike] | None = None,
    favour: Favour | None = None,
    settings: Mapping[str, object] | None = None,
) -> tuple[Model, Effect]:
    """A new model that also knows the classes in `photos`. A known name improves that class.

    `unlabelled` is any other photos of the model's domain, on which the effect is measured.
    `settings` holds flags of `erdfr learn` by name, such as `{"generator.space": "pixels"}`.
    """
    flags = given(settings, favour=favour)
    config, flags, old = photo_config(flags, LEARN_FLAGS), given_flags(flags), model.learner
    config = updated(config, {"generator.carry_over": False})
    method, classes = successor(old.method, config, flags), class_folders(local_path(photos))
    added = new_names(list(classes), model.class_names)
    names, improved = model.class_names + added, tuple(x for x in classes if x not in added)
    if improved and not method.improves:
        raise UserError(f"The model knows {improved[0]!r}, and its method only adds new classes.")
    warn_of_unread(unread_flags(flags, config, method.reads))
    network = dataclasses.replace(old.network, precision=config.precision)
    # The state is copied, since a user's method may change it in place.
    ready = Learner(network, old.variables, method, copy.deepcopy(old.state))
    shots = decoded_classes(classes, names, network.preprocessing)
    runner = runner_for(config, len(model.history))
    others = None if unlabelled is None else embed(model, unlabelled)
    new, learned = sessions.learn_session(ready, shots, 1, len(names), runner, unlabelled=others)
    lost = learned.old_accuracy_lost
    if lost is None and unlabelled is not None:
        after = embed(Model(new, names, ()), unlabelled) if method.moves_backbone else others
        lost = 100 * float(np.mean(old.score(others).argmax(1) != new.score(after).argmax(1)))
    guesses = [] if learned.left_out is None else learned.left_out
    paths = [path for photos in classes.values() for path in photos]
    left_out = [
        (str(path), names[label], names[guess])
        for path, label, guess in zip(paths, shots.labels, guesses, strict=False)
        if guess >= 0
    ]
    effect = Effect(added, improved, lost, most_alike(new, names, len(model.class_names)), left_out)
    entry = event(
        "learn", len(names), method=method.flags()["method"], photos=photo_counts(classes)
    )
    return Model(new, names, (*model.history, entry)), effect


def new_names(names: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    added = tuple(name for name in names if name not in known)
    spellings = {name.casefold().strip(): name for name in known}
    for name in added:
        if twin := spellings.get(name.casefold().strip()):
            raise UserError(
                f"The model has a class {twin!r}, and there is a folder {name!r}. Spell it the "
                "same to improve that class, or name it apart to add a new one."
            )
    return added


def most_alike(
    learner: Learner, names: Sequence[str], old_classes: int
) -> dict[str, list[tuple[str, float]]]:
    if (vectors := learner.method.class_vectors(learner.state)) is None:
        return {}
    rows = unit(vectors)
    return {
        name: [(names[i], float(cosines[i])) for i in np.argsort(-cosines)[:3]]
        for name, cosines in zip(
            names[old_classes:], rows[old_classes:] @ rows[:old_classes].T, strict=True
        )
    }
