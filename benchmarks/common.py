"""What the benchmarks have in common."""

import functools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from forge.recipes.config import QUICKSTART

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMETERS = 134_515_008
RUN_REFERENCE = [sys.executable, "-m", "forge", "run", "--config", str(ROOT / "benchmarks/reference.yaml")]


def peer_python(name: str) -> str:
    python = ROOT / f".venv-{name}/bin/python"
    if not python.exists():
        sys.exit(f"This needs {name} in its own environment. Run: make .venv-{name}/.installed")
    return str(python)


@functools.cache
def dtype_name() -> str:
    """What Forge computes in on this CPU. Peers get the same. Asked elsewhere, to keep torch out of here."""
    probe = "import torch, forge.models.loading as m; print(m.compute_dtype('auto', torch.device('cpu')))"
    return subprocess.check_output([sys.executable, "-c", probe], text=True).strip().removeprefix("torch.")


def quickstart_rows() -> list[dict[str, str]]:
    return [json.loads(line) for line in QUICKSTART.with_name("train.jsonl").read_text().splitlines()]


def chat(row: dict[str, str]) -> list[dict[str, str]]:
    return [{"role": "user", "content": row["prompt"]}]


async def median_seconds(work: Callable[[], Awaitable[object]], rounds: int, warmups: int = 1) -> float:
    seconds = []
    for _ in range(warmups + rounds):
        start = time.perf_counter()
        await work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[warmups:])
