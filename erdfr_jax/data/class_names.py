"""A classifier's class names, from the files and tables that people keep them in."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from erdfr_jax.data.inputs import class_name
from erdfr_jax.errors import UserError, one_line
from erdfr_jax.system.text import numbered_lines

NUMBERED = re.compile(r"""["']?(\d+)["']?(?:\s*[:,;]\s*|[.)]?\s+)(.+)""")


def by_number(pairs: Sequence[tuple[object, object]], source: object) -> list[str]:
    """Names in the order of their numbers, which count from 0 or from 1."""
    numbers = [int(str(number)) if str(number).isdecimal() else -1 for number, _ in pairs]
    if sorted(numbers) not in (list(range(len(pairs))), list(range(1, len(pairs) + 1))):
        raise UserError(f"The class numbers in {source} must count from 0 or 1, each once.")
    return [str(name) for _, (_, name) in sorted(zip(numbers, pairs, strict=True))]


def from_table(table: object, source: object) -> list[str]:
    """A list of names, or a dict of numbers to names or of names to numbers."""
    if isinstance(table, Mapping):
        if all(type(value) is int for value in table.values()):
            return by_number([(number, name) for name, number in table.items()], source)
        return by_number([(k, x[-1] if type(x) is list else x) for k, x in table.items()], source)
    if isinstance(table, str) or not hasattr(table, "__iter__"):
        raise UserError(f"{source} must hold a list of class names.")
    return list(map(str, table))


def unquoted(text: str) -> str:
    """As a spreadsheet saves one column: with empty cells after it, and quotes if need be."""
    text = text.strip(",;\t ")
    quoted = re.fullmatch(r"""(["'])(.*)\1""", text)
    return quoted[2].replace('""', '"').strip() if quoted else text


def read_names(path: Path) -> list[str]:
    if path.suffix.lower() == ".json":
        try:
            table = json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path} is not JSON ({one_line(error)}).") from error
        return from_table(table.get("id2label", table) if type(table) is dict else table, path)
    lines = [line.strip(",;\t ") for _, line in numbered_lines(path) if unquoted(line)]
    pairs = [(m[1], unquoted(m[2])) for m in map(NUMBERED.fullmatch, lines) if m]
    # "1 euro" and "2 euro" are names, and so are "5 cents" and "10 cents".
    is_numbered = len(pairs) == len(lines) > 0 and all(int(n) <= len(lines) for n, _ in pairs)
    if is_numbered and (len({name for _, name in pairs}) == len(pairs) or ("0" in dict(pairs))):
        return by_number(pairs, path)
    return list(map(unquoted, lines))


def distinct(names: Sequence[str]) -> tuple[str, ...]:
    """ImageNet has two classes called crane. A repeated name gets its row number."""
    seen: dict[str, None] = {}
    for row, name in enumerate(map(class_name, names)):
        while name in seen:
            name = f"{name} ({row})"
        seen[name] = None
    return tuple(seen)
