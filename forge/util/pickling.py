"""Pickling for another process, which may be unable to import the user's code."""

import functools
import io
import marshal
import re
import sys
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

_TEST_FILE = re.compile(r"test_\w+|\w+_test|conftest")


def dumps(value: Any) -> bytes:
    """Pickle anything, with the code that another process couldn't import."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type | FunctionType):
            _send_by_value_if_needed(value.__module__)
        return super().reducer_override(value)


@functools.cache
def _send_by_value_if_needed(name: str) -> None:
    """Pickle by value what test files and files loaded by path define, as cloudpickle does `__main__`."""
    module = sys.modules.get(name)
    if module is None or module.__name__ != name or name == "__main__" or not hasattr(module, "__file__"):
        return
    package = name.partition(".")[0]
    importable = any(finder.find_spec(package, None) for finder in sys.meta_path)
    if not importable or _TEST_FILE.fullmatch(name.rpartition(".")[2]):
        cloudpickle.register_pickle_by_value(module)
