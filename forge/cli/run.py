"""Train, or resume training. With no config, it runs the quickstart."""

import argparse
import contextlib
import gc

from forge.cli.signals import run_until_signalled
from forge.util.imports import without_gc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file; by default, the quickstart's")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as trainer.optimizer.lr=1e-5")


def run(args: argparse.Namespace) -> None:
    from forge.actors._preload import model_fork_server
    from forge.recipes.config import read_config

    config = read_config(args.config, args.overrides)
    with contextlib.ExitStack() as stack:
        for name in ("policy", "trainer"):
            if server := stack.enter_context(model_fork_server(config.meshes[name])):
                server.start()  # it imports for the ranks while this process imports for itself
        with without_gc():
            from forge.harness.run import run as train  # imports torch, which a bad config shouldn't wait for

            gc.freeze()

        run_until_signalled(train(config))
