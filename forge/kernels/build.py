"""Compile a C file of this package for this processor, and call its functions on tensors."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from forge.util.logging import get_logger

_FOLDER = Path(__file__).parent
_FLAGS = ["-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-Wno-psabi", "-shared", "-fPIC"]


def is_plain(*tensors: Tensor) -> bool:
    """Whether kernels can take these: ordinary CPU tensors, all bf16 or all fp32, that nothing is tracing."""
    dtype = tensors[0].dtype
    for x in tensors:
        if type(x) not in (Tensor, torch.nn.Parameter) or not x.is_cpu or x.dtype != dtype:
            return False
    return dtype in (torch.bfloat16, torch.float32) and not (
        torch.compiler.is_compiling() or is_in_torch_dispatch_mode()
    )


def library(name: str, dtype: torch.dtype, **constants: int) -> ctypes.CDLL | None:
    """The functions of `name`.c for values of `dtype`, or None if it can't be compiled here."""
    return _library(os.environ.get("CC") or "cc", name, BF16=int(dtype == torch.bfloat16), **constants)


def call(kernel: Any, *arguments: Any) -> None:
    """Call a kernel on ints, floats, None and tensors, which must be laid out as it reads them."""
    if not kernel.argtypes:
        kernel.argtypes = [ctypes.c_double if isinstance(a, float) else ctypes.c_void_p for a in arguments]
    kernel(*[a if a is None or type(a) in (int, float) else a.data_ptr() for a in arguments])


@functools.cache
def _library(compiler: str, name: str, **constants: int) -> ctypes.CDLL | None:
    source = _FOLDER / f"{name}.c"
    program, *options = shlex.split(compiler)
    command = [program, *_FLAGS, *options, *(f"-D{key}={value}" for key, value in constants.items())]
    # The processor is part of the name: machines of a cluster may share a home folder.
    texts = [file.read_text() for file in (source, _FOLDER / "vectors.h")]
    fingerprint = repr((command, texts, sorted(torch.cpu.get_capabilities().items())))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "forge")
    path = folder / f"{name}-{hashlib.sha256(fingerprint.encode()).hexdigest()[:16]}.so"
    try:
        if not path.exists():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                built = Path(scratch, path.name)
                subprocess.run(
                    [*command, source, "-o", built, "-lm"], check=True, capture_output=True, timeout=120
                )
                built.replace(path)
        return ctypes.CDLL(str(path))
    except (OSError, subprocess.SubprocessError) as error:
        _suggest_a_compiler()
        get_logger(__name__).debug("%s %s", error, getattr(error, "stderr", ""))
        return None


@functools.cache
def _suggest_a_compiler() -> None:
    get_logger(__name__).info("Computing with plain torch; a C compiler with OpenMP makes it faster.")
