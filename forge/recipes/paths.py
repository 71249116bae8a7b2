"""Overrides that make a config's paths right, wherever it lies and whatever the working directory."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forge.recipes.config import RunConfig

_DATA_KEYS = [("dataset", "path"), ("eval", "path")]


def files_beside(folder: Path, node: Any, keys: tuple[Any, ...] = ()) -> Iterator[str]:
    """Give their full paths to the data and the code that a config names, if they are in `folder`."""
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from files_beside(folder, child, (*keys, key))
        return
    names_a_file = isinstance(node, str) and (".py:" in node or keys in _DATA_KEYS)
    if names_a_file and os.path.exists(folder / (node.rpartition(":")[0] or node)):
        yield f"{'.'.join(map(str, keys))}={_quoted(folder / node)}"


def relinked(saved: "RunConfig", folder: Path) -> Iterator[str]:
    """A run's own config is resolved. Let it follow its folder, and a new `model`."""
    yield f"output_dir={_quoted(folder)}"
    if Path(saved.trainer.checkpoint.folder) == Path(saved.output_dir, "checkpoints"):
        yield "trainer.checkpoint.folder=${output_dir}/checkpoints"
    if saved.trainer.model == saved.model:
        yield "trainer.model=${model}"
    if saved.policy.engine_args.model == saved.model:
        yield "policy.engine_args.model=${model}"


def _quoted(path: Path) -> str:
    return "'" + str(path).replace("'", "''") + "'"
