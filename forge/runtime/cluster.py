"""The job's runtime, as `DISTRIBUTED_BACKEND` and the launcher choose it."""

import functools
import itertools
import os
import re
import shlex
import threading
from importlib.util import find_spec

from forge.errors import ConfigError
from forge.runtime.base import Runtime
from forge.runtime.network import split_address
from forge.types import LauncherConfig
from forge.util.extras import install_command
from forge.util.logging import get_logger

logger = get_logger(__name__)

_PACKAGES = {"monarch": "monarch", "ray": "ray", "yr": "ray_adapter"}
_LAUNCHER_KEYS: dict[str, list[str]] = {
    "local": [],
    "hosts": ["hosts"],
    "slurm": ["nodes", "job_name", "slurm_args", "queue_timeout"],
}

_launcher = LauncherConfig()
_runtimes: dict[str, Runtime] = {}
_creating = threading.Lock()


def runtime_name() -> str:
    """The name of the chosen runtime: `monarch`, `ray`, `yr` or `local`."""
    setting = os.environ.get("DISTRIBUTED_BACKEND", "").strip()
    name = setting.lower().replace("yuanrong", "yr") or _default_name()
    if name == "local":
        return name
    if name not in _PACKAGES:
        raise ConfigError(f"DISTRIBUTED_BACKEND is {setting!r}. Use monarch, ray, yr (or yuanrong) or local.")
    if find_spec(package := _PACKAGES[name]) is None:
        fix = {
            "monarch": "Run `pip install torchmonarch` (Linux only)",
            "ray": f"Run `{install_command('ray')}`",
            "yr": "Install openYuanrong with its Ray adapter",
        }[name]
        raise ConfigError(
            f"DISTRIBUTED_BACKEND={setting} needs the '{package}' package. "
            f"{fix}, or set DISTRIBUTED_BACKEND=local."
        )
    return name


def job_has_several_hosts() -> bool:
    """Whether actors may run on other hosts than the driver's."""
    return current_runtime().spans_hosts()


def driver_address() -> str:
    """The driver's IP address as the job's hosts reach it: loopback, unless there are several."""
    return current_runtime().driver_address()


def current_runtime() -> Runtime:
    name = runtime_name()
    with _creating:
        if name not in _runtimes:
            _runtimes[name] = _create(name)
        return _runtimes[name]


def current_launcher() -> LauncherConfig:
    return _launcher


def check_launcher(launcher: LauncherConfig) -> list[str]:
    """Raise if these settings can't work. Returns a warning for each one that the launcher ignores."""
    if launcher.launcher not in _LAUNCHER_KEYS:
        raise ConfigError(f"The launcher is {launcher.launcher!r}. Use local, hosts or slurm.")
    if (launcher.launcher == "hosts") != bool(launcher.hosts) or isinstance(launcher.hosts, str):
        raise ConfigError(
            "Set launcher to 'hosts' and hosts to a list of each worker's HOST:PORT, or neither."
        )
    if launcher.launcher != "local" and runtime_name() != "monarch":
        raise ConfigError(
            f"The '{launcher.launcher}' launcher needs the monarch runtime, not {runtime_name()}. "
            "To use several hosts on Ray, leave the launcher at 'local' and set RAY_ADDRESS."
        )
    for address in launcher.hosts:
        split_address(address)
    if launcher.launcher == "slurm":
        _check_slurm(launcher)
    return [
        f"provisioner.{key} has no effect, because the launcher is '{launcher.launcher}' and not '{owner}'."
        for owner, keys in _LAUNCHER_KEYS.items()
        for key in keys
        if owner != launcher.launcher and getattr(launcher, key) != getattr(LauncherConfig(), key)
    ]


def _check_slurm(launcher: LauncherConfig) -> None:
    if launcher.nodes < 1:
        raise ConfigError(f"The 'slurm' launcher needs at least one node, not {launcher.nodes}.")
    if not launcher.queue_timeout > 0:
        raise ConfigError(f"queue_timeout is a positive number of seconds, not {launcher.queue_timeout}.")
    if not re.fullmatch(r"[\w.,:=@+-]+", launcher.job_name):
        raise ConfigError(
            f"job_name is {launcher.job_name!r}. It names files, so use letters, digits, '_', '-' and '.'."
        )
    if isinstance(launcher.slurm_args, str):
        raise ConfigError(f"slurm_args is a list of options. Write [{launcher.slurm_args!r}].")
    for line in launcher.slurm_args:
        if not _is_sbatch_line(line):
            raise ConfigError(
                f"slurm_args has {line!r}. Write each option on one line, like --partition=gpu, and quote a "
                "value that has a space or a '#', like --comment='two words'."
            )


def _is_sbatch_line(line: str) -> bool:
    """Whether sbatch reads all of it as options, when it follows `#SBATCH` in a script."""
    try:
        words = shlex.split(line)
        if not (line.startswith("-") and line.isprintable() and words == shlex.split(line, comments=True)):
            return False
    except ValueError:  # an open quote
        return False
    values_after = [before for before, word in itertools.pairwise(words) if not word.startswith("-")]
    return all(option.startswith("-") and "=" not in option for option in values_after)


async def use_launcher(launcher: LauncherConfig) -> None:
    """Give back the present hosts; from now on they come from `launcher`."""
    global _launcher
    for warning in check_launcher(launcher):
        logger.warning("%s", warning)
    _launcher = launcher
    while _runtimes:
        await _runtimes.popitem()[1].close()


def _create(name: str) -> Runtime:
    # Imported late: each needs its own package.
    if _launcher.launcher == "slurm":
        from forge.runtime.slurm import SlurmRuntime

        return SlurmRuntime(_launcher)
    if _launcher.launcher == "hosts":
        from forge.runtime.remote import HostsRuntime

        return HostsRuntime(_launcher.hosts)
    if name == "monarch":
        from forge.runtime.monarch import MonarchRuntime

        return MonarchRuntime()
    if name == "local":
        from forge.runtime.local import LocalRuntime

        return LocalRuntime()
    from forge.runtime.ray import RayRuntime

    return RayRuntime(_PACKAGES[name])


@functools.cache
def _default_name() -> str:
    if find_spec("monarch") is not None:
        return "monarch"
    logger.info("Monarch isn't installed, so actors run inside this process (DISTRIBUTED_BACKEND=local).")
    return "local"
