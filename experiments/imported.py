"""Measures what an imported classifier gains and loses by learning classes, with no old photo.

python experiments/imported.py SOURCE NAMES NEW_SHOTS NEW_TEST OLD_TEST --output=imported.json

NAMES lists the classifier's classes as the folders of OLD_TEST are named.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import erdfr_jax as erdfr
from erdfr_jax.data.folders import class_folders, decoded_classes
from erdfr_jax.metrics import accuracy
from erdfr_jax.system.atomic import write_json
from erdfr_jax.training.embedding import embeddings_of, labels_of


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    imported = erdfr.import_classifier(arguments.source, classes=arguments.names)
    taught = {
        method: erdfr.learn(imported, arguments.new_shots, settings={"method": method})
        for method in ("erdfr", "prototypes")
    }
    names, classifier = taught["erdfr"][0].class_names, imported.state.classifier

    def embedded(folder: Path) -> tuple[np.ndarray, np.ndarray]:
        """Once for all three models, which share their backbone."""
        data = decoded_classes(class_folders(folder), names, classifier.network.preprocessing)
        return embeddings_of(classifier, data.images), data.labels

    def score(model: erdfr.Model, test: tuple[np.ndarray, np.ndarray]) -> float | None:
        return accuracy(labels_of(model.state.classifier.head, test[0]), test[1])

    old, new = embedded(arguments.old_test), embedded(arguments.new_test)
    found = {"source": arguments.source, "old_before": score(imported, old)}
    found |= {"old_photos": len(old[1]), "new_photos": len(new[1])}
    return found | {
        method: {
            "old": score(model, old),
            "new": score(model, new),
            "estimated_loss": effect.old_accuracy_lost,
        }
        for method, (model, effect) in taught.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    for name in ("names", "new_shots", "new_test", "old_test"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    write_json(arguments.output, measure(arguments))
