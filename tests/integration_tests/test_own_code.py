"""A Hub model that ships its own code."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.unit_tests.models.support import contents

CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({witness!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def cache_as(name, model, home):
    """As the Hub's client lays it out: links to files that are named by their hashes."""
    repo, commit = home / "hub" / f"models--{name.replace('/', '--')}", "1" * 40
    for folder in ("refs", "blobs", f"snapshots/{commit}"):
        (repo / folder).mkdir(parents=True)
    (repo / "refs" / "main").write_text(commit)
    for number, file in enumerate(model.iterdir()):
        (repo / "snapshots" / commit / file.name).symlink_to(shutil.copy(file, repo / "blobs" / str(number)))


async def test_it_runs_only_when_trusted_and_is_exported_with_the_model(project, tiny_model):
    model, witness = Path(shutil.copytree(tiny_model(), project.folder / "own")), project.folder / "ran"
    (model / "own.py").write_text(CODE.format(witness=str(witness)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config = json.loads((model / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (model / "config.json").write_text(json.dumps(config))
    cache_as("org/own", model, project.folder / "home")
    env = {"HF_HOME": str(project.folder / "home"), "HF_HUB_OFFLINE": "1", "DISTRIBUTED_BACKEND": "local"}

    with project.launch("model=org/own", **env) as driver:
        assert await project.ends(driver) == 1
    assert "trust_remote_code" in project.log and "Traceback" not in project.log and not witness.exists()

    trust = [f"{section}.trust_remote_code=true" for section in ("trainer", "policy.engine_args")]
    with project.launch("model=org/own", *trust, **env) as driver:
        assert await project.ends(driver) == 0
    project.assert_learnt()
    assert (project.output / "model" / "own.py").exists()

    checkpoint = max((project.output / "checkpoints").glob("step-*"))
    command = [sys.executable, "-m", "forge", "export", str(checkpoint), str(project.folder / "out")]
    subprocess.run([*command, "--trust-remote-code"], env=os.environ | env, check=True, timeout=300)
    assert contents(project.folder / "out") == contents(project.output / "model")
