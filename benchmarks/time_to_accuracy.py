"""Seconds from launch until an evaluation reaches 0.7, and the last evaluation, for each of five seeds.

    python benchmarks/time_to_accuracy.py [--checkout DIR] [--stop] [-- ARGUMENTS OF forge run]

By default this is the quickstart, evaluated every 5 steps. `--checkout` runs another version's source in this
environment. A run that never gets there counts with its whole time, so the mean is then a lower bound.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

from common import ROOT

from forge.observability.records import read_metrics

TARGET = 0.7


def train(checkout: str, words: list[str], stop: bool) -> tuple[float, list[dict]]:
    """Return the seconds to the target, and the run's evaluations."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "forge", "run", *words, f"output_dir={folder}"]
        environment, start = os.environ | {"PYTHONPATH": checkout}, time.time()

        def evaluations() -> list[dict]:
            return [line for line in read_metrics(folder) if "eval/reward" in line]

        def reached() -> list[float]:
            return [line["time"] - start for line in evaluations() if line["eval/reward"] >= TARGET]

        with subprocess.Popen(command, cwd=checkout, env=environment, stdout=log, stderr=log) as run:
            while run.poll() is None:
                if stop and reached():
                    run.terminate()
                    break
                time.sleep(0.5)
            else:
                if run.returncode:
                    log.seek(0)
                    sys.exit(log.read())
        return min(reached(), default=time.time() - start), evaluations()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--checkout", metavar="DIR", type=os.path.abspath, default=str(ROOT))
    parser.add_argument("--stop", action="store_true", help="end each run once it has reached the target")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("words", nargs="*", default=["eval.every=5"], help="for forge run")
    args = parser.parse_args()
    times, lasts = [], []
    for seed in args.seeds:
        seconds, evaluations = train(args.checkout, [*args.words, f"seed={seed}"], args.stop)
        scores = [line["eval/reward"] for line in evaluations]
        times.append(seconds)
        lasts.append(scores[-1])
        outcome = "reached" if max(scores) >= TARGET else "missed"
        curve = " ".join(f"{score:.3f}" for score in scores)
        print(f"seed {seed}: {outcome} {TARGET} in {seconds:.0f} s; evaluations {curve}", flush=True)
    print(f"mean: {statistics.mean(times):.0f} s; last evaluation {statistics.mean(lasts):.3f}")


if __name__ == "__main__":
    main()
