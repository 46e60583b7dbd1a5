"""A run's folder: who may write to it, and which settings and data it belongs to."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from erdfr_jax.atomic import remove_leftovers, write_json
from erdfr_jax.config import OPERATIONAL, Config
from erdfr_jax.errors import UserError, first_few, one_line
from erdfr_jax.settings import as_text, flatten, is_among, updated

FORMAT = 1
OUTPUTS = ("checkpoints", "base", "model", "results.json", "details.npz", "tensorboard")
# Every setting that some stored runs lack, with the value that says what those runs did.
BEFORE_THEY_EXISTED = {"generator.anchor": False, "incremental.mirror": False}


def deciding_settings(config: Config) -> dict[str, Any]:
    """The settings that results depend on."""
    return {k: v for k, v in flatten(config).items() if not is_among(k, OPERATIONAL)}


@dataclass(frozen=True)
class Workdir:
    root: Path

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock however the process ends."""
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.root / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise UserError(
                f"Another run is using {self.root}. Wait for it, or choose another --workdir."
            ) from error
        with held:
            remove_leftovers(self.root)
            yield

    def record(self) -> dict[str, Any] | None:
        """The settings and data of the run saved here, or None if nothing is saved."""
        path = self.root / "run.json"
        present = [name for name in OUTPUTS if (self.root / name).exists()]
        if not path.exists():
            if present:
                raise UserError(
                    f"{self.root} has a {present[0]} that no run made. Choose another --workdir."
                )
            return None
        try:
            record = json.loads(path.read_bytes())
            if record["format"] > FORMAT:
                raise UserError(f"{self.root} has format {record['format']}. Upgrade erdfr-jax.")
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged ({one_line(error)}).") from error
        saved = any((self.root / "checkpoints").glob("[0-9]*")) or "results.json" in present
        return record if saved else None

    def settled(self, config: Config) -> Config:
        """The settings to go on with. Refuses ones that differ from those of the run saved here."""
        if not (record := self.record()):
            return config
        unknown = {k: v for k, v in BEFORE_THEY_EXISTED.items() if k not in record["settings"]}
        config, before = updated(config, unknown), {"quick": False} | unknown | record["settings"]
        changed = [
            f"--{name}={as_text(before[name])}, not {as_text(value)}"
            for name, value in deciding_settings(config).items()
            # The weights may have moved: `claim` compares their contents.
            if before[name] != value and not (name == "base_weights" and value and before[name])
        ]
        if changed:
            raise self.refusal(first_few(changed, 3))
        return config

    def has_complete_results(self) -> bool:
        try:
            return json.loads((self.root / "results.json").read_bytes())["complete"]
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def claim(self, config: Config, inputs: Mapping[str, int], write: bool) -> None:
        """Ties the folder to these settings and to the checksums of the run's `inputs`."""
        if record := self.record():
            if changed := [name for name in inputs if record["inputs"][name] != inputs[name]]:
                raise self.refusal(f"other {' and '.join(changed)}")
        elif write:
            record = {"format": FORMAT, "settings": deciding_settings(config), "inputs": inputs}
            write_json(self.root / "run.json", record)

    def refusal(self, difference: str) -> UserError:
        return UserError(
            f"{self.root} holds a run with {difference}. Choose another --workdir, or delete it."
        )
