"""Forge's loggers. `FORGE_LOGGING_LEVEL` sets their level in every process."""

import logging
import os
import sys

from forge.errors import ConfigError


class _Stderr(logging.Handler):
    """Writes to the present `sys.stderr`, because a progress bar or a notebook replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        try:
            print(label + self.format(record), file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


def get_logger(name: str) -> logging.Logger:
    root = logging.getLogger("forge")
    if not root.handlers:
        level = os.environ.get("FORGE_LOGGING_LEVEL", "").upper() or "INFO"
        if level not in logging.getLevelNamesMapping():
            raise ConfigError(f"FORGE_LOGGING_LEVEL is {level!r}. Use DEBUG, INFO, WARNING or ERROR.")
        root.setLevel(level)
        root.addHandler(_Stderr())
        root.propagate = False  # libraries add handlers to the root logger, which would repeat each line
    return logging.getLogger(name)
