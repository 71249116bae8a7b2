"""How long a run takes to start, and a killed replica to serve again, against importing torch and a model.

    python benchmarks/startup.py [--rounds 3] [--only start recovery]

Start: from launching the reference run, with no evaluation, until its first step is recorded, less the
time of that step. Recovery: from SIGKILL to the only generator until a request is answered on the weights
that were pushed last. The import runs in a fresh process, whose exit isn't counted. Each figure is a median.
"""

import argparse
import asyncio
import compileall
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time

from common import MODEL, ROOT, RUN_REFERENCE

from forge.controller import ServiceHandle
from forge.controller.provisioner import shutdown
from forge.observability.records import read_metrics

IMPORT = "import os, torch; from transformers import LlamaForCausalLM; os._exit(0)"


def time_import() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", IMPORT], check=True)
    return time.perf_counter() - start


def time_start() -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [*RUN_REFERENCE, f"output_dir={folder}", "eval=null"]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
            while not (steps := read_metrics(folder)):
                if run.poll() is not None:
                    sys.exit(run.communicate()[1])
                time.sleep(0.02)
            seconds = time.perf_counter() - start
            run.kill()
            run.communicate()  # which returns once the run's other processes have ended too
    return seconds - steps[0]["seconds/step"]


async def time_recovery(policy: ServiceHandle) -> float:
    while any(replica["state"] not in ("healthy", "spare") for replica in await policy.status()):
        await asyncio.sleep(0.1)
    [[pid]] = [replica["pids"] for replica in await policy.status() if replica["state"] == "healthy"]
    start = time.perf_counter()
    os.kill(pid, signal.SIGKILL)
    [completion] = await policy.generate.route("Hello", {"max_tokens": 1})
    assert completion.generator_version == 1
    return time.perf_counter() - start


async def time_recoveries(rounds: int) -> dict[str, list[float]]:
    from forge.actors.generator import Generator
    from forge.actors.trainer import RLTrainer

    trainer, seconds = await RLTrainer.as_actor(MODEL), {}
    await trainer.push_weights.call(1)
    for name, spares in (("recovery with a spare", 1), ("recovery without", 0)):
        launch = Generator.options(num_spares=spares, max_restarts=rounds)
        policy = await launch.as_service(engine_args={"model": MODEL})
        await policy.update_weights.fanout(1)
        seconds[name] = [await time_recovery(policy) for _ in range(rounds)]
        await policy.shutdown()
    await shutdown()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=["start", "recovery"], choices=["start", "recovery"])
    args = parser.parse_args()
    compileall.compile_dir(ROOT / "forge", quiet=1)  # as pip has done for torch and transformers
    seconds: dict[str, list[float]] = {}
    for _ in range(args.rounds):
        seconds.setdefault("import", []).append(time_import())
        if "start" in args.only:
            seconds.setdefault("start", []).append(time_start())
    if "recovery" in args.only:
        seconds |= asyncio.run(time_recoveries(args.rounds))
    for name, values in seconds.items():
        median, each = statistics.median(values), ", ".join(f"{value:.2f}" for value in values)
        print(f"{name:22} {median:5.2f} s  {median / statistics.median(seconds['import']):.2f}x  ({each})")


if __name__ == "__main__":
    main()
