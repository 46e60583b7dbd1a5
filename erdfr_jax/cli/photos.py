"""The practitioner's commands: each calls the Python API and prints what came of it."""

import dataclasses
import json
import sys
from argparse import Namespace
from collections.abc import Callable

import erdfr_jax as erdfr
from erdfr_jax.config.flags import photo_config
from erdfr_jax.config.preprocessing import Preprocessing
from erdfr_jax.config.schema import LEARN_FLAGS, TRAIN_FLAGS
from erdfr_jax.errors import UserError, first_few
from erdfr_jax.system import tables
from erdfr_jax.system.tables import printable


def check_output(arguments: Namespace) -> None:
    """Before the work, so that none of it is wasted."""
    from erdfr_jax.storage import model_folder

    model_folder.check_output(arguments.output, arguments.overwrite)


def save(model: "erdfr.Model", arguments: Namespace) -> None:
    model.save(arguments.output, overwrite=arguments.overwrite)
    print(f"Wrote {arguments.output}: {len(model.class_names)} classes.")


def opened(arguments: Namespace) -> "erdfr.Model":
    own = getattr(arguments, "settings", vars(arguments))
    return erdfr.load(arguments.model, method=own.get("method"), backbone=own.get("backbone"))


def train(arguments: Namespace) -> None:
    photo_config(arguments.settings, TRAIN_FLAGS)
    check_output(arguments)
    save(erdfr.train(arguments.photos, settings=arguments.settings), arguments)


def import_classifier(arguments: Namespace) -> None:
    check_output(arguments)
    names = [field.name for field in dataclasses.fields(Preprocessing)]
    changes = {name: x for name in names if (x := getattr(arguments, name)) is not None}
    model = erdfr.import_classifier(
        arguments.source, classes=arguments.classes, preprocessing=changes
    )
    save(model, arguments)
    print(f"Preprocessing: {model.learner.network.preprocessing.in_words()}.")
    print(
        "If it was trained with another, import it again with the flags in `erdfr import --help`."
    )


def learn(arguments: Namespace) -> None:
    photo_config(arguments.settings, LEARN_FLAGS)
    if arguments.output.resolve().is_relative_to(arguments.model.resolve()):
        raise UserError(f"learn leaves {arguments.model} as it was. Choose an --output outside it.")
    check_output(arguments)
    old = opened(arguments)
    if "backbone" in arguments.settings and old.learner.network.backbone.is_ours:
        raise UserError("--backbone does not apply: a model keeps the one that it has.")
    model, effect = erdfr.learn(
        old, arguments.photos, unlabelled=arguments.unlabelled, settings=arguments.settings
    )
    save(model, arguments)
    if effect.most_alike:
        rows = [
            (name, ", ".join(f"{other} ({cosine:.2f})" for other, cosine in alike))
            for name, alike in effect.most_alike.items()
        ]
        print(tables.as_text(("new class", "most like (cosine)"), rows))
    if effect.improved:
        print(f"Improved: {printable(', '.join(effect.improved))}")
    if effect.left_out:
        missed = [f"{path} as {guess}" for path, name, guess in effect.left_out if guess != name]
        count = len(effect.left_out)
        print(f"Left out in turn, {count - len(missed)} of {count} new photos are recognised.")
        if missed:
            print(printable(f"Taken for another class: {first_few(missed)}."))
    if effect.old_accuracy_lost is None:
        print(
            "The effect on the old classes is unknown. To measure it, add --unlabelled=FOLDER with "
            "any photos of them, or run `erdfr evaluate`."
        )
    else:
        print(
            f"The old classes lose about {effect.old_accuracy_lost:.1f} points: that share of the "
            "unlabelled photos changes class."
        )


def predict(arguments: Namespace) -> int:
    problems = []

    def note(problem: UserError) -> None:
        problems.append(problem)
        print(f"error: {printable(str(problem))}.", file=sys.stderr)

    model = opened(arguments)
    predictions = erdfr.predict(model, arguments.paths, top=arguments.top, on_error=note)
    header = ("path", "label", "probability")
    if arguments.format == "json":
        entries = [
            vars(p) | {"top": [{"label": name, "probability": x} for name, x in p.top]}
            for p in predictions
        ]
        print(json.dumps(entries, indent=1))
    elif arguments.format == "csv":
        print(tables.as_csv(header, [(p.path, p.label, p.probability) for p in predictions]))
    elif predictions:
        rows = [
            (p.path, p.label, p.probability, ", ".join(f"{n} ({x:.2f})" for n, x in p.top[1:3]))
            for p in predictions
        ]
        print(tables.as_text((*header, "next"), rows))
    return 1 if problems else 0


def evaluate(arguments: Namespace) -> None:
    result = erdfr.evaluate(opened(arguments), arguments.photos)
    if skipped := result.skipped_classes:
        print(
            printable(f"Skipped, as the model lacks them: {first_few(skipped)}."), file=sys.stderr
        )
    table = ("class", "accuracy"), list(result.per_class.items())
    if arguments.format == "json":
        print(json.dumps(dataclasses.asdict(result), indent=1))
    elif arguments.format == "csv":
        print(tables.as_csv(*table))
    else:
        print(
            f"{tables.as_text(*table)}\nAccuracy: {result.accuracy:.2f}% of {result.photos} photos"
        )
        if result.harmonic_mean is not None:
            base, novel = result.base_accuracy, result.novel_accuracy
            print(f"First classes: {base:.2f}%. Classes learned later: {novel:.2f}%.")


def export(arguments: Namespace) -> None:
    erdfr.export(opened(arguments), arguments.output, overwrite=arguments.overwrite)
    print(f"Wrote {arguments.output}.")


COMMANDS: dict[str, Callable[[Namespace], int | None]] = {
    "train": train,
    "import": import_classifier,
    "learn": learn,
    "predict": predict,
    "evaluate": evaluate,
    "export": export,
}
