"""Measures the photo commands as a practitioner would run them, old photos deleted as it goes.

python experiments/photos.py TRAIN TEST --base_classes=40 --classes=60 --output=flowers.json
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from processes import timed

from erdfr_jax.data.folders import class_folders
from erdfr_jax.system.atomic import write_json

BASE_PHOTOS, WAYS, SHOTS = 20, 5, 5


def copy_classes(classes: dict[str, list[Path]], names: list[str], count: int, root: Path) -> Path:
    for name in names:
        (root / name).mkdir(parents=True)
        for photo in classes[name][:count]:
            shutil.copy(photo, root / name)
    return root


def measure(arguments: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    classes, base = class_folders(arguments.train), arguments.base_classes
    names, one_photo = list(classes)[: arguments.classes], next(iter(classes.values()))[0]
    photos = copy_classes(classes, names[:base], BASE_PHOTOS, scratch / "photos")
    training = timed(
        "train", photos, f"--output={scratch}/base", f"--backbone={arguments.backbone}"
    )
    found: dict[str, Any] = {"backbone": arguments.backbone, "train": training.summary}
    for method in ("erdfr", "prototypes"):
        model, learning = scratch / "base", []
        for first in range(base, len(names), WAYS):
            shutil.rmtree(photos)
            copy_classes(classes, names[first : first + WAYS], SHOTS, photos)
            output = scratch / f"{method}{first}"
            learning.append(
                timed("learn", model, photos, f"--output={output}", f"--method={method}")
            )
            model = output
        scores = json.loads(timed("evaluate", model, arguments.test, "--format=json").output)
        found[method] = {name: x for name, x in scores.items() if not isinstance(x, dict | list)}
        found[method]["learn"] = [step.summary for step in learning]
    timed("predict", model, one_photo)
    return found | {"predict": timed("predict", model, one_photo).summary}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--base_classes", type=int, required=True)
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--backbone", default="dinov2_small")
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_json(arguments.output, measure(arguments, Path(scratch)))
