"""Offer this machine to drivers that use the `hosts` launcher."""

import argparse
import signal
from importlib.util import find_spec

from forge.errors import ConfigError
from forge.util.signals import block_stop_signals


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--address", required=True, metavar="HOST:PORT", help="the one address to listen on")


def run(args: argparse.Namespace) -> None:
    """Serve one driver after another, until killed."""
    if find_spec("monarch") is None:
        raise ConfigError("A worker needs Monarch. Run `pip install torchmonarch` (Linux only).")
    before = block_stop_signals()  # before Monarch starts its threads
    try:
        from forge.runtime.remote import serve

        serve(args.address)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
