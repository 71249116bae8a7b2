"""Import what users name in a config."""

import gc
import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic.json_schema import SkipJsonSchema

from forge.errors import ConfigError
from forge.util.schema import suggest

Importable = str | SkipJsonSchema[Callable[..., Any]]
"""A setting that names the user's code. From Python it may be the function or class itself."""


def import_object(spec: Importable) -> Any:
    """Load `package.module:name` or `file.py:name`. Anything but text is already loaded."""
    if not isinstance(spec, str):
        return spec
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise ConfigError(f"'{spec}' should look like package.module:name or file.py:name.")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"Importing '{source}' failed with {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise ConfigError(f"'{source}' has no '{name}'. {suggest(name, names)}")
    return getattr(module, name)


def import_path(spec: Importable) -> str:
    """How a config file would name it."""
    if isinstance(spec, str):
        return spec
    target: Any = getattr(spec, "func", spec)  # functools.partial
    named = target if hasattr(target, "__name__") else type(target)
    return f"{named.__module__}:{named.__name__}"


def check_name(name: str, kind: str, built_in: Collection[str]) -> str:
    """For validators of a setting that is either a built-in name or an import path."""
    if ":" not in name and name not in built_in:
        raise ValueError(f"there is no {kind} '{name}'. {suggest(name, built_in)} Your own is file.py:name.")
    return name


@contextmanager
def without_gc() -> Iterator[None]:
    """For importing torch and transformers: the collector takes a quarter of that time, and finds nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _import_module(name: str) -> ModuleType:
    _search_last(os.getcwd())  # a console script, unlike `python -m`, doesn't look there
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    if not path.is_file():
        raise ConfigError(f"There is no file {path}. Paths are relative to the working directory.")
    # Named by content too, so that a notebook sees an edited file afresh.
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        _search_last(str(path.parent))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_last(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
