"""Frozen dataclasses as checked settings: their fields' names, help, ranges and text forms."""

import ast
import dataclasses
import math
import re
import typing
from collections.abc import Iterator, Mapping
from dataclasses import Field
from typing import Any, Literal, TypeVar

from erdfr_jax.errors import UserError

Settings = TypeVar("Settings")
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def setting(
    default: object,
    help: str,
    low: float = 0,
    high: float = 0,
    choices: tuple = (),
    other: str = "",
) -> Any:
    """A field with its help text, and a number's inclusive range or a name's `choices`.

    `other` describes what else a name may be: anything with a colon or a slash in it.
    """
    facts = {"help": help, "range": (low, high), "choices": choices, "other": other}
    return dataclasses.field(default=default, metadata=facts)


def walk(settings: Any, prefix: str = "") -> Iterator[tuple[str, Field, Any]]:
    """Every leaf's dotted name, field and value."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            yield from walk(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field, value


def flatten(settings: object) -> dict[str, Any]:
    return {name: value for name, _, value in walk(settings)}


def updated(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """A copy with `changes`, keyed by dotted name, each checked against its field."""
    fields = {name: field for name, field, _ in walk(settings)}
    for name, value in changes.items():
        if name not in fields:
            raise unknown_flag(name, fields)
        check(name, fields[name], value)
        settings = replaced(settings, name, value)
    return settings


def replaced(settings: Any, name: str, value: Any) -> Any:
    first, _, rest = name.partition(".")
    inner = replaced(getattr(settings, first), rest, value) if rest else value
    return dataclasses.replace(settings, **{first: inner})


def unknown_flag(name: str, known: Mapping[str, Any]) -> UserError:
    import difflib

    close = [k for k in known if k.endswith(f".{name}")] or difflib.get_close_matches(name, known)
    cure = f"Did you mean --{close[0]}?" if close else "See --help."
    return UserError(f"There is no flag --{name}. {cure}")


def kind_of(field: Field) -> tuple[type, tuple[Any, ...], bool]:
    """A field's plain type, its choices if it has any, and whether it may be None."""
    members = typing.get_args(field.type)
    optional = type(None) in members
    kind: Any = members[0] if optional else field.type
    choices = (
        typing.get_args(kind) if typing.get_origin(kind) is Literal else field.metadata["choices"]
    )
    return (type(choices[0]) if choices else kind), choices, optional


def allowed(field: Field) -> str:
    """What a field takes, in words."""
    kind, choices, optional = kind_of(field)
    if choices:
        words = "one of " + ", ".join(map(str, choices))
    elif kind in (int, float):
        number = "a whole number" if kind is int else "a number"
        words = "{} from {:,} to {:,}".format(number, *field.metadata["range"])
    else:
        words = "true or false" if kind is bool else "text"
    other = "auto" if optional else field.metadata["other"]
    return f"{words}, or {other}" if other else words


def check(name: str, field: Field, value: Any) -> None:
    kind, choices, optional = kind_of(field)
    low, high = field.metadata["range"]
    if value is None:
        good = optional
    elif choices:
        good = value in choices or bool(field.metadata["other"] and re.search("[:/]", str(value)))
    elif kind in (int, float):
        good = type(value) in (int, kind) and math.isfinite(value) and low <= value <= high
    else:
        good = isinstance(value, kind)
    if not good:
        raise UserError(f"--{name} takes {allowed(field)}, not {value!r}.")


def parse(name: str, field: Field, text: str) -> Any:
    """The checked value that `text` stands for."""
    kind, _, optional = kind_of(field)
    value: Any = text
    if optional and text == "auto":
        value = None
    elif kind is bool:
        value = BOOLEANS.get(text.lower(), text)
    elif kind is int and re.fullmatch(r"[+-]?\d[\d_]{0,18}(?<!_)", text):
        value = int(text.replace("_", ""))
    elif kind is float and re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text):
        value = float(text)
    check(name, field, value)
    return value


def like(name: str, default: object, value: object) -> object:
    """A user's own setting. Text is read as a value of the default's type."""
    if not isinstance(value, str) or isinstance(default, str):
        return value
    try:
        found = BOOLEANS[value.lower()] if type(default) is bool else ast.literal_eval(value)
    except (KeyError, ValueError, SyntaxError):
        found = value
    if (
        default is not None
        and type(found) is not type(default)
        and (type(found), type(default)) != (int, float)
    ):
        raise UserError(f"--{name} takes a value like {as_text(default)}, not {value!r}.")
    return found if default is None else type(default)(found)  # type: ignore[call-arg]


def as_text(value: object) -> str:
    return "auto" if value is None else str(value).lower() if type(value) is bool else str(value)


def is_among(name: str, flags: tuple[str, ...]) -> bool:
    """Whether `flags` holds this name or, ending in a dot, its group."""
    return name in flags or name.partition(".")[0] + "." in flags
