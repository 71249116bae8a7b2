"""From a spreadsheet through SFT and RL to a comparison: `python -m apps.orders.main [--distill]`."""

import argparse
import shlex
from pathlib import Path

from forge import cli

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def forge(command: str, config: str, *arguments: str) -> None:
    words = [command, "--config", str(Path(__file__).with_name(config)), *arguments]
    print(f"\n$ forge {shlex.join(words)}", flush=True)
    if status := cli.main(words):
        raise SystemExit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--distill", action="store_true", help="then distil the result into the base model")
    distill = parser.parse_args().distill
    forge("run", "sft.yaml")
    forge("run", "rl.yaml")
    forge("eval", "rl.yaml", "outputs/orders/sft", BASE, "outputs/orders/rl")  # each against the SFT run
    if distill:
        forge("run", "sft.yaml", "steps=12", "output_dir=outputs/orders/warm")
        forge("run", "distill.yaml")
        forge("eval", "rl.yaml", "outputs/orders/warm", "outputs/orders/distilled")


if __name__ == "__main__":
    main()
