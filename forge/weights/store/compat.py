"""Make torchstore 0.1 start on Monarch 0.7, which refuses an actor with both sync and async endpoints."""

import importlib.abc
import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from forge.runtime.monarch_internals import undecorate

_API = "torchstore.api"


def repair_torchstore() -> None:
    """Repair it now if it is imported, or else when it is. Importing it here would take seconds."""
    if _API in sys.modules:
        _repair(sys.modules[_API])
    elif not any(isinstance(finder, _RepairOnImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _RepairOnImport())


def _repair(api: Any) -> None:
    from monarch.actor import endpoint

    replacements = {
        name: endpoint(_as_async(found.function))
        for name, member in inspect.getmembers(api.Controller)
        if (found := undecorate(member)) and not inspect.iscoroutinefunction(found.function)
    }
    if replacements:  # a release without the fault is left alone
        api.Controller = type("Controller", (api.Controller,), replacements)


def _as_async(method: Callable[..., Any]) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    return call


class _RepairOnImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _API:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_repair(module: ModuleType) -> None:
                execute(module)
                _repair(module)

            spec.loader.exec_module = execute_and_repair
        return spec
