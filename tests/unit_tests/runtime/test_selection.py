"""`DISTRIBUTED_BACKEND` and the launcher choose the runtime."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from forge.controller import ForgeActor
from forge.controller.provisioner import init_provisioner
from forge.errors import ConfigError
from forge.runtime.cluster import check_launcher, runtime_name
from forge.runtime.ray_head import offline_env
from forge.runtime.slurm import sbatch_options
from forge.types import LauncherConfig, ProvisionerConfig


@pytest.mark.parametrize(
    "setting, name", [("", "monarch"), ("MONARCH", "monarch"), (" Ray", "ray"), ("Local", "local")]
)
def test_any_letter_case_will_do(monkeypatch, setting, name):
    monkeypatch.setenv("DISTRIBUTED_BACKEND", setting)
    assert runtime_name() == name


@pytest.mark.parametrize(
    "setting, missing, message",
    [
        ("spark", "nothing", "Use monarch, ray, yr"),
        ("ray", "ray", "pip install 'ray"),
        ("monarch", "monarch", "pip install torchmonarch"),
        ("YuanRong", "ray_adapter", "Install openYuanrong"),
    ],
)
async def test_a_runtime_that_cannot_be_had_says_what_to_do(monkeypatch, setting, missing, message):
    monkeypatch.setenv("DISTRIBUTED_BACKEND", setting)
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ConfigError, match=message):
        await ForgeActor.as_actor()


@pytest.mark.parametrize(
    "backend, launcher, message",
    [
        ("monarch", {"launcher": "k8s"}, "Use local, hosts or slurm"),
        ("monarch", {"launcher": "hosts"}, "HOST:PORT"),
        ("monarch", {"launcher": "hosts", "hosts": ["no-port"]}, "HOST:PORT"),
        ("local", {"launcher": "slurm"}, "needs the monarch runtime"),
    ],
)
async def test_a_launcher_that_cannot_work_is_refused(monkeypatch, backend, launcher, message):
    monkeypatch.setenv("DISTRIBUTED_BACKEND", backend)
    with pytest.raises(ConfigError, match=message):
        await init_provisioner(ProvisionerConfig(LauncherConfig(**launcher)))


@pytest.mark.parametrize(
    "settings",
    [
        *({"job_name": name} for name in ("my run", "a\ntouch x", "a/b", "50%", "", "a\n")),
        *({"slurm_args": [line]} for line in ("--mem=1\ntouch x", "--mem=1\r", "gpu", "", "--comment='a")),
        *({"slurm_args": [line]} for line in ("--comment=two words", "--comment=a#b", "-p gpu more")),
        {"slurm_args": "--exclusive"},
        {"queue_timeout": 0},
    ],
    ids=str,
)
def test_what_would_change_the_batch_script_is_refused(monkeypatch, settings):
    monkeypatch.setenv("DISTRIBUTED_BACKEND", "monarch")
    with pytest.raises(ConfigError, match=next(iter(settings))):
        check_launcher(LauncherConfig("slurm", **settings))


def test_sbatch_options_pass_and_ignored_keys_are_reported(monkeypatch):
    monkeypatch.setenv("DISTRIBUTED_BACKEND", "monarch")
    lines = ["--exclusive", "-p gpu", "--comment='two #words'", "--mem=1G --qos high"]
    assert check_launcher(LauncherConfig("slurm", job_name="run-1.b", slurm_args=lines)) == []
    warnings = check_launcher(LauncherConfig("local", nodes=2, slurm_args=lines))
    assert [warning.split()[0] for warning in warnings] == ["provisioner.nodes", "provisioner.slurm_args"]


@pytest.mark.slow
def test_yr_runs_on_the_adapter_module(tmp_path):
    """Ray stands in for openYuanrong, under its adapter's name."""
    (tmp_path / "ray_adapter.py").write_text(
        "import ray\nused = set()\ndef __getattr__(name): return used.add(name) or getattr(ray, name)\n"
    )
    program = """
import asyncio, os, ray_adapter
from forge.controller import ForgeActor, endpoint
from forge.runtime.ray_head import RayHead

class Ranks(ForgeActor):
    @endpoint
    def tell(self):
        return self.rank, os.environ["DISTRIBUTED_BACKEND"]

async def main():
    ranks = await Ranks.options(procs=2).as_actor()
    assert await ranks.tell.call() == {0: (0, "yr"), 1: (1, "yr")}
    assert {"init", "remote"} <= ray_adapter.used

head = RayHead()
os.environ["RAY_ADDRESS"] = head.start()
asyncio.run(main())
"""
    env = {"DISTRIBUTED_BACKEND": "YuanRong", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=os.environ | env).returncode == 0


def test_a_private_ray_cluster_asks_no_cloud_where_it_runs(tmp_path, monkeypatch):
    """Fails if Ray changes the private rule that `offline_env` relies on."""
    from ray._common.usage import usage_lib

    asked = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: asked.append(True))
    caller = Path(sys.modules["ray"].__file__).parent / "dashboard/modules/usage_stats/usage_stats_head.py"
    [name] = re.findall(r'get_cluster_config_to_report\(\s*os.path.expanduser\("~/(.*)"', caller.read_text())
    usage_lib.get_cluster_config_to_report(str(tmp_path / name))
    assert len(asked) == 1
    usage_lib.get_cluster_config_to_report(str(Path(offline_env(tmp_path)["HOME"], name)))
    assert len(asked) == 1


@pytest.mark.parametrize(
    "given, added",
    [
        (["--gpus-per-node=8", "--constraint=h100", "--mem-bind=local"], ["--exclusive", "--mem=0"]),
        (["--mem=100G"], ["--exclusive"]),
        (["--time=1:00 --mem-per-gpu 50G"], ["--exclusive"]),
        (["-c 8"], []),
        (["--cpus-per-gpu=8", "--mem=100G"], []),
        (["--oversubscribe"], []),
    ],
)
def test_slurm_is_asked_for_whole_nodes_unless_the_user_asks_for_less(given, added):
    assert sbatch_options(given) == ["--no-kill", *added, *given]
