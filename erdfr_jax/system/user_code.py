"""Loads the methods and backbones that users name, and tells when their code has changed."""

import ast
import hashlib
import importlib
import inspect
import re
import sys
import traceback
import types
from pathlib import Path

from erdfr_jax.errors import UserError, one_line
from erdfr_jax.system.paths import local_path


def load_named(spec: str) -> object:
    """The object that FILE.py:NAME or MODULE:NAME stands for."""
    place, _, name = spec.rpartition(":")
    file = local_path(place).resolve() if place.endswith(".py") else None
    if file and not file.is_file():
        raise UserError(f"There is no file {place}.")
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        module = module_of(file) if file else importlib.import_module(place)
    except Exception as error:  # It is the user's code, and can raise anything.
        last = traceback.extract_tb(error.__traceback__)[-1]
        where = f" at line {last.lineno}" if file and last.filename == str(file) else ""
        cause = f"{type(error).__name__}{where}: {one_line(error)}"
        raise UserError(f"Cannot import {place} ({cause}).") from error
    if not hasattr(module, name):
        raise UserError(f"{place} defines no {name}.")
    return getattr(module, name)


def module_of(file: Path) -> types.ModuleType:
    """Each version of a file runs once, under a name that shadows no other module."""
    source = file.read_bytes()
    name = f"user_code_{digest((file, source))}"
    if name not in sys.modules:
        sys.modules[name] = module = types.ModuleType(name)
        module.__file__ = str(file)
        try:
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def digest(value: object) -> str:
    return hashlib.sha256(value if type(value) is bytes else repr(value).encode()).hexdigest()[:24]


def file_of(value: object) -> Path | None:
    """Where the value's class is defined, unless that is a notebook."""
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    return Path(file).resolve() if file and Path(file).is_file() else None


def label_of(value: object) -> str:
    file = file_of(value)
    return f"{file.name if file else '__main__'}:{type(value).__name__}"


def source_files(value: object) -> dict[str, str]:
    """The digests of the value's file and of those that it imports from the user's own folders."""
    found: dict[str, str] = {}
    waiting = [file] if (file := file_of(value)) else []
    while file and waiting:
        if str(path := waiting.pop()) in found:
            continue
        found[str(path)] = digest(path.read_bytes())
        folders = [*path.parents[: type(value).__module__.count(".") + 1], file.parent]
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = getattr(node, "module", None) or ""
                for name in (f"{package}.{alias.name}".strip(".") for alias in node.names):
                    stems = name.replace(".", "/"), package.replace(".", "/") or "."
                    names = [stem + end for stem in stems for end in (".py", "/__init__.py")]
                    own = [] if name.startswith("erdfr_jax") else folders
                    waiting += [f / n for f in own for n in names if (f / n).is_file()]
    return found


def essence(value: object, seen: list[object]) -> object:
    """Plain data that changes when `value` does, or the notebook code that it refers to."""
    if isinstance(value, bool | int | float | str | bytes | None):
        return value
    if any(value is other for other in seen):
        return None
    seen, parts = [*seen, value], list[object]()
    is_own = getattr(value, "__module__", None) == "__main__"
    if isinstance(value, dict | types.MappingProxyType):
        parts = [item for item in value.items() if not re.match(r"_(?!_call__)", str(item[0]))]
    elif isinstance(value, list | tuple):
        parts = list(value)
    elif isinstance(value, types.CodeType):
        parts = [value.co_code, value.co_consts, value.co_names]
    elif is_own and isinstance(value, types.FunctionType):
        inner = inspect.unwrap(value)
        codes = [inner.__code__, *filter(inspect.iscode, inner.__code__.co_consts)]
        parts = [codes[0], inner.__defaults__, inspect.getclosurevars(inner).nonlocals]
        parts += [inner.__globals__.get(name) for code in codes for name in code.co_names]
    elif isinstance(value, type):
        parts = [vars(base) for base in value.__mro__ if base.__module__ == "__main__"]
    elif hasattr(value, "tobytes"):
        parts = [digest(value.tobytes())]
    elif hasattr(value, "__dataclass_fields__") or is_own:
        parts = [type(value), getattr(value, "__dict__", None)]
    return getattr(value, "__name__", None), [essence(part, seen) for part in parts]


def code_digest(value: object) -> str:
    return digest((sorted(source_files(value).values()), essence(value, [])))


def has_changed(files: dict[str, str]) -> bool:
    return any(Path(f).is_file() and digest(Path(f).read_bytes()) != files[f] for f in files)
