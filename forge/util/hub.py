"""Find a model's folder: on disk, in the Hugging Face cache, or by downloading it."""

import json
import re
from pathlib import Path

from forge.errors import ConfigError

HUB_PREFIX = "hf://"
_HUB_TIMEOUT = 15.0
# A model's own code is fetched with it, and runs only with `trust_remote_code`.
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py"]
_WEIGHT_FILES = ["model*.safetensors"]
# Other tools cache only part of a model, and so does an interrupted download. Without one of these, the model
# would load and then get other prompts or stop elsewhere.
_NEEDED_IF_PUBLISHED = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]


def resolve_model(name: str, weights: bool = True) -> str:
    """The local folder of a model given as a folder, a Hub id or `hf://` id.

    A complete copy in the cache is used without touching the network. With `weights=False`, only the config
    and the tokenizer are needed.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise ConfigError(f"The folder {folder} holds no model: it has no config.json.")
        return str(folder.resolve())
    repo = name.removeprefix(HUB_PREFIX)
    if folder.exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repo):
        raise ConfigError(f"The model '{name}' is neither a folder nor a Hub id such as org/name.")
    return _cached(repo, weights) or _download(repo, weights)


def _cached(repo: str, weights: bool) -> str | None:
    from huggingface_hub import errors, snapshot_download

    try:
        folder = snapshot_download(repo, local_files_only=True, allow_patterns=_NEEDED_IF_PUBLISHED)
    except (errors.IncompleteSnapshotError, errors.LocalEntryNotFoundError):
        return None
    except errors.HFValidationError as error:
        raise ConfigError(f"The model '{repo}' is neither a folder nor a Hub id. {error}") from None
    has_tokenizer = any(Path(folder).glob("tokenizer*"))
    complete = (Path(folder) / "config.json").is_file() and has_tokenizer
    return folder if complete and (not weights or _has_weights(Path(folder))) else None


def _has_weights(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    shards = (
        json.loads(index.read_text())["weight_map"].values() if index.is_file() else ["model.safetensors"]
    )
    return all((folder / shard).is_file() for shard in set(shards))


def _download(repo: str, weights: bool) -> str:
    from huggingface_hub import errors, model_info, snapshot_download

    patterns = _SMALL_FILES + _WEIGHT_FILES if weights else _SMALL_FILES
    try:
        model_info(repo, timeout=_HUB_TIMEOUT)  # the download asks the same, but would wait for ever
        folder = snapshot_download(repo, allow_patterns=patterns, ignore_patterns="*/*")
    except errors.GatedRepoError:
        raise ConfigError(
            f"The model '{repo}' is gated. Accept its terms on the Hugging Face Hub, then run: hf auth login"
        ) from None
    except errors.RepositoryNotFoundError:
        raise ConfigError(
            f"The model '{repo}' is neither a folder here nor on the Hugging Face Hub. "
            "Check the name; for a private model, run: hf auth login"
        ) from None
    except errors.OfflineModeIsEnabled:
        raise ConfigError(
            f"The model '{repo}' is neither a folder nor complete in the cache, and HF_HUB_OFFLINE is set. "
            "Unset it to download the model."
        ) from None
    except Exception as error:  # the HTTP client's errors share no base with the disk's
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ConfigError(
            f"The model '{repo}' is neither a folder nor complete in the cache, and the Hugging Face Hub "
            f"didn't deliver it ({reason}). Check the name and the connection."
        ) from None
    if not (Path(folder) / "config.json").is_file() or (weights and not _has_weights(Path(folder))):
        raise ConfigError(
            f"'{repo}' has no config.json and safetensors weights. Convert it with transformers."
        )
    return folder
