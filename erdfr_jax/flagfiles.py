"""Turns flags, typed or in flagfiles, into a checked `Config`. The last value of a flag wins."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from erdfr_jax import settings
from erdfr_jax.config import Config, check_combination, quick_budgets
from erdfr_jax.errors import UserError
from erdfr_jax.paths import local_path
from erdfr_jax.text import line_error, numbered_lines

PRESETS = Path(__file__).parent / "presets"
FIELDS = {name: field for name, field, _ in settings.walk(Config())}
PATH_FLAGS = ("data_dir", "download_dir", "workdir", "base_weights", "pretrained", "flagfile")


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.flags"))


def as_path(text: str) -> str:
    if os.name != "nt" and re.match(r"[A-Za-z]:[\\/]|\\\\", text):
        raise UserError(f"{text} is a Windows path. Give a path of this machine.")
    local_path(text)
    return os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111 (hub names must stay text)


def find_flagfile(name: str, reading: Sequence[Path]) -> Path:
    """Looks beside the including file, in the working directory, and among the presets.

    Files being read are passed over, so your own cub200.flags can include the preset.
    """
    folders = [*(path.parent for path in reading[-1:]), Path(), PRESETS]
    candidates = [*(folder / name for folder in folders), PRESETS / f"{name}.flags"]
    found = [path for path in candidates if path.is_file()]
    for path in found:
        if not any(path.samefile(other) for other in reading):
            return path
    if found:
        raise UserError(f"{name} includes itself.")
    raise UserError(f"There is no flagfile {name}. The presets are {', '.join(preset_names())}.")


def words_of(line: str) -> Iterator[str]:
    """A line split as a shell would, except that backslashes are kept and # may be in a word."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    try:
        while (rest := line[lexer.instream.tell() :].strip()) and rest != "\\":  # type: ignore[attr-defined]
            if rest.startswith(("#", "//")):
                return
            word = next(lexer)
            if re.search("[\u201c\u201d\u2018\u2019]", word[-1:]):
                raise UserError("use straight quotes, not curly ones.")
            yield word
    except ValueError as error:
        raise UserError("a quote is not closed.") from error


def named_texts(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """(name, text) of `--name=text`, `--name text`, and for switches `--name` and `--noname`."""
    switches = {name for name, field in FIELDS.items() if settings.kind_of(field)[0] is bool}
    waiting = list(reversed(words))
    while waiting:
        word = waiting.pop()
        if not word.startswith("--"):
            raise UserError(f"{word!r} is not a flag. Write --name=value, and quote any spaces.")
        name, equals, text = word[2:].partition("=")
        has_value = bool(waiting) and not waiting[-1].startswith("--")
        if not equals and name[2:] in switches and name.startswith("no"):
            name, text = name[2:], "false"
        elif not equals:
            text = waiting.pop() if has_value else "true" if name in switches else ""
        if name not in FIELDS and name != "flagfile":
            raise settings.unknown_flag(name, FIELDS | {"flagfile": None})
        if not text:
            raise UserError(f"--{name} needs a value: --{name}=VALUE.")
        yield name, as_path(text) if name in PATH_FLAGS else text


class Preset(NamedTuple):
    """A value from one of our presets, as against one that the user gave."""

    value: Any


def read_flags(words: Sequence[str], reading: Sequence[Path] = ()) -> dict[str, Any]:
    """The values that `words` set. Under "preset" is the last flagfile that names a dataset."""
    values: dict[str, Any] = {}
    for name, text in named_texts(words):
        if name == "flagfile":
            found = read_flagfile(find_flagfile(text, reading), reading)
            values |= found | ({"preset": Path(text).stem} if "dataset" in found else {})
        else:
            values[name] = settings.parse(name, FIELDS[name], text)
    return values


def read_flagfile(path: Path, reading: Sequence[Path] = ()) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for number, line in numbered_lines(path):
        try:
            values |= read_flags(list(words_of(line)), [*reading, path])
        except UserError as error:
            raise line_error(path, number, error) from error
    if path.parent != PRESETS:
        return values
    return {k: v if k == "preset" or type(v) is Preset else Preset(v) for k, v in values.items()}


def plain(values: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v.value if type(v) is Preset else v for k, v in values.items() if k != "preset"}


def given_flags(values: Mapping[str, Any]) -> set[str]:
    return {
        name for name, value in values.items() if name != "preset" and type(value) is not Preset
    }


def config_from(values: Mapping[str, Any], preset: str | None = None) -> tuple[Config, str]:
    """The settings and their preset's name. Where there is none, the dataset's preset applies."""
    if preset or "preset" not in values:
        dataset = plain(values).get("dataset", "digits")
        preset = preset or (dataset if dataset in preset_names() else "folder")
        values = {**read_flagfile(PRESETS / f"{preset}.flags"), **values, "preset": preset}
    config = settings.updated(Config(), plain(values))
    if config.quick:
        usual, given = settings.flatten(config), given_flags(values)
        budgets = quick_budgets(config).items()
        config = settings.updated(
            config, {k: min(v, usual[k]) for k, v in budgets if k not in given}
        )
    check_combination(config)
    return config, values["preset"]


def photo_config(values: Mapping[str, Any], flags: tuple[str, ...]) -> Config:
    """The settings of `train` or `learn`: the `folder` preset, and those of `flags` in `values`."""
    for name in values:
        if name in FIELDS and not settings.is_among(name, flags):
            raise UserError(f"--{name} does not apply to this command. See its --help.")
    if values.get("method") == "real_replay":
        raise UserError("--method=real_replay needs the old images, so only `erdfr run` has it.")
    return config_from(values, "folder")[0]
