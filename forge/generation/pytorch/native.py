"""`kernels.c` behind the interface of `TorchOps`. It compiles in about a second, once per model shape."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from forge.generation.pytorch.ops import TorchOps
from forge.util.logging import get_logger

_SOURCE = Path(__file__).with_name("kernels.c")
_FLAGS = ["-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-Wno-psabi", "-shared", "-fPIC"]
# Past this many rows, torch's matmul has repaid its repacking of the weights.
_MAX_ROWS = {torch.bfloat16: 48, torch.float32: 384}


def best_ops(
    heads: int, kv_heads: int, channels: int, eps: float, dtype: torch.dtype, device: torch.device
) -> TorchOps:
    """The compiled kernels where they can be built, otherwise plain torch."""
    if device.type == "cpu" and channels % 32 == 0:
        shape = {"HEADS": heads, "KV_HEADS": kv_heads, "CHANNELS": channels, "EPS": f"{eps:e}f"}
        try:
            library = _compile(shape | {"BF16": int(dtype == torch.bfloat16)})
            return NativeOps(heads, kv_heads, channels, eps, library)
        except (OSError, subprocess.SubprocessError) as error:
            get_logger(__name__).info("Sampling with plain torch; a C compiler with OpenMP makes it faster.")
            get_logger(__name__).debug("%s %s", error, getattr(error, "stderr", ""))
    return TorchOps(heads, kv_heads, channels, eps)


def use_native_linear(model: torch.nn.Module, device: torch.device) -> None:
    """Give a model's linear layers the compiled matmul, where there is one. Call it before splitting them."""

    def forward(module: torch.nn.Linear, x: Tensor) -> Tensor:
        weight = module.weight
        if torch.is_grad_enabled() or not (x.dtype == weight.dtype == dtype and weight.is_contiguous()):
            return torch.nn.Linear.forward(module, x)
        rows = ops.linear(x.reshape(-1, x.shape[-1]).contiguous(), weight, module.bias)
        return rows.view(*x.shape[:-1], len(weight))

    dtype = cast(torch.dtype, model.dtype)
    ops = best_ops(1, 1, 32, 0.0, dtype, device)  # the matmul is the same for every shape of attention
    for module in model.modules():
        if isinstance(ops, NativeOps) and type(module) is torch.nn.Linear:
            vars(module)["forward"] = functools.partial(forward, module)


class NativeOps(TorchOps):
    """The operations as compiled kernels. Every tensor must be contiguous, as the decoder's are."""

    def __init__(self, heads: int, kv_heads: int, channels: int, eps: float, library: ctypes.CDLL) -> None:
        super().__init__(heads, kv_heads, channels, eps)
        self._library = library
        self._has_linear = hasattr(library, "linear")

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        (rows, width), outputs = x.shape, weight.shape[0]
        if not self._has_linear or rows > _MAX_ROWS[x.dtype] or width % 32 or outputs % 16:
            return super().linear(x, weight, bias)
        out = x.new_empty(rows, outputs)
        _call(self._library.linear, out, x, weight, rows, outputs, width)
        return out if bias is None else out.add_(bias)

    def add_norm(self, residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        if x.shape[1] % 16:
            return super().add_norm(residual, x, weight)
        out = torch.empty_like(x)
        _call(self._library.add_norm, out, residual, x, weight, *x.shape)
        return out

    def swiglu(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape
        if width % 32:
            return super().swiglu(gate_up)
        out = gate_up.new_empty(rows, width // 2)
        _call(self._library.swiglu, out, gate_up, *out.shape)
        return out

    def rotate_and_store(
        self,
        qkv: Tensor,
        norms: tuple[Tensor, Tensor] | None,
        cos: Tensor,
        sin: Tensor,
        cache: Tensor,
        slots: Tensor,
    ) -> None:
        _call(self._library.rotate_and_store, qkv, *norms or (0, 0), cos, sin, cache, slots, qkv.shape[0])

    def attend(
        self,
        query: Tensor,
        cache: Tensor,
        table: Tensor,
        lengths: Tensor,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out = query.new_empty(len(query), self.heads * self.channels)
        divisor = 1 / scale if scale else self.channels**0.5
        scoring = 0 if sinks is None else sinks.float(), divisor, float(softcap or 0)
        _call(self._library.attend, out, query, query.shape[1], cache, table, lengths, *table.shape, *scoring)
        return out


def _call(kernel: Callable[..., None], *arguments: Tensor | int | float) -> None:
    values = (a.data_ptr() if isinstance(a, Tensor) else a for a in arguments)
    kernel(*[ctypes.c_double(a) if isinstance(a, float) else ctypes.c_int64(a) for a in values])


def _compile(constants: dict[str, object]) -> ctypes.CDLL:
    command = [os.environ.get("CC", "cc"), *_FLAGS, *(f"-D{k}={v}" for k, v in constants.items())]
    # The processor is part of the name: machines of a cluster may share a home folder.
    fingerprint = repr((command, _SOURCE.read_text(), sorted(torch.cpu.get_capabilities().items())))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "forge")
    library = folder / f"kernels-{hashlib.sha256(fingerprint.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch, library.name)
            subprocess.run(
                [*command, _SOURCE, "-o", built, "-lm"], check=True, capture_output=True, timeout=120
            )
            built.replace(library)
    return ctypes.CDLL(str(library))
