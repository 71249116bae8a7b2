import dataclasses
import random
from typing import Any

import pytest
from omegaconf import OmegaConf

from forge.errors import ConfigError
from forge.util.config import dump_config, load_config
from forge.util.schema import Settings, parse

CONFIG = (
    "model: café\neval: {path: e.jsonl}\nrewards:\n  - fn: math\ntrainer:\n  model: ${model}\n  lr: 2e-5\n"
)


@dataclasses.dataclass
class Cluster:
    name: str = ""
    nodes: int = 1


class Data(Settings):
    system_prompt: str | None = None
    stop: list[str] = []
    args: dict[str, Any] = {}


class Run(Settings):
    model: str = ""
    steps: int = 1
    resume: bool = True
    betas: tuple[float, float] = (0.9, 0.99)
    data: Data | list[Data] | None = None
    cluster: Cluster = Cluster()


def read(tmp_path, text="model: m\n", *overrides):
    (tmp_path / "run.yaml").write_text(text)
    return parse(Run, load_config(tmp_path / "run.yaml", overrides, Run))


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
        (CONFIG.replace("  ", "\xa0\xa0"), r"run.yaml:4: .*no-break space"),
        (CONFIG.replace(": ", ":\xa0"), r"run.yaml:1: .*no-break space"),
        ("trainer:\n\xa0\xa0lr: 1\n", r"run.yaml:2: .*no-break space"),
        (f"```yaml\n{CONFIG}```\n", "Markdown code fence"),
        ("note: Answer: yes\n", r"run.yaml:1: .*single quotes"),
        pytest.param("a: " + "[" * 600, "nested too deeply", id="deep"),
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


PLAIN = ["1e3", "007", "no", "1.10", "12:30", "0x1F", "2024-01-01", "a\xa0b", "${x}^2$", r"Is ${\pi}$ even?"]
CUT_BY_YAML = [
    "Answer after ####",
    "#### 4",
    "Format: x",
    "Q:",
    "- a",
    "*bold*",
    "&a b",
    "!x y",
    "| a",
    "a\nb",
]


@pytest.mark.parametrize(
    "text", [*PLAIN, *CUT_BY_YAML, "{a} {b}", "{a}", "[a]", '"Hi" or "Bye"', " a ", "'tis"]
)
def test_an_override_of_text_is_taken_as_typed(tmp_path, text):
    config = read(tmp_path, "", f"data.system_prompt={text}", f"cluster.name={text}")
    assert config.data.system_prompt == config.cluster.name == text


@pytest.mark.parametrize("text", CUT_BY_YAML)
def test_an_override_of_an_argument_is_not_cut(tmp_path, text):
    assert read(tmp_path, "", f"data.args.pattern={text}").data.args == {"pattern": text}


@pytest.mark.parametrize("text", PLAIN)
def test_text_in_a_file_stays_as_typed(tmp_path, text):
    config = read(tmp_path, f"data:\n- system_prompt: {text}\n  stop:\n  - {text}\n")
    assert config.data == [Data(system_prompt=text, stop=[text])]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("null", None),
        ("", None),
        ("''", ""),
        ("'a: ''b'''", "a: 'b'"),
        (r'"a\nb"', "a\nb"),
        ("${model}", "m"),
        ("You are ${model}, and ${x}$ is not.", "You are m, and ${x}$ is not."),
        (r"\${x}", "${x}"),
        (r"a \${model}", "a ${model}"),
    ],
)
def test_quotes_null_and_interpolations_keep_their_meaning(tmp_path, typed, meant):
    assert read(tmp_path, "model: m", f"data.system_prompt={typed}").data.system_prompt == meant
    assert read(tmp_path, f"model: m\ndata:\n  system_prompt: {typed}").data.system_prompt == meant


@pytest.mark.parametrize("typed", ["${folder}/out", "You are ${modle}."])
def test_a_mistaken_interpolation_is_an_error(tmp_path, typed):
    with pytest.raises(ConfigError, match=r"not found.*write \\\$\{"):
        read(tmp_path, "model: m", f"data.system_prompt={typed}")


def test_numbers_are_decimal(tmp_path):
    config = read(tmp_path, "steps: 010\ndata: {args: {code: 007, time: 1:30, n: 7, rate: 1e3, think: no}}")
    assert config.steps == 10
    assert config.data.args == {"code": "007", "time": "1:30", "n": 7, "rate": 1000, "think": False}


@pytest.mark.parametrize("override", ["steps=true", "steps=off", "betas=[0.9, yes]", "cluster.nodes=true"])
def test_a_boolean_is_no_number(tmp_path, override):
    with pytest.raises(ConfigError, match="should be a number"):
        read(tmp_path, "resume: no", override)


@pytest.mark.parametrize(
    ("value", "warning"),
    [
        ("Answer after ####", "the value is 'Answer after', because #"),
        ("Use the # sign", "the value is 'Use the', because #"),
        ("#### comes first", "the value is '', because #"),
        (r'"Put it in \boxed{}"', r"the \b of \boxed is a control character"),
        ("Be brief.  # a comment", None),
        ("brief # a comment", None),
        (r"'Answer after #### in \boxed{}' # a comment", None),
    ],
)
def test_text_that_yaml_changes_is_reported(tmp_path, caplog, value, warning):
    read(tmp_path, f"data:\n  system_prompt: {value}\n")
    assert "run.yaml:2: " in caplog.text and warning in caplog.text if warning else not caplog.text


def test_a_saved_config_reads_back_the_same(tmp_path):
    rng = random.Random(0)
    pieces = [
        *PLAIN,
        *"\\\\${}#:'\" \t\n\r\xa0\x85\u2028\ufeff\0-~.1é",
        "${model}",
        "${",
        "???",
        "null",
        "```",
    ]

    def text():
        return "".join(rng.choices(pieces, k=rng.randrange(5)))

    for _ in range(300):
        args = {"a": text(), f"k{text()}": [text(), 1e-5, 1e20, 7, None, True], "1e3": {}}
        config = Run(model=text(), data=Data(system_prompt=text(), stop=[text()], args=args))
        assert read(tmp_path, dump_config(config.model_dump(mode="json"))) == config
        assert parse(Run, load_config(tmp_path / "run.yaml")) == config
