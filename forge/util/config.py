"""Read a YAML config with its overrides."""

import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from forge.errors import ConfigError
from forge.util.hub import HUB_PREFIX, resolve_model
from forge.util.text import detect_encoding, shorten, unfenced

__all__ = ["resolve_hf_hub_paths"]


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> DictConfig:
    """Read a YAML file and apply `key=value` overrides in order. Interpolations stay unresolved."""
    config = _read_yaml(Path(path).expanduser())
    for override in overrides:
        _apply(config, override)
    return config


def resolve_hf_hub_paths(cfg: DictConfig) -> DictConfig:
    """A copy of `cfg` in which every `hf://org/name` is a local folder."""

    def resolve(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: resolve(item) for key, item in value.items()}
        if isinstance(value, list):
            return [resolve(item) for item in value]
        is_model = isinstance(value, str) and re.match(rf"{HUB_PREFIX}(?!datasets/)", value)
        if is_model and "${" in value:
            value = OmegaConf.select(OmegaConf.merge(cfg, {"hub_id": value}), "hub_id")
        return resolve_model(value) if is_model else value

    return DictConfig(resolve(OmegaConf.to_container(cfg)))


def _read_yaml(path: Path) -> DictConfig:
    try:
        data = path.read_bytes()
        text = data.decode(detect_encoding(data, path)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise ConfigError(f"Can't read the config {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise ConfigError(f"Can't read the config {path}: {error}. Save it as UTF-8.") from None
    text = unfenced(text)
    # Text pasted from a web page is often indented with no-break spaces, which YAML takes for part of a key.
    text = re.sub(r"(?m)^[ \xa0-]+|(?<=:)\xa0", lambda match: match[0].replace("\xa0", " "), text)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise ConfigError(f"{path} should hold `key: value` lines, such as `steps: 20`.")
        config = OmegaConf.load(io.StringIO(text))
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_explain_yaml(path, text, error)) from None
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise ConfigError(f"{path}: {' '.join(str(error).split())}") from None
    assert isinstance(config, DictConfig)
    return config


def _explain_yaml(path: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    lines = text.rstrip("\n").split("\n")
    number = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    line = lines[number]
    hint = ""
    if "\t" in line:
        hint = " YAML allows no tabs here: use spaces."
    elif re.search(r'"[^"]*\\', line):
        hint = " Put text with backslashes in single quotes."
    elif re.search(r"[{\[].*[:,\[]\s*\$\{", line):
        hint = ' Inside {...} or [...], put "${...}" in quotes.'
    problem = ", ".join(filter(None, [error.context, error.problem]))
    return f"{path}:{number + 1}: {problem}, at {shorten(line.strip())}.{hint}"


def _apply(config: DictConfig, override: str) -> None:
    key, equals, _ = override.partition("=")
    if not equals or not re.fullmatch(r"\w[\w.\[\]-]*", key):
        raise ConfigError(f"'{override}' should look like key=value, such as trainer.optimizer.lr=1e-5.")
    try:
        # A section that is switched off comes back when a key is set in it.
        for section in (key[: dot.start()] for dot in re.finditer(r"\.", key)):
            if OmegaConf.select(config, section, default=..., throw_on_resolution_failure=False) is None:
                OmegaConf.update(config, section, {}, merge=False)
        config.merge_with_dotlist([override])
    except yaml.YAMLError:
        raise ConfigError(
            f"The value in '{override}' is not valid YAML. Quote text: {key}='\"...\"'."
        ) from None
    except (OmegaConfBaseException, ValueError, TypeError, IndexError) as error:
        raise ConfigError(f"Can't apply '{override}': {str(error).splitlines()[0]}.") from None
