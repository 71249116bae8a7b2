"""SFT and DPO beside TRL's trainers, on conversations of mixed length: first their losses, then their speed.

    python benchmarks/supervised.py [--only losses|speed] [--recipe sft|dpo]

The losses are compared step for step in fp32, with TRL unpacked, and the command fails if they part. The
speed is that of the second pass over the rows, in the dtype that Forge picks, with TRL's packing on for SFT.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import MODEL, ROOT, dtype_name, peer_python, quickstart_rows

from forge.observability.records import read_metrics

LR = 1e-5
TOLERANCE = 2e-3


def make_rows(recipe: str, count: int, longest: int) -> list[dict]:
    """Drills of 1 to `longest` sums. A conversation has up to three; a rejected reply has some wrong."""
    rng, sums = random.Random(0), quickstart_rows()

    def drill() -> tuple[str, str, str]:
        chosen = rng.sample(sums, round(longest ** rng.random()))
        right, wrong = (
            "\n".join(f"{row['prompt']} It is {int(row['answer']) + error}." for row in chosen)
            for error in (0, 1)
        )
        return "\n".join(row["prompt"] for row in chosen), right, "Hmm. " + wrong

    def conversation() -> dict:
        turns = [text for _ in range(rng.randint(1, 3)) for text in drill()[:2]]
        return {
            "messages": [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]
        }

    def pair() -> dict:
        return dict(zip(("prompt", "chosen", "rejected"), drill(), strict=True))

    return [conversation() if recipe == "sft" else pair() for _ in range(count)]


def run_both(recipe: str, rows: list[dict], size: int, dtype: str, timed: bool) -> list[list[dict]]:
    """Forge's steps and TRL's."""
    per_pass = len(rows) // size
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = {"recipe": recipe, "model": MODEL, "output_dir": f"{folder}/forge", "prompts_per_step": size}
        # One more, so that the reference model works ahead during every step that is timed.
        config |= {"steps": 2 * per_pass + 1 if timed else per_pass, "dataset": {"path": "rows.jsonl"}}
        config["trainer"] = {"dtype": dtype, "optimizer": {"lr": LR}, "checkpoint": {"enable": False}}
        (folder / "config.yaml").write_text(json.dumps(config))
        order = np.random.RandomState([0, 0]).permutation(len(rows))  # Forge's, with seed 0
        work = {"recipe": recipe, "model": MODEL, "output_dir": f"{folder}/trl", "size": size, "lr": LR}
        work |= {"rows": [rows[i] for i in order], "bf16": dtype == "bfloat16", "timed": timed}
        for command in (
            [sys.executable, "-m", "forge", "run", "--config", str(folder / "config.yaml")],
            [peer_python("trl"), str(ROOT / "benchmarks/peers/trl_supervised.py")],
        ):
            done = subprocess.run(command, input=json.dumps(work), capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stdout + done.stderr)
        return [read_metrics(folder / "forge")[: 2 * per_pass], read_metrics(folder / "trl")]


def compare_losses(recipe: str) -> None:
    ours, theirs = run_both(recipe, make_rows(recipe, 12, longest=3), 2, "float32", timed=False)
    for key in ("loss", "grad_norm"):
        a, b = (np.array([line[key] for line in lines]) for lines in (ours, theirs))
        worst = np.abs(a / b - 1).max()
        print(f"{recipe} {key}: Forge {a.round(4)}, TRL {b.round(4)}; they differ by at most {worst:.1e}")
        if not worst < TOLERANCE:
            sys.exit(f"{recipe} doesn't follow TRL.")


def compare_speed(recipe: str) -> None:
    count, size = (24, 8) if recipe == "sft" else (12, 4)
    runs = run_both(recipe, make_rows(recipe, count, longest=12), size, dtype_name(), timed=True)
    ours, theirs = (sum(line["seconds/step"] for line in lines[len(lines) // 2 :]) for lines in runs)
    steps = " and ".join(str(len(lines) // 2) for lines in runs)
    print(f"{recipe}: a pass takes Forge {ours:.1f} s and TRL {theirs:.1f} s, in {steps} steps")
    print(f"{recipe}: Forge is {theirs / ours:.2f}x as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=["losses", "speed"])
    parser.add_argument("--recipe", choices=["sft", "dpo"])
    args = parser.parse_args()
    for name, compare in (("losses", compare_losses), ("speed", compare_speed)):
        for recipe in ("sft", "dpo"):
            if args.only in (None, name) and args.recipe in (None, recipe):
                compare(recipe)


if __name__ == "__main__":
    main()
