"""Log memory use at the points where it peaks. `FORGE_LOGGING_LEVEL=DEBUG` turns this on."""

import logging
import os
import sys

from forge.util.logging import get_logger

logger = get_logger(__name__)


def log_memory(label: str) -> None:
    """Log this process's memory, and its GPU's if it uses one. It never starts CUDA."""
    if not logger.isEnabledFor(logging.DEBUG):
        return
    import psutil

    sizes = {"resident": psutil.Process().memory_info().rss}
    if "torch" in sys.modules:  # a program without it has no GPU memory, and should not wait for the import
        from forge.util.device import gpu_memory

        sizes |= {f"GPU {name}": size for name, size in gpu_memory().items()}
    amounts = ", ".join(f"{name} {size / 2**30:.2f} GiB" for name, size in sizes.items())
    logger.debug(f"Memory of process {os.getpid()}, {label}: {amounts}")
