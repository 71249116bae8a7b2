"""A private one-node Ray cluster, for a driver that has none to join.

A process in a session of its own holds it, so a signal to the driver's group doesn't reach Ray. That process
takes the cluster and its files down when its standard input closes, however the driver ends.
"""

import contextlib
import os
import secrets
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from forge.errors import ConfigError
from forge.runtime.base import visible_gpus
from forge.util.signals import block_stop_signals

_STOP_SECONDS = 30


class RayHead:
    def __init__(self) -> None:
        self.restored_env = {"HOME": str(Path.home())}
        """What actors need in order to undo the cluster's own environment."""
        self._process: subprocess.Popen[str] | None = None

    def start(self) -> str:
        """Start the cluster, and return its address."""
        # Ray reads its token once, so every cluster that this process starts has the same.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        pipe, command = subprocess.PIPE, [sys.executable, "-m", __name__]
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
        assert self._process.stdout
        if address := self._process.stdout.readline().strip():  # Ray has deadlines of its own
            return address
        raise ConfigError("Ray didn't start; its error is above. To join a running cluster, set RAY_ADDRESS.")

    def stop(self) -> None:
        if self._process:
            self._process.communicate(timeout=_STOP_SECONDS)


def offline_env(folder: Path) -> dict[str, str]:
    """The environment for a Ray node that calls nobody and keeps its files in `folder`."""
    # Even with usage statistics off, Ray asks the clouds' metadata addresses which one it runs on,
    # unless it finds a cluster file in its home folder.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_TMPDIR": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
    }


def _run_cluster() -> None:
    """Start the cluster, print its address, and keep it until standard input closes."""
    block_stop_signals()
    parent = os.environ.get("RAY_TMPDIR", "/tmp")  # under a long TMPDIR, Ray's socket paths wouldn't fit
    os.makedirs(parent, exist_ok=True)
    folder = tempfile.mkdtemp(prefix="forge-", dir=parent)
    try:
        os.environ.update(offline_env(Path(folder)))
        answer, sys.stdout = sys.stdout, sys.stderr
        import ray

        gpus = len(visible_gpus())
        cluster = ray.init(
            "local", num_gpus=gpus, include_dashboard=False, log_to_driver=False, logging_level="warning"
        )
        print(cluster.address_info["gcs_address"], file=answer, flush=True)
        sys.stdin.read()
    finally:
        # Ray's own shutdown would wait on SIGTERMs that are blocked. The files go before the processes do,
        # because Ray ends this process as soon as it has lost them.
        _signal_descendants(signal.SIGSTOP)
        shutil.rmtree(folder, ignore_errors=True)
        _signal_descendants(signal.SIGKILL)
    os._exit(0)


def _signal_descendants(number: signal.Signals) -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


if __name__ == "__main__":
    _run_cluster()
