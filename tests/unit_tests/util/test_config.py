import random

import pytest
from omegaconf import OmegaConf

from forge.errors import ConfigError
from forge.util.config import load_config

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
