"""Forge and TRL in turn on the same GRPO run: seconds per step, peak memory and accuracy.

    python benchmarks/grpo_step.py [--steps 20] [--plot FILE]      the reference: 8 x 8 samples of 16 tokens
    python benchmarks/grpo_step.py --gsm8k train.jsonl --steps 3   4 x 8 samples of 256 tokens

A step counts generation, rewards, training and weight sync. Memory is the peak of the summed PSS of all
processes. TRL runs in its own environment, which `make .venv-trl/.installed` builds.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from common import MODEL, PARAMETERS, ROOT, RUN_REFERENCE, dtype_name, peer_python

from forge.observability.records import read_metrics
from forge.recipes.config import QUICKSTART

EARLY_STEPS = slice(1, 6)  # the first warms up, and later ones favour Forge, as answers become alike


@dataclass
class Result:
    started: float
    peak_bytes: int
    lines: list[dict]

    def series(self, key: str) -> list[tuple[float, float]]:
        return [(line["time"] - self.started, line[key]) for line in self.lines if key in line]

    @property
    def step_seconds(self) -> list[float]:
        return [seconds for _, seconds in self.series("seconds/step")]

    def __str__(self) -> str:
        accuracies = " -> ".join(f"{value:.2f}" for _, value in self.series("eval/reward"))
        early, mean = statistics.mean(self.step_seconds[EARLY_STEPS]), statistics.mean(self.step_seconds)
        first, last = self.series("seconds/step")[0][0], self.lines[-1]["time"] - self.started
        return (
            f"{early:.2f} s a step in steps 2 to 6, {mean:.2f} in all; peak {self.peak_bytes / 1e9:.2f} GB; "
            f"first step began at {first - self.step_seconds[0]:.0f} s and ended at {first:.0f} s, "
            f"the last at {last:.0f} s; accuracy {accuracies or 'not measured'}"
        )


def watch(command: list[str], folder: Path) -> Result:
    started, peak = time.time(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in family))
            time.sleep(0.7)  # reading PSS walks the page tables, which takes time from the run
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return Result(started, peak, read_metrics(folder))


def run_forge(work: dict, folder: Path, overrides: list[str]) -> Result:
    settings = {
        "output_dir": folder,
        "steps": work["steps"],
        "prompts_per_step": work["prompts"],
        "dataset.path": work["train"],
        "policy.sampling_params.max_tokens": work["max_tokens"],
        **({"eval.every": work["eval_every"]} if work["eval"] else {"eval": "null"}),
    }
    words = [f"{key}={value}" for key, value in settings.items()]
    return watch([*RUN_REFERENCE, *words, *overrides], folder)


def run_trl(work: dict, folder: Path) -> Result:
    settings = json.dumps(
        work | {"model": MODEL, "output_dir": str(folder), "bf16": dtype_name() == "bfloat16"}
    )
    return watch([peer_python("trl"), str(ROOT / "benchmarks/peers/trl_grpo.py"), settings], folder)


def share_of_limit(forge: Result) -> str:
    """Counts 2 FLOP a weight for each token sampled and 6 for each trained, and nothing for the prompts."""
    from machine import matmul_rate

    sampled, trained = (
        sum(count for _, count in forge.series(f"tokens/{key}")) for key in ("generated", "trained")
    )
    share = (2 * sampled + 6 * trained) * PARAMETERS / matmul_rate() / sum(forge.step_seconds)
    return f"Forge sampled {sampled} tokens and trained on {trained}, at {share:.0%} of the matmul limit."


def plot(results: dict[str, Result], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3), dpi=120, layout="constrained")
    axes = figure.subplots()
    for name, result in results.items():
        axes.plot(*zip(*result.series("eval/reward"), strict=True), marker="o", label=name)
    axes.set(xlabel="seconds since launch", ylabel="evaluation accuracy", xlim=0, ylim=(0, 1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--gsm8k", metavar="FILE", help="GSM8K's training split as JSONL")
    parser.add_argument("--plot", metavar="FILE", help="draw accuracy against time")
    parser.add_argument("--only", choices=["Forge", "TRL"])
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="more settings for Forge")
    args = parser.parse_args()
    train, held_out = (str(QUICKSTART.with_name(f"{name}.jsonl")) for name in ("train", "eval"))
    work = {"train": train, "eval": held_out, "prompts": 8, "max_tokens": 16, "micro_batches": 1}
    if args.gsm8k:  # in one piece, TRL's batch doesn't fit in 24 GB
        work = {"train": args.gsm8k, "eval": None, "prompts": 4, "max_tokens": 256, "micro_batches": 4}
    work |= {"steps": args.steps, "eval_every": 10}

    results = {}
    for name in [args.only] if args.only else ["Forge", "TRL"]:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "run")
            results[name] = (
                run_trl(work, folder) if name == "TRL" else run_forge(work, folder, args.overrides)
            )
        print(f"{name:6}{results[name]}", flush=True)
    if not args.only:
        forge, trl = results.values()
        early, mean = (
            statistics.mean(trl.step_seconds[steps]) / statistics.mean(forge.step_seconds[steps])
            for steps in (EARLY_STEPS, slice(None))
        )
        print(
            f"Forge takes {early:.1f}x TRL's steps per second in steps 2 to 6, and {mean:.1f}x in all, "
            f"in {forge.peak_bytes / trl.peak_bytes:.2f} of its memory."
        )
    if args.only != "TRL":
        print(share_of_limit(results["Forge"]))
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
