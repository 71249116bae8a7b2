"""Write one HTML page with the verdict, findings, curves and samples of some runs."""

import argparse
from pathlib import Path

from forge.util.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's output_dir")
    parser.add_argument("--output", metavar="FILE", help="by default, report.html in the first run's folder")


def run(args: argparse.Namespace) -> None:
    from forge.observability.report.page import write_report

    page = write_report(args.runs, args.output or Path(args.runs[0], "report.html"))
    print(f"Wrote {printable(str(page))}")
