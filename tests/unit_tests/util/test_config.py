import hashlib
import http.server
import json
import os
import random
import subprocess
import sys
import threading

import pytest
import yaml
from huggingface_hub import constants
from omegaconf import OmegaConf

from forge.errors import ConfigError
from forge.util.config import load_config, resolve_hf_hub_paths
from forge.util.hub import resolve_model

CONFIG = (
    "model: café\neval: {path: e.jsonl}\nrewards:\n  - fn: math\ntrainer:\n  model: ${model}\n  lr: 2e-5\n"
)
COMMIT = "a" * 40


def load(tmp_path, text=CONFIG, overrides=()):
    path = tmp_path / "run.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return OmegaConf.to_container(load_config(path, overrides))


@pytest.mark.parametrize(
    "saved",
    [
        CONFIG.encode("utf-8-sig"),
        CONFIG.replace("\n", "\r\n").encode("utf-16"),
        CONFIG.replace("\n", "\r").encode("cp1252"),
        CONFIG.replace("  ", "\xa0\xa0").replace(": ", ":\xa0"),
        f"# a title\n---\n{CONFIG}\n\n",
    ],
)
def test_reads_the_same_however_it_was_saved(tmp_path, saved):
    config = load(tmp_path, saved)
    assert config == load(tmp_path)
    assert config["trainer"] == {"model": "${model}", "lr": 2e-5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 1\nseed: 0\nsteps: 2\n", r"run.yaml:3: .*duplicate key steps"),
        ("trainer:\n\tlr: 1\n", r"run.yaml:2: .*use spaces"),
        ('model: "C:\\Users\\me"\n', r"run.yaml:1: .*single quotes"),
        ("a: 1\npolicy: {model: ${model}}\n", r"run.yaml:2: .*in quotes"),
        ("- steps\n", "key: value"),
        ("steps=20\n", "key: value"),
        ("model: ${oops\n", "run.yaml"),
        ("a: !!python/object/apply:os.getcwd []\n", "run.yaml:1"),
    ],
)
def test_bad_files_are_explained(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, text)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"nope.yaml: No such file"):
        load_config(tmp_path / "nope.yaml")


def test_damaged_files_load_or_raise_config_error(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        data = bytearray(CONFIG.encode())
        for _ in range(rng.randint(1, 4)):
            data[rng.randrange(len(data))] = rng.choice(b"\t\n\0\xff :-{}[]&*!$'\"#?|0")
        try:
            assert isinstance(load(tmp_path, bytes(data)), dict)
        except ConfigError as error:
            assert "run.yaml" in str(error)


def test_overrides_apply_in_order(tmp_path):
    overrides = ["rewards.0.weight=2", "eval=null", "trainer.lr=1e-6", "new.list=[a, b]", "note=x=y"]
    config = load(tmp_path, overrides=overrides)
    assert config["rewards"] == [{"fn": "math", "weight": 2}]
    assert (config["eval"], config["trainer"]["lr"]) == (None, 1e-6)
    assert (config["new"], config["note"]) == ({"list": ["a", "b"]}, "x=y")
    assert load(tmp_path, overrides=["eval=null", "eval.every=5"])["eval"] == {"every": 5}


@pytest.mark.parametrize(
    "override", ["steps", "--steps=2", "=2", "a=[", "rewards.3.fn=x", "rewards.fn=x", "a=${"]
)
def test_bad_overrides_are_named(tmp_path, override):
    with pytest.raises(ConfigError) as raised:
        load(tmp_path, overrides=[override])
    assert override in str(raised.value)


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """org/model in an offline cache, without its weights."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    folder = tmp_path / "models--org--model" / "snapshots" / COMMIT
    folder.mkdir(parents=True)
    (folder.parents[1] / "refs").mkdir()
    (folder.parents[1] / "refs" / "main").write_text(COMMIT)
    for name in ("config.json", "tokenizer.json"):
        (folder / name).write_text("{}")
    return folder


def test_the_cache_is_used_only_when_complete(snapshot):
    assert resolve_model("org/model", weights=False) == str(snapshot)
    (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "1", "b": "2"}}))
    (snapshot / "1").touch()
    with pytest.raises(ConfigError, match="HF_HUB_OFFLINE"):
        resolve_model("org/model")
    (snapshot / "2").touch()
    assert resolve_model("hf://org/model") == resolve_model(str(snapshot)) == str(snapshot)


def test_hub_paths_in_a_config_become_folders(snapshot):
    (snapshot / "model.safetensors").touch()
    text = "id: org/model\nmodel: hf://${id}\nall: [hf://org/model, '${model}']\ndata: hf://datasets/a/b"
    config = OmegaConf.create(yaml.safe_load(text))
    resolved = resolve_hf_hub_paths(config)
    assert [resolved.model, *resolved.all] == [str(snapshot)] * 3
    assert (resolved.id, resolved.data, config.model) == ("org/model", "hf://datasets/a/b", "hf://org/model")


def test_paths_that_hold_no_model_are_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"no config\.json"):
        resolve_model(str(tmp_path))
    with pytest.raises(ConfigError, match="neither a folder nor a Hub id"):
        resolve_model(str(tmp_path / "missing"))


class FakeHub(http.server.BaseHTTPRequestHandler):
    FILES = ("config.json", "tokenizer.json", "model.safetensors", "pytorch_model.bin", "onnx/config.json")

    def do_GET(self):
        status, code, body = 200, "", {"id": "org/model", "sha": COMMIT}
        if "missing" in self.path:
            status, code = 404, "RepoNotFound"
        elif "down" in self.path:
            status = 400
        elif "gated/resolve" in self.path:
            status, code = 401, "GatedRepo"
        elif "/tree/" in self.path:
            body = [
                {"type": "file", "path": name, "size": 2, "oid": f"{i:040}"}
                for i, name in enumerate(self.FILES)
            ]
        elif "/resolve/" in self.path:
            body = {}
        data = json.dumps(body).encode()
        etag = hashlib.sha1(self.path.encode()).hexdigest()
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "ETag": etag}
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET


def test_downloads_take_only_what_is_needed_and_failures_are_explained(tmp_path):
    script = """
import os
from forge.util.hub import resolve_model
for name, weights in [("model", False), ("model", True), ("missing", True), ("gated", True), ("down", True)]:
    try:
        print(*sorted(os.listdir(resolve_model("org/" + name, weights))))
    except ValueError as error:
        print(error)
"""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), FakeHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "no_proxy": "*",
        }
        run = subprocess.run(
            [sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=120
        )
        hub.shutdown()
    small, whole, missing, gated, down = run.stdout.splitlines()
    assert small == "config.json tokenizer.json"
    assert whole == "config.json model.safetensors tokenizer.json"
    assert "Check the name" in missing and "is gated" in gated and "didn't deliver" in down
