"""Writes a model folder. Whenever the process dies, the old or the new model is in place."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from erdfr_jax.errors import UserError
from erdfr_jax.system.atomic import SCRATCH, sync
from erdfr_jax.system.paths import PathLike, local_path

DESCRIPTION = "model.json"
WEIGHTS = "weights.safetensors"
# While a model is replaced, its next weights wait here. Replacing the description is the switch.
NEXT_WEIGHTS = ".next-weights.safetensors"
# A description, and a function that writes the weights to a path.
Writer = Callable[[bytes, Callable[[Path], None]], None]


def is_our_model(folder: Path) -> bool:
    try:
        return {"format", "class_names", "checksum"} <= set(
            json.loads((folder / DESCRIPTION).read_bytes())
        )
    except (OSError, ValueError, TypeError, RecursionError):
        return False


def check_output(folder: Path, overwrite: bool) -> None:
    """Refuses to write a model where something would be lost, or where it cannot be written."""
    held = {path.name for path in folder.iterdir()} - {".DS_Store"} if folder.is_dir() else None
    if folder.exists() and (held is None or not held <= {DESCRIPTION, WEIGHTS, NEXT_WEIGHTS}):
        raise UserError(f"{folder} exists and holds more than a model. Choose another output.")
    if held and not is_our_model(folder):
        raise UserError(
            f"{folder} holds files that are not a model of ours. Choose another output."
        )
    if held and not overwrite:
        raise UserError(f"{folder} exists. Choose another output, or add --overwrite.")
    parent = next(path for path in folder.parents if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UserError(f"Cannot write {folder}: {parent} is not a writable folder.")


def replace_model(draft: Path, target: Path) -> None:
    """Inside the old folder, which so keeps its permissions."""
    if (target / NEXT_WEIGHTS).exists():
        # A killed save got this far. Its weights are the model's if it also made the switch.
        checksum = json.loads((target / DESCRIPTION).read_bytes())["checksum"]
        with (target / NEXT_WEIGHTS).open("rb") as file:
            if f'"checksum":"{checksum}"'.encode() in file.read(256):
                (target / NEXT_WEIGHTS).replace(target / WEIGHTS)
    for name in (DESCRIPTION, WEIGHTS):
        if (target / name).exists():
            shutil.copymode(target / name, draft / name)
    (draft / WEIGHTS).replace(target / NEXT_WEIGHTS)
    (draft / DESCRIPTION).replace(target / DESCRIPTION)
    (target / NEXT_WEIGHTS).replace(target / WEIGHTS)


@contextmanager
def claimed(folder: PathLike, overwrite: bool) -> Iterator[Writer]:
    """Keeps every other process from writing this model, and yields the function that writes it."""
    target = local_path(folder).resolve()
    check_output(target, overwrite)
    scratch = target.with_name(f"{SCRATCH}{target.name[:200]}")
    scratch.parent.mkdir(parents=True, exist_ok=True)
    scratch.mkdir(0o700, exist_ok=True)
    try:
        lock = FileLock(scratch / "lock").acquire(timeout=0)
    except (Timeout, FileNotFoundError) as error:
        raise UserError(f"Another command is writing {folder}. Choose another output.") from error

    def write(description: bytes, write_weights: Callable[[Path], None]) -> None:
        check_output(target, overwrite)
        shutil.rmtree(draft := scratch / "new", ignore_errors=True)
        draft.mkdir()
        (draft / DESCRIPTION).write_bytes(description)
        write_weights(draft / WEIGHTS)
        shutil.copymode(draft / DESCRIPTION, draft / WEIGHTS)
        sync(draft)
        if (target / DESCRIPTION).exists():
            return replace_model(draft, target)
        if target.exists():
            shutil.copymode(target, draft)
            shutil.rmtree(target)
        draft.rename(target)
        return None

    with lock:
        try:
            yield write
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
