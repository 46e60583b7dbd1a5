"""The practitioner's commands: each calls the Python API and prints what came of it."""

import contextlib
import dataclasses
import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

import erdfr_jax as erdfr
from erdfr_jax.config.flags import photo_config
from erdfr_jax.config.preprocessing import Preprocessing
from erdfr_jax.config.schema import LEARN_FLAGS, TRAIN_FLAGS
from erdfr_jax.errors import UserError, first_few, printable
from erdfr_jax.system import tables


@contextlib.contextmanager
def saving(arguments: Namespace, *inputs: Path) -> Iterator[Callable[["erdfr.Model"], None]]:
    """Claims the output before the work, so that none of the work is wasted."""
    from erdfr_jax.storage.outputs import claimed

    for model in inputs:
        if arguments.output.resolve().is_relative_to(model.resolve()):
            raise UserError(
                f"{arguments.command} leaves {model} as it was. Choose an --output outside it."
            )
    with claimed(arguments.output, arguments.overwrite) as write:

        def save(model: "erdfr.Model") -> None:
            write(*model.files())
            names = model.class_names
            print(
                printable(
                    f"Wrote {arguments.output}: {len(names)} classes: {first_few(names, 20)}."
                )
            )

        yield save


def opened(arguments: Namespace, folder: Path | None = None) -> "erdfr.Model":
    own = getattr(arguments, "settings", vars(arguments))
    return erdfr.load(
        folder or arguments.model, method=own.get("method"), backbone=own.get("backbone")
    )


def labelled(arguments: Namespace) -> Path | dict[str, Path]:
    return arguments.photos if arguments.name is None else {arguments.name: arguments.photos}


def train(arguments: Namespace) -> None:
    photo_config(arguments.settings, TRAIN_FLAGS)
    with saving(arguments) as save:
        save(erdfr.train(arguments.photos, adapt=arguments.adapt, settings=arguments.settings))


def import_classifier(arguments: Namespace) -> None:
    names = [field.name for field in dataclasses.fields(Preprocessing)]
    changes = {name: x for name in names if (x := getattr(arguments, name)) is not None}
    with saving(arguments) as save:
        save(
            model := erdfr.import_classifier(
                arguments.source, classes=arguments.classes, preprocessing=changes
            )
        )
    print(f"Preprocessing: {model.learner.network.preprocessing.in_words()}.")
    print("If it was trained with another, import it again with the flags in `erdfr import -h`.")


def learn(arguments: Namespace) -> None:
    photo_config(arguments.settings, LEARN_FLAGS)
    with saving(arguments, arguments.model) as save:
        old = opened(arguments)
        if "backbone" in arguments.settings and old.learner.network.backbone.is_ours:
            raise UserError("--backbone does not apply: a model keeps the one that it has.")
        model, effect = erdfr.learn(
            old, labelled(arguments), unlabelled=arguments.unlabelled, settings=arguments.settings
        )
        save(model)
    print_effect(effect)


def print_effect(effect: "erdfr.Effect") -> None:
    if effect.added:
        alike = {
            k: ", ".join(f"{name} ({x:.2f})" for name, x in v) for k, v in effect.most_alike.items()
        }
        print(
            tables.as_text(
                ("new class", "most like (cosine)"), [(x, alike.get(x)) for x in effect.added]
            )
        )
    if effect.improved:
        print(f"Improved: {printable(', '.join(effect.improved))}")
    if effect.left_out:
        missed = [f"{path} as {guess}" for path, name, guess in effect.left_out if guess != name]
        count = len(effect.left_out)
        print(f"Left out in turn, {count - len(missed)} of {count} new photos are recognised.")
        if missed:
            print(printable(f"Hard or mislabelled: {first_few(missed)}."))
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


def print_csv(header: tuple[str, ...], rows: tables.Rows) -> None:
    """In UTF-8 under any locale, and with a path's own bytes where it is not UTF-8."""
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    print(tables.as_csv(header, rows))


def predict(arguments: Namespace) -> int:
    problems = []

    def note(problem: UserError) -> None:
        problems.append(problem)
        print(f"error: {printable(str(problem))}.", file=sys.stderr)

    found = erdfr.predict(opened(arguments), arguments.paths, top=arguments.top, on_error=note)
    header = ("path", "label", "probability", "known", "familiarity")
    rows = [(p.path, p.label, p.probability, str(p.known).lower(), p.familiarity) for p in found]
    if arguments.format == "json":
        entries = [
            vars(p) | {"top": [{"label": name, "probability": x} for name, x in p.top]}
            for p in found
        ]
        print(json.dumps(entries, indent=1))
    elif arguments.format == "csv":
        print_csv(header, rows)
    elif found:
        others = [", ".join(f"{name} ({x:.2f})" for name, x in p.top[1:3]) for p in found]
        print(
            tables.as_text(
                (*header, "next"), [(*row, x) for row, x in zip(rows, others, strict=True)]
            )
        )
    return 1 if problems else 0


def evaluate(arguments: Namespace) -> None:
    result = erdfr.evaluate(opened(arguments), labelled(arguments))
    if skipped := result.skipped_classes:
        print(
            printable(f"Skipped, as the model lacks them: {first_few(skipped)}."), file=sys.stderr
        )
    table = ("class", "accuracy"), list(result.per_class.items())
    if arguments.format == "json":
        print(json.dumps(dataclasses.asdict(result), indent=1))
    elif arguments.format == "csv":
        print_csv(*table)
    else:
        print(tables.as_text(*table))
        if result.confusions:
            print(f"\n{tables.as_text(('class', 'taken for', 'photos'), result.confusions[:10])}\n")
        print(f"Accuracy: {result.accuracy:.2f}% of {result.photos} photos")
        if result.harmonic_mean is not None:
            base, novel = result.base_accuracy, result.novel_accuracy
            print(f"First classes: {base:.2f}%. Classes learned later: {novel:.2f}%.")


def info(arguments: Namespace) -> None:
    facts = erdfr.info(model := opened(arguments))
    if arguments.format == "json":
        print(json.dumps(facts, indent=1))
        return
    print(f"{tables.as_text(('class', 'photos'), list(facts['classes'].items()))}\n")
    steps = [
        (entry.get("time"), entry.get("action"), entry["classes"]) for entry in facts["history"]
    ]
    print(f"{tables.as_text(('time', 'action', 'classes'), steps)}\n")
    print(printable(f"Backbone: {facts['backbone']}. Method: {facts['method']}."))
    print(f"Preprocessing: {model.learner.network.preprocessing.in_words()}.")


def forget(arguments: Namespace) -> None:
    with saving(arguments, arguments.model) as save:
        save(erdfr.forget(opened(arguments), arguments.names))
    print(
        "Their names, rows and means are gone. What they added to the shared covariance stays, and "
        "so does whatever a trained backbone learned from them."
    )


def rename(arguments: Namespace) -> None:
    with saving(arguments, arguments.model) as save:
        save(erdfr.rename(opened(arguments), arguments.old, arguments.new))


def merge(arguments: Namespace) -> None:
    with saving(arguments, *arguments.models) as save:
        save(erdfr.merge(opened(arguments, folder) for folder in arguments.models))


def export(arguments: Namespace) -> None:
    erdfr.export(opened(arguments), arguments.output, overwrite=arguments.overwrite)
    print(f"Wrote {arguments.output}.")


COMMANDS: dict[str, Callable[[Namespace], int | None]] = {
    "import": import_classifier,
    **{
        x.__name__: x
        for x in (train, learn, predict, evaluate, info, forget, rename, merge, export)
    },
}
