"""Read a run's config."""

import os
from collections.abc import Sequence
from pathlib import Path

from forge.harness.config import RunConfig
from forge.harness.config_file import read_config_file

__all__ = ["read_config"]

QUICKSTART = Path(__file__).with_name("quickstart") / "config.yaml"


def read_config(path: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()) -> RunConfig:
    """Read a YAML file, by default the quickstart's, and apply `key=value` overrides.

    A file that the YAML names is looked for beside it first, and then in the working directory.
    """
    return read_config_file(Path(path or QUICKSTART).expanduser(), overrides)
